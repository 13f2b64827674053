"""Reading a prompt: where its chunks end, and where checkpoints are taken."""

import time

import mlx.core as mx

from shard_tools import report

from ..memory.plan import MIN_CHUNK
from ..model import kvcache
from ..model.runtime import Runtime
from ..paging.layer import Phase
from .passes import Passes
from .prefixes.cache import PrefixCache
from .prompt_cache import SHORT, SPACING
from .sequence import Sequence
from .turns import SLICE_SECONDS

PROGRESS = "Reading the prompt"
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
    """Owns the length of chunk that holds other requests up briefly enough. Only the engine's
    thread uses it."""

    def __init__(self, passes: Passes, runtime: Runtime, prefixes: PrefixCache):
        self._passes, self._runtime, self._prefixes = passes, runtime, prefixes
        self._brief = 2 * MIN_CHUNK

    def prefill(self, sequence: Sequence, alone: bool) -> None:
        """The next chunk, which is a short one if others are waiting."""
        cache, ends, runtime = sequence.cache, sequence.prefill_ends, self._runtime
        done, first = len(cache.tokens), min(sequence.cached_tokens, len(cache.tokens))
        report.progress(PROGRESS, done - first, ends[-1] - first, "tokens")
        count = runtime.plan.next_chunk(done, ends[0] - done)
        if not alone and count > self._brief and self._passes.may_regroup(sequence):
            count = self._brief
        # A sliding window sums a lone token's keys in another order, so none is left over.
        count -= count > 2 and done + count + 1 == ends[0]
        began, read_before = time.perf_counter(), runtime.seconds()["reads"]
        self._passes.feed(sequence, sequence.history[done : done + count], Phase.PREFILL)
        mx.eval(kvcache.arrays(cache.layers))
        self._pace(count, time.perf_counter() - began, runtime.seconds()["reads"] - read_before)
        if done + count == ends[0] or done % SPACING + count >= SPACING:
            self._prefixes.checkpoint(cache)
        if done + count == ends[0]:
            del ends[0]
        if not ends:
            report.progress(PROGRESS, 1, 1)

    def drop(self, sequence: Sequence) -> None:
        """It leaves, and may be in the middle of its prompt."""
        if sequence.prefill_ends:
            report.progress(PROGRESS, 1, 1)

    def _pace(self, tokens: int, seconds: float, waited: float) -> None:
        """A shorter chunk reads nearly as many experts, so each computes as long as it waits."""
        if tokens >= MIN_CHUNK:
            computing = max(seconds - waited, 1e-3)
            self._brief = max(MIN_CHUNK, int(tokens * max(SLICE_SECONDS, waited) / computing))
