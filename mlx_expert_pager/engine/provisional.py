"""The decode steps that may yet be undone, and how their sequences go back if they are."""

from typing import NamedTuple

import mlx.core as mx

from ..model.runner import Runner
from .sequence import Sequence


class _Before(NamedTuple):
    sequence: Sequence
    cached_tokens: int
    random_key: mx.array


class Provisional:
    """Owns what the sequences were like before each such step. There are at most two, both of the
    same sequences. Only the engine's thread uses it."""

    def __init__(self, runner: Runner):
        self._runner = runner
        self._steps: list[list[_Before]] = []

    @property
    def sequences(self) -> list[Sequence]:
        return [before.sequence for before in self._steps[-1]] if self._steps else []

    def add(self, sequences: list[Sequence]) -> None:
        """A step of theirs has been run, and nothing has been sampled from it yet."""
        self._steps.append([_Before(s, len(s.cache.tokens), s.sampler.key) for s in sequences])

    def confirm(self, tokens: list[mx.array] | None = None, keep: int = 0) -> bool:
        """Wait for all but the last `keep`, and for their `tokens`: by default each `next_token`.
        If it returns False or raises, the sequences are back where they were before the first."""
        if tokens is None:
            tokens = [s.next_token for s in self.sequences if s.next_token is not None]
        steps, self._steps, confirmed = self._steps, [], False
        try:
            confirmed = self._runner.confirm(tokens, keep)
        finally:
            if confirmed:
                self._steps = steps[len(steps) - keep :]
            for sequence, length, key in steps[0] if steps and not confirmed else ():
                del sequence.cache.tokens[length:]
                sequence.sampler.key, sequence.next_token = key, None
        return confirmed
