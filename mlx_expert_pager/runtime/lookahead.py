"""Runs the next layer's router on this layer's input, and starts reading what it names."""

from typing import Any

import mlx.core as mx
import numpy as np

from ..storage.queue import AHEAD
from .pager import INLINE_BYTES, Pager
from .trial import Trial

MAX_AHEAD = 32  # Experts. In prefill, enough to keep the disk busy through the next attention.


class Lookahead:
    def __init__(self, pager: Pager, routers: list[Any], mode: str):
        self.pager = pager
        self._routers = [*routers, None]
        self._asked = mode
        self._scores = False
        self.reset()

    def reset(self) -> None:
        """Forget what was measured."""
        tiny = all(pool.layout.nbytes <= INLINE_BYTES for pool in self.pager.pools)
        # Such a read is over sooner than the guess.
        pointless = self._asked == "auto" and tiny and not self.pager.store.throttle
        self._mode = "off" if pointless else self._asked
        self.trial = Trial(self._mode, samples=12, rest=256)
        self._mean_misses = 0.0

    def guess(self, layer: int, x: mx.array, top_k: int) -> mx.array | None:
        """Lazy: the next layer's scores for one token, or its choices."""
        router, single = self._routers[layer + 1], x.size == x.shape[-1]
        if router is None or not (self.trial.on if single else self._mode != "off"):
            return None
        pool = self.pager.pool_of.get((layer + 1) * self.pager.experts)
        if pool and pool.table.whole:
            return None
        try:
            output = router(x)
            self._scores = isinstance(output, mx.array)
            if not self._scores:
                return self._choices(output, rank=single and not self.pager.queue.traffic.parallel)
            if single:
                return output  # Sorting a few hundred numbers is cheaper on the host.
            self._scores = False
            return mx.argpartition(output, -top_k, axis=-1)[..., -top_k:]
        except (TypeError, ValueError, AttributeError, StopIteration):
            self._routers[layer + 1] = None  # It wants other inputs than its experts do.
            return None

    @staticmethod
    def _choices(output: tuple[mx.array, ...], rank: bool) -> mx.array:
        """Where guesses are read in turn, the likeliest go first: the last may never be read."""
        ids = next(a for a in output if mx.issubdtype(a.dtype, mx.integer))
        for weights in output if rank else ():
            if weights.shape == ids.shape and mx.issubdtype(weights.dtype, mx.floating):
                return mx.take_along_axis(ids, mx.argsort(-weights), axis=-1)
        return ids

    def act(self, layer: int, guessed: np.ndarray | None, top_k: int) -> None:
        if guessed is None:
            return
        if self._scores:
            ids = guessed.ravel().argsort()[: -top_k - 1 : -1].tolist()
        elif guessed.size == top_k:
            ids = guessed.ravel().astype(np.int64).tolist()
        else:
            counts = np.bincount(guessed.ravel().astype(np.int64))
            ids = np.argsort(-counts)[: np.count_nonzero(counts)].tolist()
        self.read_ahead(layer + 1, ids)

    def read_ahead(self, layer: int, ids: list[int]) -> None:
        first, known = layer * self.pager.experts, self.pager.pool_of
        keys = [key for expert in ids if (key := first + expert) in known]
        if len(keys) > MAX_AHEAD:
            absent = [key for key in keys if key not in known[key].table.slot_of]
            keys = list(set(keys).difference(absent)) + absent[:MAX_AHEAD]
        self.pager.prefetch(keys, AHEAD)

    def record(self, seconds: float, read_seconds: float, misses: int) -> None:
        """One decoded token. Its wait is scaled to the usual number of misses, which vary."""
        self._mean_misses += (misses - self._mean_misses) / (16 if self._mean_misses else 1)
        wait = read_seconds * self._mean_misses / misses if misses else 0
        self.trial.record(seconds - read_seconds + wait)
