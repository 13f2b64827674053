"""Many chunks of a prompt, computed a layer at a time, so that each expert is read once for all.

The chunks' graphs are built first, in order, so that positions and masks come out as they would
chunk by chunk. In them each layer's experts give a blank array. Then, layer by layer, each expert
takes its rows of all the chunks at once, each blank is filled with the true output, and its chunk
is computed as far as the next router.
"""

import copy
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from shard_tools import mlxlm

from ..backends import Backend
from ..memory.costs import PART_ROWS
from .pager import Pager, Place, Wave
from .prefill import parts, rows_by_expert

STEP_ROWS = 4 * PART_ROWS  # Uses of experts in one step. Other requests can run between two.
# Computes the arrays that it is given, and what the KV cache has gained up to the same point.
Evaluate = Callable[[list[mx.array]], None]
Acquire = Callable[[int, mx.array, np.ndarray, list[int], bool], Iterator[Wave]]
_Scan = tuple[list[Any], list[mx.array]]  # Its arguments, and the blanks for its results.


class Unsuited(Exception):
    """This model can't be computed a layer at a time. The message says why."""


@dataclass
class _Call:
    """Of a layer's experts, by one chunk."""

    layer: int
    x: mx.array
    indices: mx.array
    blank: mx.array
    evaluate: Evaluate
    scans: list[_Scan]  # Since the chunk's last call.


