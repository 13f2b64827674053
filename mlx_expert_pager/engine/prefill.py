"""Reading a prompt: where its chunks end, and where checkpoints are taken."""

import itertools
import time
from typing import Any

import mlx.core as mx

from shard_tools import report

from ..memory.lending import Chunk
from ..memory.plan import MIN_CHUNK
from ..model import kvcache
from ..model.layerwise import Layerwise
from ..model.runtime import Runtime
from ..paging.layer import Phase
from .passes import Passes
from .prefixes.cache import PrefixCache
from .prompt_cache import SHORT, SPACING
from .sequence import Sequence
from .turns import SLICE_SECONDS

PROGRESS = "Reading the prompt"
WAITS = 4  # Chunks. A longer prompt waits until another's stretch has given its memory back.
BARELY_BEGUN = 1 / 3  # Of a stretch. Less is lost by starting it again than by waiting for its end.
SMALL_GAP = 0.04  # A checkpoint this near the last, as a share of the prompt, isn't worth a pass.


def pauses(sequence: Sequence) -> list[int]:
    """Where a prefill stops for a checkpoint. It leaves the token that decoding starts on."""
    cache, marks = sequence.cache, sequence.prompt.marks
    start, end = len(cache.tokens), len(sequence.history) - (sequence.next_token is None)
    found, last = [], start
    for mark in marks:
        gap = 0 if mark == marks[-1] else min(SMALL_GAP * end, SPACING / 4)
        if max(last + gap, SHORT) < mark < end:
            found.append(last := mark)
    if not cache.rewinds:
        found += range(start - start % SPACING + SPACING, end, SPACING)
    return sorted({*found, end}) if start < end else []


