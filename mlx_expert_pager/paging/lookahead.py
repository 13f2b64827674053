"""Guessing the next layer's experts, by running its router on an estimate of its input.

Guessing further ahead, or more experts than the router will take, saved 2% at most in simulation.
"""

from typing import Any

import mlx.core as mx
import numpy as np

from .pager import Pager
from .trial import Trial, Trials

FIRST_SAMPLES = 8  # Steps that are learned from before the map is used.
SAMPLE_EVERY, MEMORY = 8, 32  # After those: one step in so many, and the last so many of them.


class InputMap:
    """Estimates each layer's input from that of the layer before, by a line for each dimension,
    which it fits as the model decodes. A full matrix wasted no fewer reads on Granite."""

    def __init__(self) -> None:
        self._steps = self._samples = 0
        self._moments = mx.array(0.0)  # The means of x, y, x × x and x × y, where y follows x.
        self._lines: list[tuple[mx.array, mx.array]] = []  # Each layer's slopes and intercepts.

    def __call__(self, layer: int, x: mx.array) -> mx.array:
        if not self._lines:
            return x
        slopes, intercepts = self._lines[layer]
        return x * slopes + intercepts

    def learn(self, inputs: list[mx.array]) -> None:
        """From every layer's input in one step. The device does the work, and nothing waits."""
        self._steps += 1
        if self._samples >= FIRST_SAMPLES and self._steps % SAMPLE_EVERY:
            return
        self._samples += 1
        rows = mx.stack(inputs).reshape(len(inputs), -1, inputs[0].shape[-1])
        rows = rows[:, -1:].astype(mx.float32)
        x, y = rows[:-1], rows[1:]
        sample = mx.stack([x, y, x * x, x * y])
        self._moments += (sample - self._moments) / min(self._samples, MEMORY)
        if self._samples >= FIRST_SAMPLES:
            x, y, square, product = self._moments
            variance = mx.maximum(square - x * x, 0)
            # With few samples, or little variance, a slope stays near 1.
            doubt = 4 * variance / self._samples + variance.mean(-1, keepdims=True) / 100 + 1e-6
            slopes = (product - x * y + doubt) / (variance + doubt)
            shape = len(x), *[1] * (inputs[0].ndim - 2), -1  # A row's, so that none is broadcast.
            parts = (a.astype(inputs[0].dtype).reshape(shape) for a in (slopes, y - slopes * x))
            self._lines = list(zip(*(mx.split(a, len(a)) for a in parts)))
        mx.async_eval(self._moments, self._lines)


class Lookahead:
    """Owns the map, and the trials that decide whether guessing pays. Used by the thread that runs
    the model."""

    def __init__(self, pager: Pager, routers: list[Any], mode: str, trials: Trials):
        self._pager, self._routers, self._mode, self._all = pager, [*routers, None], mode, trials
        self.reset()

    def reset(self) -> None:
        """Forget what was measured."""
        self.forget_map()
        # For steps of one token, and of several: those miss more, and so gain more.
        self._trials = [
            Trial(self._all, self._mode, lead=8, rest=256, steps=2, untimed=1) for _ in range(2)
        ]

    def forget_map(self) -> None:
        self._map = InputMap()

    def guess(self, layer: int, x: mx.array, top_k: int, decoding: bool) -> mx.array | None:
        """Lazy: the next layer's scores or its choices, for a gate or `experts` to read."""
        router, one_row = self._routers[layer + 1], x.size == x.shape[-1]
        wanted = self._trials[not one_row].on if decoding else self._mode != "off"
        if router is None or not wanted or not self._pager.is_paged(layer + 1):
            return None
        try:
            output = router(self._map(layer, x) if decoding else x)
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

    def learn(self, inputs: list[mx.array]) -> None:
        """From one decode step that has run: the input of each layer's experts."""
        alike = len(inputs) == len(self._routers) - 1 > 1 and len({x.shape for x in inputs}) == 1
        if alike and any(trial.on for trial in self._trials) and not self._pager.all_whole:
            self._map.learn(inputs)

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
