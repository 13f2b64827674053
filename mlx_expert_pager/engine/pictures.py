"""Encoding a prompt's pictures before it is read, with memory that the slots give up meanwhile."""

from contextlib import ExitStack, suppress
from dataclasses import replace

import mlx.core as mx

from ..errors import BudgetError, GpuTimeout, translated
from ..model.runtime import Runtime
from ..model.vision.budget import features_bytes, reading_bytes, too_small
from ..model.vision.family import Shown
from ..model.vision.tower import Tower
from ..pictures import Placed
from .sequence import Sequence
from .step import SequenceStep

# A request's salt and a picture's digest. Without the salt, timing would tell of another's picture.
_Key = tuple[str | None, str]


class PictureEncoder:
    """Owns the features of recent pictures, for up to a context of tokens, and the ledger's charges
    for pictures. Only the engine's thread uses it."""

    def __init__(self, runtime: Runtime, tower: Tower):
        self._runtime, self._tower = runtime, tower
        self._features: dict[_Key, mx.array] = {}  # Least recently used first.
        self._admitted: set[Sequence] = set()  # They have pictures to read, and the memory for it.
        self._library = 0  # The charge for mlx-vlm, once it is needed.

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether its next step can be taken."""
        admitted = sequence in self._admitted
        return not self._missing(sequence) if admitted else not _unread(sequence)

    def update(self, running: list[Sequence]) -> None:
        """Give back what is held for pictures that have been read."""
        if done := {s for s in self._admitted if s not in running or not _unread(s)}:
            self._admitted -= done
            self._charge(self._admitted)

    def prepare(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Encode the next picture that it lacks, if there is memory. Returns False if it must be
        paused: there is none, and no other running sequence can go on and so free some."""
        runtime, tower, missing = self._runtime, self._tower, self._missing(sequence)
        sizes = (tower.encoding_bytes(p.grid.tokens, p.picture.pixels) for p in missing)
        ledger, work = runtime.ledger, max(sizes, default=0)
        with ExitStack() as loan:
            try:
                if missing and not self._library:
                    ledger.charge("vision", library := tower.library_bytes())
                    self._library = library
                self._charge(self._admitted | {sequence})
                loan.enter_context(ledger.borrowing(work))
            except BudgetError:
                self._admitted.discard(sequence)
                self._charge(self._admitted)
                if len(running) > 1:
                    return any(s in self._admitted or not _unread(s) for s in running)
                raise too_small(ledger, tower, self._bytes({sequence}) + work) from None
            self._admitted.add(sequence)
            if missing:
                runtime.apply_budget()
                self._features[_key(sequence, missing[0])] = self._encode(sequence, missing[0])
        return True

    def show(self, step: SequenceStep) -> SequenceStep:
        """The step with its sequences' pictures."""
        if not any(rows := [sequence.prompt.pictures for sequence in step.sequences]):
            return step
        first = step.sequences[0]
        features = {placed: self._features[_key(first, placed)] for placed in _unread(first)}
        return replace(step, pictures=Shown(self._tower.family, rows, features))

    def _encode(self, sequence: Sequence, placed: Placed) -> mx.array:
        """It is tried again once if macOS ends the GPU's work."""
        arguments = placed, self._runtime.plan.shape.itemsize, sequence.cancelled.is_set
        with suppress(GpuTimeout), translated():
            return self._tower.encode(*arguments)
        return self._tower.encode(*arguments)

    def _missing(self, sequence: Sequence) -> list[Placed]:
        return [p for p in _unread(sequence) if _key(sequence, p) not in self._features]

    def _charge(self, sequences: set[Sequence]) -> None:
        """For these, and for as many other pictures' features as fit. Raises BudgetError."""
        ledger, features, wanted = self._runtime.ledger, self._features, _wanted(sequences)
        for key in wanted.keys() & features.keys():
            features[key] = features.pop(key)
        others, needed = [key for key in features if key not in wanted], self._bytes(sequences)
        while True:
            tokens = sum(len(features[key]) for key in others)
            try:
                if tokens <= max(0, ledger.plan.context - sum(wanted.values())):
                    return ledger.charge("pictures", needed + features_bytes(ledger.plan, tokens))
            except BudgetError:
                ledger.charge("pictures", needed)  # If this fails too, no features are lost.
            del features[others.pop(0)]

    def _bytes(self, sequences: set[Sequence]) -> int:
        """Their features, and the most that a step over a whole picture takes."""
        plan = self._runtime.plan
        steps = [
            reading_bytes(plan, placed.grid.tokens, placed.end, s.first_scored < placed.end)
            for s in sequences
            for placed in _unread(s)
            if placed.whole
        ]
        return features_bytes(plan, sum(_wanted(sequences).values())) + max(steps, default=0)


def uncut(sequence: Sequence, done: int, count: int, end: int) -> int:
    """A chunk of `count` tokens from `done`, made shorter or longer if it would end in a picture
    that must stay whole. No lone token is left before the picture, or between it and `end`."""
    for placed in sequence.prompt.pictures:
        if placed.is_cut_at(done + count):
            if placed.start - done > 1:
                return placed.start - done
            return (end if end == placed.end + 1 else placed.end) - done
    return count


def _key(sequence: Sequence, placed: Placed) -> _Key:
    return sequence.request.cache_salt, placed.picture.digest


def _unread(sequence: Sequence) -> list[Placed]:
    return [p for p in sequence.prompt.pictures if p.end > len(sequence.cache.tokens)]


def _wanted(sequences: set[Sequence]) -> dict[_Key, int]:
    """The tokens of each picture that they have yet to read."""
    return {_key(s, placed): placed.grid.tokens for s in sequences for placed in _unread(s)}
