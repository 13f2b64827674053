"""Many chunks of a prompt, computed a layer at a time, so that each expert is read once for all.

The chunks' graphs are built first, in order, so that positions and masks come out as they would
chunk by chunk. In them each layer's experts give a blank array. Then, layer by layer, each blank is
filled with the true output and its chunk is computed as far as the next router.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..backends import Backend
from .pager import Pager

# Computes the arrays that it is given, and what the KV cache has gained up to the same point.
Evaluate = Callable[[list[mx.array]], None]
# Takes a layer, its input, and the router's ids as an array and on the host.
Compute = Callable[[int, mx.array, mx.array, np.ndarray], mx.array]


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
        self._endings: list[Evaluate] = []
        # Blanks start out full of this, which is zero but for the moment of each one's turn. So one
        # that was computed too soon, as by a hook that evaluates in mid-pass, gives itself away.
        self._stamp = mx.array([0.0])
        self._needed: dict[int, dict[int, None]] = {}  # By layer, in the order of first use.
        self.routing: list[dict[int, np.ndarray]] = []  # By chunk and layer, `[tokens, top_k]`.

    def defer(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        blank = mx.full((*indices.shape, x.shape[-1]), self._stamp, x.dtype)
        # The model may reuse its own handles, as with `y += shared`.
        call = _Call(layer, copy.copy(x), copy.copy(indices), copy.copy(blank), self._watch())
        self._calls[-1].append(call)
        return blank

    def end_chunk(self) -> None:
        self._endings.append(self._watch())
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
                    self._fill(chunks[index].pop(0).blank, outputs.pop(0))
                    self._advance(index, chunks[index])
                    yield (done := done + 1) / total

    def _advance(self, index: int, calls: list[_Call]) -> None:
        """Compute a chunk up to its next router, and start to read the experts that it chose."""
        if not calls:
            return self._endings.pop(0)([])
        call = calls[0]
        call.evaluate([call.x, call.indices])
        call.evaluate = mx.eval  # Kept, the cache's arrays would be copied by the next chunk.
        ids = np.asarray(call.indices).reshape(-1, call.indices.shape[-1]).astype(np.int16)
        self.routing[index][call.layer] = ids
        if self._pager.is_paged(call.layer):
            chosen = dict.fromkeys(np.unique(ids).tolist())
            self._needed.setdefault(call.layer, {}).update(chosen)
        self._pager.read_for_stretch(self._needed)

    def _outputs(self, layer: int, calls: list[tuple[int, _Call]]) -> list[mx.array]:
        each = [self.routing[index][layer] for index, _ in calls]
        ids, (_, first) = np.concatenate(each), calls[0]
        x, indices = first.x, first.indices
        if len(calls) > 1:
            x = mx.concatenate([call.x.reshape(-1, x.shape[-1]) for _, call in calls])
            indices = mx.array(ids.astype(np.uint32))
        with self._pager.sparing(self._needed):
            y = self._compute(layer, x, indices, ids)
            mx.eval(y)
        self._pager.reclaim()
        return mx.split(y.reshape(len(ids), -1), np.cumsum(list(map(len, each)))[:-1].tolist())

    def _fill(self, blank: mx.array, y: mx.array) -> None:
        if (y.dtype, y.size) != (blank.dtype, blank.size):
            raise Unsuited("its experts change the type or the width of their input")
        y, stamp = mx.contiguous(y), memoryview(self._stamp).cast("B").cast("f")
        mx.synchronize()
        stamp[0] = 1.0
        mx.eval(blank, y)
        stamp[0] = 0.0
        # A comparison, since reading an element would move all of a CUDA array to the host.
        if (blank.reshape(-1)[0] == 0).item():
            raise Unsuited("something evaluates it in the middle of a pass")
        self._overwrite(blank, y)