class DeferredLayers:
    """Owns the chunks' calls until they are computed. Used by the thread that has the Pager, which
    may run other passes between two steps."""

    def __init__(
        self,
        pager: Pager,
        backend: Backend,
        acquire: Acquire,
        computed: Callable[[int, mx.array, mx.array], None],
        watch: Callable[[], Evaluate],
    ):
        """`computed` hears of each chunk's output. `watch` is called wherever one will pause."""
        self._pager, self._acquire, self._computed, self._watch = pager, acquire, computed, watch
        self._tile = backend.tile_rows
        self._overwrite = backend.slot_memory().overwrite
        self._calls: list[list[_Call]] = [[]]  # By chunk, in the model's order.
        self._endings: list[tuple[Evaluate, list[_Scan]]] = []
        self._scans: list[_Scan] = []  # Of the chunk that is being built, since its last call.
        # Blanks start out full of this, which is zero but for the moment of each one's turn. So one
        # that was computed too soon, as by a hook that evaluates in mid-pass, gives itself away.
        self._stamp = mx.array([0.0])
        self._needed: dict[int, dict[int, None]] = {}  # By layer, in the order of first use.
        self.routing: list[dict[int, np.ndarray]] = []  # By chunk and layer, `[tokens, top_k]`.

    def defer(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        blank = mx.full((*indices.shape, x.shape[-1]), self._stamp, x.dtype)
        # The model may reuse its own handles, as with `y += shared`.
        arrays = copy.copy(x), copy.copy(indices), copy.copy(blank)
        self._calls[-1].append(_Call(layer, *arrays, *self._pause()))
        return blank

    def defer_scan(self, *inputs: Any) -> list[mx.array] | None:
        """For `gated_delta_ops`, whose graph has nodes for each token: far more than the chunk's
        arrays take. So it is built only when its turn comes."""
        *sequences, state, _ = inputs
        if (tokens := sequences[0].shape[1]) == 1:
            return None
        y, state = mlxlm.gated_delta.gated_delta_ops(*(a[:, :1] for a in sequences), state)
        blanks = [
            mx.full((len(y), tokens, *y.shape[2:]), self._stamp, y.dtype),
            mx.full(state.shape, self._stamp, state.dtype),
        ]
        self._scans.append((list(map(copy.copy, inputs)), list(map(copy.copy, blanks))))
        return blanks

    def _pause(self) -> tuple[Evaluate, list[_Scan]]:
        scans, self._scans = self._scans, []
        return self._watch(), scans

    def end_chunk(self) -> None:
        self._endings.append(self._pause())
        self._calls.append([])
        self.routing.append({})

    def steps(self) -> Iterator[float]:
        """Each yields the share that is done."""
        chunks, self._calls = self._calls[:-1], []
        layers = [call.layer for call in chunks[0]]
        if any([call.layer for call in calls] != layers for calls in chunks):
            raise Unsuited("its chunks use different layers")
        done, total = 0, len(chunks) * (len(layers) + 1)
        for index, calls in enumerate(chunks):
            self._advance(index, calls)
            yield (done := done + 1) / total
        for layer in layers:
            inputs = [calls[0].x for calls in chunks]
            outputs, places = yield from self._experts(layer, inputs, done / total)
            del inputs
            for index, calls in enumerate(chunks):
                self._finish(calls.pop(0), outputs[places[index]])
                self._advance(index, calls)
                yield (done := done + 1) / total
            del outputs  # Before the next layer's are made.

    def _experts(
        self, layer: int, inputs: list[mx.array], done: float
    ) -> Generator[float, None, tuple[mx.array, list[mx.array]]]:
        """The outputs of all the rows, and the places among them of each chunk's."""
        pager, ids = self._pager, [routing[layer] for routing in self.routing]
        x, chosen = (
            mx.concatenate([x.reshape(-1, x.shape[-1]) for x in inputs]),
            np.concatenate(ids),
        )
        rows_of, needed = rows_by_expert(chosen), self._needed[layer]
        outputs = mx.zeros((chosen.size, x.shape[-1]), x.dtype)
        place, filled = np.zeros(chosen.size, np.uint32), 0
        while needed:
            uses = self._next_uses(layer, rows_of)
            with pager.sparing(self._needed):
                for wave in self._acquire(layer, x, uses[:, None], [], False):
                    todo = parts(wave, rows_of, x, chosen.shape[1], PART_ROWS, self._tile)
                    for number, (rows, y) in enumerate(todo):
                        if not number:  # It keeps its slots until the next wave is taken.
                            pager.release(wave, y, submit=False)
                        _write(outputs, filled, y)
                        place[rows] = np.arange(filled, filled := filled + len(rows))
            pager.reclaim()
            for expert in set(uses.tolist()):
                del needed[expert]
            if not needed:
                del self._needed[layer]
                pager.note(layer, ids[-1], for_now=True)
            pager.read_needed(self._needed)
            yield done
        return outputs, mx.split(mx.array(place), np.cumsum([x.size for x in ids[:-1]]).tolist())

    def _next_uses(self, layer: int, rows_of: dict[int, np.ndarray]) -> np.ndarray:
        """The experts for one step, once for each of their rows. Those in slots come first."""
        needed, place = self._needed[layer], self._pager.place
        experts = sorted(needed, key=lambda expert: place(layer, expert) is not Place.RESIDENT)
        counts = [len(rows_of[expert]) for expert in experts]
        enough = np.searchsorted(np.cumsum(counts), STEP_ROWS) + 1
        return np.repeat(experts[:enough], counts[:enough])

    def _finish(self, call: _Call, y: mx.array) -> None:
        y = y.reshape(*call.indices.shape, -1)
        self._computed(call.layer, call.indices, y)
        self._fill(call.blank, y)

    def _advance(self, index: int, calls: list[_Call]) -> None:
        """Compute a chunk up to its next router, and start to read the experts that it chose."""
        if not calls:
            evaluate, scans = self._endings.pop(0)
            self._run_scans(scans)
            return evaluate([])
        call = calls[0]
        self._run_scans(call.scans)
        call.evaluate([call.x, call.indices])
        call.evaluate = mx.eval  # Kept, the cache's arrays would be copied by the next chunk.
        ids = np.asarray(call.indices).reshape(-1, call.indices.shape[-1]).astype(np.int16)
        self.routing[index][call.layer] = ids
        self._needed.setdefault(call.layer, {}).update(dict.fromkeys(np.unique(ids).tolist()))
        self._pager.read_needed(self._needed)

    def _run_scans(self, scans: list[_Scan]) -> None:
        while scans:
            inputs, blanks = scans.pop(0)
            outputs = mlxlm.gated_delta.gated_delta_ops(*inputs)
            mx.eval(outputs)  # First, or a blank that they wrongly depend on would get the stamp.
            for blank, output in zip(blanks, outputs):
                self._fill(blank, output)

    def _fill(self, blank: mx.array, y: mx.array) -> None:
        """`y` depends on no blank that is still lazy."""
        y, stamp = mx.contiguous(y), memoryview(self._stamp).cast("B").cast("f")
        mx.synchronize()
        stamp[0] = 1.0
        # A comparison, since reading an element would move all of a CUDA array to the host.
        mx.eval(y, blank, too_soon := blank.reshape(-1)[0] == 0)
        stamp[0] = 0.0
        if too_soon.item():
            raise Unsuited("something evaluates it in the middle of a pass")
        self._overwrite(blank, y)


def _write(outputs: mx.array, start: int, y: mx.array) -> None:
    """In place, as a KV cache is filled, so that only one copy of the outputs is ever held."""
    if (y.dtype, y.shape[-1]) != (outputs.dtype, outputs.shape[-1]):
        raise Unsuited("its experts change the type or the width of their input")
    outputs[start : start + len(y)] = y.reshape(len(y), -1)
    mx.eval(outputs)
    mx.synchronize()  # Until then a GPU still holds it, and the next write would copy it.
