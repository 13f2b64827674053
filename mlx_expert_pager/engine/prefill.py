"""Reading a prompt: where its chunks end, and where checkpoints are taken."""

import mlx.core as mx

from shard_tools import report

from ..memory.lending import Chunk
from ..model import kvcache
from ..model.layerwise import LayerwisePrefill
from ..model.runtime import Runtime
from ..paging.layer import Phase
from .pictures import PictureEncoder, uncut
from .prefixes.cache import PrefixCache
from .prompt_cache import SHORT, SPACING
from .rounding import Rounding
from .sequence import Sequence
from .step import SequenceStep, step_for

PROGRESS = "Reading the prompt"
WAITS = 4  # Chunks. A longer prompt waits until another has given its loan back.
BARELY_BEGUN = 1 / 3  # Of a layer-wise prefill. Starting it again loses less than waiting for it.
SMALL_GAP = 0.04  # A checkpoint this near the last, as a share of the prompt, isn't worth a pass.
SCORE_BYTES = 32  # For each logit of a prompt that is scored: it, and its float32 copies, twice.


def pauses(sequence: Sequence) -> list[int]:
    """Where a prefill stops for a checkpoint. It leaves the token that decoding starts on."""
    cache, marks = sequence.cache, sequence.prompt.marks
    start, end = len(cache.tokens), len(sequence.history) - 1
    found, last = [], start
    for mark in marks:
        gap = 0 if mark == marks[-1] else min(SMALL_GAP * end, SPACING / 4)
        if max(last + gap, SHORT) < mark < end:
            found.append(last := mark)
    if not cache.rewinds:
        found += range(start - start % SPACING + SPACING, end, SPACING)
    found = [at for at in found if not any(p.is_cut_at(at) for p in sequence.prompt.pictures)]
    return sorted({*found, end}) if start < end else []