class Prefiller:
    """Owns the stretch that is being read layer by layer, and the length of chunk that holds other
    requests up briefly enough. Only the engine's thread uses it."""

    def __init__(self, passes: Passes, runtime: Runtime, prefixes: PrefixCache):
        self._passes, self._runtime, self._prefixes = passes, runtime, prefixes
        self._brief = 2 * MIN_CHUNK
        self._borrower: Sequence | None = None  # Slots lend their memory to one at a time.
        self._stretch: Layerwise | None = None
        self._logits: mx.array | None = None  # Of the last chunk that it has built, still lazy.

    def prefill(self, sequence: Sequence, alone: bool) -> None:
        """A step of its stretch, or else its next chunk: a short one if others are waiting."""
        cache, ends = sequence.cache, sequence.prefill_ends
        if not self._stretch and self._borrower in (None, sequence):
            self._borrow(sequence)
        if self._stretch and self._borrower is sequence:
            self._step(sequence, self._stretch)
        elif not self._borrower or ends[-1] - len(cache.tokens) <= WAITS * self._runtime.plan.chunk:
            self._chunk(sequence, alone)
        ends[:] = [end for end in ends if end > len(cache.tokens)]
        if not ends:
            self._give_back(sequence)
            report.progress(PROGRESS, 1, 1)

    def drop(self, sequence: Sequence) -> None:
        """It is leaving. Its cache keeps what earlier stretches gave it."""
        self._give_back(sequence)
        if sequence.prefill_ends:
            report.progress(PROGRESS, 1, 1)

    @property
    def in_a_stretch(self) -> bool:
        return self._stretch is not None

    def repay(self, early: bool = False) -> None:
        """Give up a loan that is only kept for the next stretch, or if `early` one whose stretch
        has barely begun. Its prompt borrows anew, from what is left by then."""
        if early and self._stretch and self._stretch.done < BARELY_BEGUN:
            self._close_stretch()
        if self._borrower and not self._stretch:
            self._runtime.stretches.lend(0, [])

    def recall(self) -> bool:
        """Give up a loan that has the KV caches' room, and its stretch. False if there is none."""
        if not self._runtime.stretches.lent_from_context:
            return False
        self._close_stretch()
        self._runtime.stretches.lend(0, [])
        return True

    def _give_back(self, sequence: Sequence) -> None:
        if self._borrower is sequence:
            self._close_stretch()
            self._borrower = None
            self._runtime.stretches.lend(0, [])

    def _borrow(self, sequence: Sequence) -> None:
        cache = sequence.cache
        chunks = self._chunks(sequence)
        if len(chunks) > 1 and sequence.next_token is None:
            # On its own, the prompt's last token would read again what later layers have evicted.
            chunks.append(Chunk(1, has_logits=True))
        # Its cache has had room for the whole prompt since it was admitted.
        ahead = len(sequence.history) * self._runtime.plan.shape.token_bytes
        ahead -= kvcache.nbytes(cache.rewindable_layers)
        loan = self._runtime.stretches.lend(len(cache.tokens), chunks, ahead)
        self._borrower = sequence if loan else None
        if loan:
            self._passes.leave(sequence)
            tokens, build = iter(sequence.history[len(cache.tokens) :]), self._passes.build

            def feed(count: int, layers: list[Any]) -> None:
                self._logits = build(mx.array([list(itertools.islice(tokens, count))]), layers)

            self._stretch = Layerwise(self._runtime, loan, cache.layers, feed)

    def _step(self, sequence: Sequence, stretch: Layerwise) -> None:
        cache, start = sequence.cache, len(sequence.cache.tokens)
        _show(sequence, stretch.done * stretch.loan.tokens)
        with self._passes.serving([sequence], Phase.PREFILL):
            if not stretch.step(sequence.cancelled):
                return self._close_stretch()
            if stretch.done < 1:
                return
            for tokens, stops in stretch.commit():
                cache.extend(sequence.history[len(cache.tokens) : start + tokens])
                if stops:
                    self._prefixes.checkpoint(cache)
        if stretch.loan.chunks[-1].has_logits and self._logits is not None:
            sequence.next_token = sequence.sampler(self._logits[:, -1], sequence.history)
        self._close_stretch()

    def _close_stretch(self) -> None:
        stretch, self._stretch, self._logits = self._stretch, None, None
        if stretch:
            loan = stretch.loan
            stretch.close()
            if loan.unfilled or loan.from_context:
                # Its graphs leave free heap behind, in room that KV caches will now grow into.
                self._runtime.return_freed_memory()

    def _chunks(self, sequence: Sequence) -> list[Chunk]:
        """All that are left. A stretch holds its checkpoints until it ends, so it takes only about
        as many as will be kept."""
        done, ends, chunks = len(sequence.cache.tokens), sequence.prefill_ends, []
        kept = None if sequence.cache.rewinds else self._prefixes.most_checkpoints(sequence.cache)
        spacing = SPACING * (-(-ends[-1] // (SPACING * kept)) if kept else 1)
        for end in ends:
            marked = end % SPACING or end in sequence.prompt.marks or end == ends[-1]
            while done < end:
                count = _even(self._runtime.plan.next_chunk(done, end - done), end - done)
                stops = done % spacing + count >= spacing or (done + count == end and marked)
                chunks.append(Chunk(count, bool(stops)))
                done += count
        return chunks

    def _chunk(self, sequence: Sequence, alone: bool) -> None:
        cache, end, runtime = sequence.cache, sequence.prefill_ends[0], self._runtime
        _show(sequence)
        count = runtime.plan.next_chunk(done := len(cache.tokens), end - done)
        if not alone and count > self._brief and self._passes.may_regroup(sequence):
            count = self._brief
        count = _even(count, end - done)
        began, read_before = time.perf_counter(), runtime.seconds()["reads"]
        self._passes.feed(sequence, sequence.history[done : done + count], Phase.PREFILL)
        mx.eval(kvcache.arrays(cache.layers))
        self._pace(count, time.perf_counter() - began, runtime.seconds()["reads"] - read_before)
        if done + count == end or done % SPACING + count >= SPACING:
            self._prefixes.checkpoint(cache)

    def _pace(self, tokens: int, seconds: float, waited: float) -> None:
        """A shorter chunk reads nearly as many experts, so each computes as long as it waits."""
        if tokens >= MIN_CHUNK:
            computing = max(seconds - waited, 1e-3)
            self._brief = max(MIN_CHUNK, int(tokens * max(SLICE_SECONDS, waited) / computing))


def _even(count: int, left: int) -> int:
    """A sliding window sums a lone token's keys in another order, so none is left over."""
    return count - (count > 2 and count + 1 == left)


def _show(sequence: Sequence, under_way: float = 0) -> None:
    done = len(sequence.cache.tokens)
    first = min(sequence.cached_tokens, done)
    total = sequence.prefill_ends[-1] - first
    report.progress(PROGRESS, done - first + int(under_way), total, "tokens")
