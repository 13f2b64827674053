"""Which of the running sequences take the next step.

A batch uses more experts a step than there may be slots to keep. On real routing with a third of
the experts resident, four unrelated replies miss more than twice as often together as apart.
"""

import itertools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from ..paging.trial import Trial, Trials
from .sequence import Sequence

SLICE_SECONDS = 1.0  # How long prefill may hold up replies, before they get as long.
BRIEF_TURN, FEWEST_STEPS = 32, 8  # Tokens, and steps of a wide batch.
# Where the disk is the limit, a reply takes so many steps to get its experts back, and they cost
# as much again as later ones. So its turn is long, and those steps are not timed.
SETTLING_STEPS, LONG_TURN = 16, 512
DISK_BOUND = 0.2  # The share of a batch's time that it waits for reads, from which turns are tried.
# Once a lone reply waits for reads STARVED of its time, a batch wins only if its replies use the
# same experts. That is rare until together they choose SHARING of a layer's experts.
STARVED, SHARING = 2 / 3, 1 / 2


@dataclass
class _Turn:
    """Decode steps of one sequence, or of all that can share its passes."""

    leader: Sequence
    brief: bool  # It is a latecomer's first.
    comparable: bool = False  # Its last step could have been taken either way.
    together: bool = False
    steps: int = 0
    tokens: int = 0

    @property
    def over(self) -> bool:
        long = self.comparable and not (self.together or self.brief)
        return self.tokens >= (LONG_TURN if long else BRIEF_TURN) and self.steps >= FEWEST_STEPS


class Turns:
    """Prompts are read in turn, a chunk each, and share the time equally with decoding.

    Replies are decoded together, or where that is slower, in long turns. One that arrives when
    others are under way gets a short turn at once, which is enough for a title.

    It owns the turn, and only the engine's thread uses it.
    """

    def __init__(
        self,
        can_share: Callable[[list[Sequence]], bool],
        chosen_share: float,
        trials: Trials,
        read_seconds: Callable[[], float],
        clock: Callable[[], float] = time.perf_counter,
    ):
        """`chosen_share` is the share of a layer's experts that one token chooses."""
        self._can_share, self._read_seconds, self._clock = can_share, read_seconds, clock
        self._batching = Trial(trials, "auto", 1, rest=2048, steps=FEWEST_STEPS, tokens=BRIEF_TURN)
        self._chosen_share, self._have_met = chosen_share, False
        self._waiting_share = 0.0  # Of recent decode steps' time, that went to reads.
        self._decoded: weakref.WeakKeyDictionary[Sequence, int] = weakref.WeakKeyDictionary()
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
        share = (self._read_seconds() - read_before) / max(seconds, 1e-9)
        self._waiting_share += (share - self._waiting_share) / min(turn.steps, FEWEST_STEPS)
        # A lone reply's steps count too, and so spare the first trial of turns.
        if self._waiting_share > DISK_BOUND if turn.together else turn.steps > SETTLING_STEPS:
            self._batching.record(seconds, tokens, on=turn.together)
        if turn.over:
            self._turn = None

    def _next_replies(self, replying: list[Sequence]) -> list[Sequence]:
        under_way = any(self._decoded.get(sequence, 0) >= BRIEF_TURN for sequence in replying)
        new = [sequence for sequence in replying if sequence not in self._decoded]
        if self._turn is None or self._turn.leader not in replying:
            self._turn = _Turn(self._longest_waiting(replying), brief=False)
        if not under_way:
            self._decoded.update(dict.fromkeys(new, 0))
        elif new and not self._turn.brief:
            self._turn = _Turn(new[0], brief=True)
        turn = self._turn
        group = [s for s in replying if s.cache.adapter == turn.leader.cache.adapter]
        turn.comparable = len(group) > 1 and self._can_share(group)
        together = turn.comparable and self._prefers_batch(len(group))
        if together != turn.together:
            turn.together, turn.steps, turn.tokens = together, 0, 0
        chosen = group if together else [turn.leader]
        self._decoded.update({s: self._decoded.get(s, 0) + 1 for s in chosen})
        return chosen

    def _prefers_batch(self, width: int) -> bool:
        starved = self._waiting_share > STARVED and width * self._chosen_share < SHARING
        if starved and not self._have_met:
            self._batching.keep(False)
        self._have_met = True
        return self._batching.on

    def _longest_waiting(self, sequences: list[Sequence]) -> Sequence:
        return min(sequences, key=self._last_served)

    def _last_served(self, sequence: Sequence) -> int:
        return self._served.get(sequence, 0)
