"""Which of the running sequences take the next step."""

import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from ..paging.trial import Trial
from .sequence import Sequence

SLICE_SECONDS = 1.0  # How long prefill may hold up replies, before they get as long.
TURN_TOKENS = 32  # Long enough for a reply to find its own experts still in their slots.
TURN_STEPS = 8  # The fewest in a turn, so that a wide batch's can be timed.
DISK_BOUND = 0.2  # The share of a batch's time that it waits for reads, from which turns are tried.
TRIAL_TURNS, REST_TURNS = 3, 48


@dataclass
class _Turn:
    """Decode steps of one sequence, or of all that can share its passes."""

    leader: Sequence
    together: bool
    comparable: bool = True  # At every step, it could have been taken either way.
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    waited: float = 0.0


class Turns:
    """Prompts are read in turn, a chunk each, and share the time equally with decoding.

    Replies are decoded together. But a batch uses more experts a step than there may be slots to
    keep, so while it waits for reads it is timed against taking turns, and the faster is kept.

    It owns those timings, and only the engine's thread uses it.
    """

    def __init__(
        self,
        can_share: Callable[[list[Sequence]], bool],
        read_seconds: Callable[[], float],
        clock: Callable[[], float] = time.perf_counter,
    ):
        self._can_share, self._read_seconds, self._clock = can_share, read_seconds, clock
        self._trial = Trial("auto", TRIAL_TURNS, REST_TURNS)
        self._served: weakref.WeakKeyDictionary[Sequence, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count(1)
        self._turn: _Turn | None = None
        self._owed = 0.0  # Seconds that prefill has had more than decoding.
        self._contended = self._repaying = False
        self._step = 0, 0.0, 0.0  # Its decoded tokens, and the two clocks at its start.

    def next(self, running: list[Sequence]) -> list[Sequence]:
        """One sequence to prefill, or those to decode. Call `done` when they have."""
        reading = [sequence for sequence in running if sequence.prefill_ends]
        replying = [sequence for sequence in running if not sequence.prefill_ends]
        self._contended = bool(replying)
        self._owed = max(0.0, self._owed) if replying else 0.0
        self._repaying = self._owed > (0 if self._repaying else SLICE_SECONDS)
        prefills = bool(reading) and not self._repaying
        chosen = [self._longest_waiting(reading)] if prefills else self._next_replies(replying)
        for sequence in sorted(chosen, key=self._last_served):  # A batch keeps its own order.
            self._served[sequence] = next(self._count)
        self._step = 0 if prefills else len(chosen), self._clock(), self._read_seconds()
        return chosen

    def done(self) -> None:
        tokens, began, read_before = self._step
        seconds = self._clock() - began
        if self._contended:
            self._owed += -seconds if tokens else seconds
        if not (tokens and (turn := self._turn)):
            return
        turn.steps, turn.tokens = turn.steps + 1, turn.tokens + tokens
        turn.seconds += seconds
        turn.waited += self._read_seconds() - read_before
        if turn.tokens >= TURN_TOKENS and turn.steps >= TURN_STEPS:
            self._turn = None
            if turn.comparable and (not turn.together or turn.waited > DISK_BOUND * turn.seconds):
                self._trial.record(turn.seconds / turn.tokens)

    def _next_replies(self, replying: list[Sequence]) -> list[Sequence]:
        if self._turn is None or self._turn.leader not in replying:
            self._turn = _Turn(self._longest_waiting(replying), self._trial.on)
        turn = self._turn
        group = [s for s in replying if s.cache.adapter == turn.leader.cache.adapter]
        shares = len(group) > 1 and self._can_share(group)
        turn.comparable &= shares
        return group if shares and turn.together else [turn.leader]

    def _longest_waiting(self, sequences: list[Sequence]) -> Sequence:
        return min(sequences, key=self._last_served)

    def _last_served(self, sequence: Sequence) -> int:
        return self._served.get(sequence, 0)
