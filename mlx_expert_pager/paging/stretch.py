"""Many chunks of a prompt, computed a layer at a time, so that each expert is read once for all.

The chunks' graphs are built first, in order, so that positions and masks come out as they would
chunk by chunk. In them each layer's experts give a blank array. Then, layer by layer, each blank is
filled with the true output and its chunk is computed as far as the next router.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from shard_tools import mlxlm

from ..backends import Backend
from .pager import Pager

# Computes the arrays that it is given, and what the KV cache has gained up to the same point.
Evaluate = Callable[[list[mx.array]], None]


class Routed(NamedTuple):
    """A chunk's input to a layer's experts, and the router's ids as an array and on the host."""

    x: mx.array
    indices: mx.array
    ids: np.ndarray


Compute = Callable[[int, list[Routed]], Iterator[mx.array]]  # A layer's output for each chunk.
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


class Stretch:
    """Owns the chunks' calls until they are computed. Used by the thread that has the Pager, which
    may run other passes between two steps."""

    def __init__(
        self, pager: Pager, backend: Backend, compute: Compute, watch: Callable[[], Evaluate]
    ):
        """`watch` is called wherever a chunk will pause."""
        self._pager, self._compute, self._watch = pager, compute, watch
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

    def steps(self, together: bool) -> Iterator[float]:
        """Each yields the share that is done. A layer that doesn't fit its pool would be read
        again for every chunk, so with `together` it takes them all at once."""
        chunks, self._calls = self._calls[:-1], []
        layers = [call.layer for call in chunks[0]]
        if any([call.layer for call in calls] != layers for calls in chunks):
            raise Unsuited("its chunks use different layers")
        done, total = 0, len(chunks) * (len(layers) + 1)
        for index, calls in enumerate(chunks):
            self._advance(index, calls)
            yield (done := done + 1) / total
        for layer in layers:
            at_once = together and not self._pager.fits_layer(layer)
            everything = range(len(chunks))
            for group in [everything] if at_once else [[index] for index in everything]:
                outputs = self._outputs(layer, [(index, chunks[index][0]) for index in group])
                if group[-1] == everything[-1]:
                    self._needed.pop(layer, None)
                    self._pager.note(layer, self.routing[-1][layer], for_now=True)
                    self._pager.read_for_stretch(self._needed)
                for index in group:
                    self._fill(chunks[index].pop(0).blank, next(outputs))
                    self._advance(index, chunks[index])
                    yield (done := done + 1) / total
                del outputs  # Before the next layer's are made.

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
        if self._pager.is_paged(call.layer):
            chosen = dict.fromkeys(np.unique(ids).tolist())
            self._needed.setdefault(call.layer, {}).update(chosen)
        self._pager.read_for_stretch(self._needed)

    def _outputs(self, layer: int, calls: list[tuple[int, _Call]]) -> Iterator[mx.array]:
        chunks = [Routed(call.x, call.indices, self.routing[index][layer]) for index, call in calls]
        with self._pager.sparing(self._needed):
            outputs = self._compute(layer, chunks)
            mx.eval(first := next(outputs))
        self._pager.reclaim()
        return itertools.chain([first], outputs)

    def _run_scans(self, scans: list[_Scan]) -> None:
        while scans:
            inputs, blanks = scans.pop(0)
            for blank, output in zip(blanks, mlxlm.gated_delta.gated_delta_ops(*inputs)):
                self._fill(blank, output)

    def _fill(self, blank: mx.array, y: mx.array) -> None:
        if (y.dtype, y.size) != (blank.dtype, blank.size):
            raise Unsuited("its experts change the type or the width of their input")
        y, stamp = mx.contiguous(y), memoryview(self._stamp).cast("B").cast("f")
        mx.eval(y)  # First, or a blank that it wrongly depends on would get the stamp too.
        mx.synchronize()
        stamp[0] = 1.0
        mx.eval(blank)
        stamp[0] = 0.0
        # A comparison, since reading an element would move all of a CUDA array to the host.
        if (blank.reshape(-1)[0] == 0).item():
            raise Unsuited("something evaluates it in the middle of a pass")
        self._overwrite(blank, y)
