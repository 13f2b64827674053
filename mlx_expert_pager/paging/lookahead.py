"""Guessing the next layer's experts, by running its router on this layer's input.

Guessing further ahead, or more experts than the router will take, saved 2% at most in simulation.
"""

from typing import Any

import mlx.core as mx
import numpy as np

from .pager import Pager
from .trial import Trial, Trials


class Lookahead:
    """Owns the trials that decide whether guessing pays. Used by the thread that runs the model."""

    def __init__(self, pager: Pager, routers: list[Any], mode: str, trials: Trials):
        self._pager, self._routers, self._mode, self._all = pager, [*routers, None], mode, trials
        self.reset()

    def reset(self) -> None:
        """Forget what was measured."""
        # For steps of one token, and of several: those miss more, and so gain more.
        self._trials = [
            Trial(self._all, self._mode, lead=8, rest=256, steps=2, untimed=1) for _ in range(2)
        ]

    def guess(self, layer: int, x: mx.array, top_k: int, decoding: bool) -> mx.array | None:
        """Lazy: the next layer's scores or its choices, for a gate or `experts` to read."""
        router, one_row = self._routers[layer + 1], x.size == x.shape[-1]
        wanted = self._trials[not one_row].on if decoding else self._mode != "off"
        if router is None or not wanted or not self._pager.is_paged(layer + 1):
            return None
        try:
            output = router(x)
            if one_row and isinstance(output, mx.array):
                return output  # Sorting a few hundred numbers is cheaper on the host.
            if isinstance(output, mx.array):
                return mx.argpartition(output, -top_k, axis=-1)[..., -top_k:]
            return _choices(output, rank=one_row and not self._pager.reads_overlap)
        except (TypeError, ValueError, AttributeError, StopIteration):
            self._routers[layer + 1] = None  # It wants other inputs than its experts do.
            return None

    def experts(self, guessed: np.ndarray, top_k: int) -> list[int]:
        """From the values of a guess, likeliest first."""
        if guessed.dtype.kind == "f":
            return guessed.ravel().argsort()[: -top_k - 1 : -1].tolist()
        if guessed.size == top_k:
            return guessed.ravel().astype(np.int64).tolist()
        counts = np.bincount(guessed.ravel().astype(np.int64))
        return np.argsort(-counts)[: np.count_nonzero(counts)].tolist()

    def record(self, seconds: float, tokens: int) -> None:
        """One decode step."""
        self._trials[tokens > 1].record(seconds, tokens)


def _choices(output: tuple[mx.array, ...], rank: bool) -> mx.array:
    """Where guesses are read in turn, the likeliest go first: the last may never be read."""
    ids = next(a for a in output if mx.issubdtype(a.dtype, mx.integer))
    for weights in output if rank else ():
        if weights.shape == ids.shape and mx.issubdtype(weights.dtype, mx.floating):
            return mx.take_along_axis(ids, mx.argsort(-weights), axis=-1)
    return ids
