"""Speculation: one step checks a draft of several tokens, and reads its experts once for all."""

import mlx.core as mx

from shard_tools import report

from ..chat.prompt import shared_length
from ..model.runtime import Runtime
from ..paging.layer import Phase
from ..paging.trial import Trial, Trials
from .drafts import MAX_DRAFT, DraftModel
from .prompt_cache import SPACING
from .rounding import Rounding
from .sequence import Sequence
from .step import SequenceStep


class DraftLength:
    """How many tokens to draft: more after a draft that was right, and none while a trial finds
    that drafts don't pay."""

    def __init__(self, trials: Trials, mode: str):
        self._trial = Trial(trials, mode, lead=1, rest=128, steps=6)
        self._length = 2 if mode == "auto" else 4

    def __call__(self) -> int:
        return self._length if self._trial.on else 0

    def record(self, seconds: float, offered: int, accepted: int) -> None:
        self._trial.record(seconds, accepted + 1, on=offered > 0)
        if offered:
            right = accepted == offered
            self._length = min(2 * self._length, MAX_DRAFT) if right else max(2, accepted + 1)


class Speculator:
    """For a reply that runs alone. Only the engine's thread uses it."""

    def __init__(self, runtime: Runtime, rounding: Rounding, model: DraftModel | None):
        self._runtime, self._rounding, self._model = runtime, rounding, model
        mode = runtime.plan.options.setting("speculation")
        self._length = DraftLength(runtime.trials, mode)
        self._even_if_resident = mode == "on" or model is not None
        # Where a batch costs as much as its tokens would, a draft can save only reads.
        self._needs_slow_reads = mode == "auto" and not runtime.backend.parallel_rows
        self._inexact: set[str | None] = set()  # Adapters with which drafts would round otherwise.
        self._accepted = 0  # Of the last draft.

    def expects_draft(self, sequence: Sequence) -> bool:
        """A draft can't follow a step that is built ahead, so then none is."""
        if not (count := self._most(sequence)):
            return False
        return self._even_if_resident or bool(sequence.ngrams.propose(sequence.words, count))

    def propose(self, sequence: Sequence) -> list[int]:
        """Never with a reply's first token, which would wait for the draft's reads."""
        if not (sequence.generated and (count := self._most(sequence))):
            return []
        draft = (self._model or sequence.ngrams).propose(sequence.words, count)
        if draft and not self._rounding.may_regroup(sequence):
            self._inexact.add(sequence.cache.adapter)
            report.inform("Speculation is off: on the CPU it would change this model's rounding.")
            return []
        return draft

    def verify(self, step: SequenceStep, logits: mx.array) -> list[int]:
        """Each token is sampled from the model as ever; the draft only decides how far one step
        can be believed. So the distribution is the model's, and a seed gives the same text."""
        (sequence,), draft = step.sequences, step.draft
        cache, history = sequence.cache, sequence.history
        length = len(cache.tokens)
        cache.extend(sequence.uncached + draft)
        new: list[int] = []
        while len(new) == shared_length(new, draft) and not any(
            token in sequence.end_tokens for token in new
        ):
            new.append(sequence.sampler(logits[:, len(new)], history + new).item())
        if len(new) <= len(draft):
            # Recurrent state can't be cut in the middle, so the next step feeds those tokens again.
            cache.restore(step.before_draft, length + len(new) * cache.rewinds)
        self._accepted = len(new) - 1
        sequence.accepted_drafts += self._accepted
        return new

    def record(self, step: SequenceStep, seconds: float) -> None:
        """How long a step took. One that catches up after a wrong draft counts as a draft."""
        rows, tokens = step.shape
        if step.phase is Phase.DECODE and rows == 1:
            self._length.record(seconds, tokens - 1, self._accepted if step.draft else 0)

    def _most(self, sequence: Sequence) -> int:
        runtime, length = self._runtime, len(sequence.history)
        if sequence.sampler.constrained or sequence.cache.adapter in self._inexact:
            return 0
        if not self._length() or (runtime.all_resident and not self._even_if_resident):
            return 0
        if self._needs_slow_reads and (spent := runtime.seconds())["reads"] <= spent["routers"] / 4:
            return 0
        # It stops short of the next checkpoint.
        wanted = min(self._length(), sequence.tokens_left - 1, -length % SPACING)
        return runtime.plan.next_chunk(length, wanted + 1) - 1