class Prefills:
    """Cuts prompts into steps. It owns the layer-wise prefill, of which there is one at a time.
    Only the engine's thread uses it."""

    def __init__(
        self, runtime: Runtime, prefixes: PrefixCache, rounding: Rounding, pictures: PictureEncoder
    ):
        self._runtime, self._prefixes, self._rounding = runtime, prefixes, rounding
        self._lender, self._pictures = runtime.lender, pictures
        self._borrower: Sequence | None = None  # It keeps its loan from one prefill to its next.
        self._layerwise: LayerwisePrefill | None = None

    def next_step(self, sequence: Sequence, alone: bool) -> SequenceStep | None:
        """The next part of its layer-wise prefill, or else its next chunk. None if it must wait."""
        done, ends, plan = len(sequence.cache.tokens), sequence.prefill_ends, self._runtime.plan
        if not self._layerwise and self._borrower in (None, sequence):
            self._borrow(sequence)
        if (layerwise := self._layerwise) and self._borrower is sequence:
            _show(sequence, layerwise.progress * layerwise.loan.tokens)
            return step_for([sequence], Phase.PREFILL, layerwise.ids, layerwise=layerwise)
        if self._borrower and ends[-1] - done > WAITS * plan.chunk:
            return None
        _show(sequence)
        count, brief = self._next_chunk(sequence, done, ends[0]), self._runtime.backend.brief_chunk
        # Where experts are paged, a shorter chunk would read nearly as many.
        if count > brief and not alone and self._runtime.all_resident:
            count = _even(brief, ends[0] - done) if self._rounding.may_regroup(sequence) else count
        return self._step(sequence, uncut(sequence, done, count, ends[0]))

    def commit(self, step: SequenceStep, logits: mx.array | None) -> None:
        (sequence,), cache = step.sequences, step.sequences[0].cache
        done, ends = len(cache.tokens), sequence.prefill_ends
        if step.layerwise and not step.layerwise.running:
            if step.layerwise.done:
                self._commit_layerwise(sequence, step.layerwise)
            self._close()
        elif logits is not None:
            _score(sequence, done, logits)
            cache.extend(sequence.history[done : done + (count := step.shape[1])])
            if done + count == ends[0] or done % SPACING + count >= SPACING:
                self._prefixes.checkpoint(cache)
        ends[:] = [end for end in ends if end > len(cache.tokens)]
        if not ends:
            self._give_back(sequence)
            report.progress(PROGRESS, 1, 1)

    def drop(self, sequence: Sequence) -> None:
        """It is leaving. Its cache keeps what has been committed to it."""
        self._give_back(sequence)
        if sequence.prefill_ends:
            report.progress(PROGRESS, 1, 1)

    @property
    def layerwise_sequence(self) -> Sequence | None:
        """The one that is being read layer by layer."""
        return self._borrower if self._layerwise else None

    def hand_over(self, sequence: Sequence) -> Sequence | None:
        """A new sequence that takes its cache and its layer-wise prefill, and ends with that. None
        if it has none that is worth keeping."""
        layerwise = self._layerwise if self._borrower is sequence else None
        if not (layerwise and layerwise.running and layerwise.progress >= BARELY_BEGUN):
            return None
        report.progress(PROGRESS, 1, 1)
        self._borrower = sequence.heir(len(sequence.cache.tokens) + layerwise.loan.tokens)
        return self._borrower

    def repay(self, early: bool = False) -> None:
        """Give up a loan that is only kept for the next layer-wise prefill, or if `early` one whose
        prefill has barely begun. Its prompt borrows anew, from what is left by then."""
        if early and self._layerwise and self._layerwise.progress < BARELY_BEGUN:
            self._close()
        if self._borrower and not self._layerwise:
            self._lender.repay()

    def recall(self) -> bool:
        """Give up a loan that has the KV caches' room, and its prefill. False if there is none."""
        if not self._lender.ledger.lent_from_context:
            return False
        self._close()
        self._lender.repay()
        return True

    def _step(self, sequence: Sequence, count: int) -> SequenceStep:
        ids = mx.array([sequence.uncached[:count]])
        return self._pictures.show(step_for([sequence], Phase.PREFILL, ids))

    def _give_back(self, sequence: Sequence) -> None:
        if self._borrower is sequence:
            self._close()
            self._borrower = None
            self._lender.repay()

    def _borrow(self, sequence: Sequence) -> None:
        cache, chunks = sequence.cache, self._chunks(sequence)
        if len(chunks) > 1 and not sequence.request.prefill_only:
            # On its own, the prompt's last token would read again what later layers have evicted.
            chunks.append(Chunk(1, has_logits=True))
        # Its cache has had room for the whole prompt since it was admitted.
        ahead = len(sequence.history) * self._runtime.plan.shape.token_bytes
        ahead -= kvcache.nbytes(cache.rewindable_layers)
        loan = self._lender.lend(len(cache.tokens), chunks, ahead)
        self._borrower = sequence if loan else None
        if loan:
            self._runtime.runner.separate(cache.layers)
            whole = self._step(sequence, loan.tokens)
            self._layerwise = LayerwisePrefill(self._lender, loan, whole)

    def _commit_layerwise(self, sequence: Sequence, layerwise: LayerwisePrefill) -> None:
        cache, start = sequence.cache, len(sequence.cache.tokens)
        for at, logits in layerwise.take_logits():
            if start + at == len(sequence.history) - 1:
                sequence.next_token = sequence.sampler(logits[:, -1], sequence.history)
            else:
                _score(sequence, start + at, logits)
        for tokens, stops in layerwise.commit():
            cache.extend(sequence.history[len(cache.tokens) : start + tokens])
            if stops:
                self._prefixes.checkpoint(cache)

    def _close(self) -> None:
        layerwise, self._layerwise = self._layerwise, None
        if layerwise:
            loan = layerwise.loan
            layerwise.close()
            if loan.unfilled or loan.from_context:
                # Its graphs leave free heap behind, in room that KV caches will now grow into.
                self._runtime.return_freed_memory()

    def _chunks(self, sequence: Sequence) -> list[Chunk]:
        """All that are left. A layer-wise prefill holds its checkpoints until it ends, so it takes
        only about as many as will be kept."""
        done, ends, chunks = len(sequence.cache.tokens), sequence.prefill_ends, []
        kept = None if sequence.cache.rewinds else self._prefixes.most_checkpoints(sequence.cache)
        spacing = SPACING * (-(-ends[-1] // (SPACING * kept)) if kept else 1)
        for end in ends:
            marked = end % SPACING or end in sequence.prompt.marks or end == ends[-1]
            while done < end:
                count = self._next_chunk(sequence, done, end)
                stops = done % spacing + count >= spacing or (done + count == end and marked)
                scored = _is_scored(sequence, done + count)
                chunks.append(Chunk(count, bool(stops), has_logits=scored, scored=scored))
                done += count
        return chunks

    def _next_chunk(self, sequence: Sequence, done: int, end: int) -> int:
        plan = self._runtime.plan
        count = plan.next_chunk(done, end - done)
        if _is_scored(sequence, done + count):
            fitting = max(2, plan.workspace // (SCORE_BYTES * plan.shape.vocabulary))
            count = min(count, max(fitting, sequence.first_scored - done))
        return uncut(sequence, done, _even(count, end - done), end)


def _is_scored(sequence: Sequence, end: int) -> bool:
    """Whether the logits of a chunk that ends there are wanted."""
    return end > sequence.first_scored


def _score(sequence: Sequence, position: int, logits: mx.array) -> None:
    if _is_scored(sequence, position + logits.shape[1]):
        sequence.score(position, logits[0])


def _even(count: int, left: int) -> int:
    """A sliding window sums a lone token's keys in another order, so none is left over."""
    return count - (count > 2 and count + 1 == left)


def _show(sequence: Sequence, under_way: float = 0) -> None:
    done = len(sequence.cache.tokens)
    first = min(sequence.cached_tokens, done)
    total = sequence.prefill_ends[-1] - first
    report.progress(PROGRESS, done - first + int(under_way), total, "tokens")
