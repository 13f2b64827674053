"""The KV caches of running and recent replies, so that only a prompt's new tokens are prefilled."""

import hashlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.nn as nn

from ...chat.prompt import shared_length
from ...chat.request import Request
from ...errors import BudgetError
from ...memory.costs import CACHE_STEP, checkpoints
from ...model import kvcache
from ...model.runtime import Runtime
from ..drafts import MAX_DRAFT
from ..prompt_cache import SPACING, PromptCache
from .disk import DiskPrefixes

MAX_IDLE = 8
EXTRA_CHECKPOINT_BYTES = 64 * 10**6  # For each running cache, beyond the checkpoints of the plan.
WORTH_KEEPING = 64  # A cache with fewer prompt tokens of its own is taken over, not copied.
# With `coarse_reuse`, a prompt reuses whole messages or whole blocks of so many tokens. Otherwise a
# caller could guess another's prompt token by token, and read each hit from `cached_tokens`.
BLOCK = 64


@dataclass
class _Lease:
    """What a running cache has room for."""

    tokens: int
    checkpoints: int = 1
    marks: Sequence[int] = ()
    next_turn: int = 0  # Where its conversation's next prompt is likeliest to part from it.

    @property
    def favoured(self) -> Sequence[int]:
        """The places whose checkpoints are most worth keeping."""
        return self.marks if self.checkpoints > 1 else [self.next_turn]


class PrefixCache:
    """Owns the caches, and tells the ledger what they take. Idle ones stay while all of them
    together hold no more than one full context would. Only the engine's thread uses it."""

    def __init__(
        self,
        model: nn.Module,
        runtime: Runtime,
        disk: DiskPrefixes | None,
        end_tokens: Container[int],
    ):
        """`end_tokens` are those that end a message."""
        self._end_tokens = end_tokens
        self._model, self._runtime, self._disk, self._ledger = model, runtime, disk, runtime.ledger
        self._running: dict[PromptCache, _Lease] = {}
        self._idle: list[PromptCache] = []  # Least recently used first.
        self._unsaved: dict[PromptCache, None] = {}  # Those that the disk may lack, in order.
        self._chunk = runtime.plan.chunk

    # A running cache's life.

    def has_room(self, length: int) -> bool:
        """For one more running cache. The first always has."""
        lengths = [*(lease.tokens for lease in self._running.values()), self._with_spare(length)]
        needed = self._ledger.plan.replies(lengths)
        return not self._running or needed <= self._ledger.kv_limit(len(lengths))

    def take(
        self, prompt: list[int], marks: Sequence[int], adapter: str | None, request: Request
    ) -> PromptCache:
        """A cache with as much of `prompt` as is known, until `release`. `marks` are where the next
        prompt is likely to part from this one."""
        # If a whole message follows the last mark, the next turn will keep all of this prompt.
        at_mark = marks and not any(token in self._end_tokens for token in prompt[marks[-1] :])
        next_turn = marks[-1] if at_mark else len(prompt)
        lease = _Lease(self._with_spare(len(prompt)), marks=marks, next_turn=next_turn)
        cache = self._from_memory(prompt, adapter, request, lease)
        cache.stored, cache.store, cache.prompt_length = 0, request.store, len(prompt)
        self._running[cache] = lease
        try:
            self._fit()
            if self._disk and not cache.resumed:
                self._disk.load(cache, prompt[:-1], lambda n: self._reused(prompt, n, request))
            self.checkpoint(cache)
        except BaseException:
            del self._running[cache]
            self._unsaved.pop(cache, None)
            raise
        return cache

    def reserve(self, cache: PromptCache, length: int) -> bool:
        """Make room for one more step from `length` tokens. False if other caches leave none."""
        plan, lease = self._runtime.plan, self._running[cache]
        before = lease.tokens
        if min(length + MAX_DRAFT + 1, plan.context) > before:
            lease.tokens = self._with_spare(length)
        elif plan.chunk == self._chunk:  # Sliding windows hold a chunk, which follows the budget.
            return True
        if not (fits := self._fit()):
            lease.tokens = before
        return fits

    def checkpoint(self, cache: PromptCache, marked: bool = False) -> None:
        """Call it only when no step will take back what the cache holds. It is `marked` if the next
        prompt is likely to part here."""
        lease = self._running[cache]
        lease.marks = [*lease.marks, len(cache.tokens)] if marked else lease.marks
        cache.checkpoint(lease.favoured, lease.checkpoints)
        if self._disk and cache.goes_to_disk:
            self._disk.write_state(cache)
            self._unsaved[cache] = None

    def most_checkpoints(self, cache: PromptCache) -> int | None:
        """How many checkpoints memory will keep for it. None if the disk takes them all."""
        lease = self._running[cache]
        if self._disk and cache.goes_to_disk:
            return None
        return lease.checkpoints

    def release(self, cache: PromptCache) -> None:
        del self._running[cache]
        cache.settled = len(cache.tokens)
        self._idle.append(cache)
        if self._disk and cache.goes_to_disk:
            self._unsaved[cache] = None
        # After a lone reply its room stays held, since the next turn will want as much.
        if self._running or self._ledger.kv_beyond:
            self._fit()

    # The disk.

    def write_behind(self) -> bool:
        """Start the next write, without holding up a running reply. False if there are no more."""
        if self._disk and self._unsaved and not (self._running and self._disk.busy):
            self._write_next(next(iter(self._unsaved)))
        return bool(self._unsaved)

    def rest(self) -> None:
        """Drop the idle caches, if the disk can have them."""
        if self._disk:
            self.flush()
            self._idle = [cache for cache in self._idle if not cache.goes_to_disk]

    def flush(self) -> None:
        """Write all that is left to write, on this thread."""
        if self._disk:
            self._disk.wait()
            self._disk.in_background = False  # No thread can start while the interpreter exits.
            while self._unsaved:
                self._write_next(next(iter(self._unsaved)))

    def _write_next(self, cache: PromptCache) -> None:
        del self._unsaved[cache]
        if self._disk and self._disk.write_next(cache, finished=cache not in self._running):
            self._unsaved[cache] = None

    def _save(self, cache: PromptCache) -> None:
        while cache in self._unsaved:
            self._write_next(cache)

    # Saved conversations.

    def find(self, tokens: list[int]) -> PromptCache | None:
        """The longest that holds a start of `tokens` and no other text. Text that was not to be
        stored, such as a message that was typed and not sent, is taken back for that."""

        def usable(cache: PromptCache) -> int:
            count = cache.reusable([*tokens, -1])
            return count if count == len(cache.tokens) or not cache.store else 0

        best = max(reversed(self._idle), key=usable, default=None)
        if best is None or not (length := usable(best)):
            return None
        best.rewind(length)
        return best

    def adopt(self, length: int, read: Callable[[], dict[str, Any]]) -> list[int]:
        """Make room for `length` tokens, then take in the cache that `read` returns."""
        cache = PromptCache(kvcache.make(self._model))
        self._running[cache] = _Lease(self._with_spare(length))
        try:
            self._fit()
            cache.adopt(read())
        except BaseException:
            del self._running[cache]
            raise
        self.release(cache)
        return list(cache.tokens)

    # Memory.

    def _reused(self, prompt: list[int], shared: int, request: Request) -> int:
        """How many tokens a prompt may reuse, if it parts from an earlier one after `shared`."""
        while (
            request.coarse_reuse and shared % BLOCK and prompt[shared - 1] not in self._end_tokens
        ):
            shared -= 1
        return shared

    def _from_memory(
        self, prompt: list[int], adapter: str | None, request: Request, lease: _Lease
    ) -> PromptCache:
        def reusable(cache: PromptCache) -> int:
            shared = min(shared_length(cache.tokens, prompt), cache.settled)
            if cache.rewinds and shared < cache.settled:  # Checkpoints are coarse already.
                whole_prompt = cache.prompt_length if shared >= cache.prompt_length else 0
                shared = max(whole_prompt, self._reused(prompt, shared, request))
            count = cache.reusable(prompt[: shared + 1])
            # Nothing that extends a resumed cache is stored, so it is not used for a few tokens.
            barred = self._disk and cache.resumed and count < min(SPACING, len(cache.tokens) / 2)
            return 0 if barred else count

        salt, caches = _digest(request.cache_salt), [*reversed(self._idle), *self._running]
        ours = [cache for cache in caches if (cache.adapter, cache.salt) == (adapter, salt)]
        best = max(ours, key=reusable, default=None)
        reused = reusable(best) if best else 0
        for cache in list(self._unsaved):
            # The disk has checkpoints that memory has not, and they need their segments.
            if not cache.rewinds and shared_length(cache.tokens, prompt) > reused:
                self._save(cache)
        if best is None or not reused:
            return PromptCache(kvcache.make(self._model), adapter, salt)
        if best not in self._running:
            self._idle.remove(best)
            plan, shared = self._ledger.plan, shared_length(best.tokens, prompt)
            lengths = [other.tokens for other in (*self._running.values(), lease)]
            # Templates rewrite a reply for the next turn, so a reply alone is not worth keeping.
            goes_on = min(best.prompt_length, len(best.tokens)) - shared < WORTH_KEEPING
            if goes_on or best.nbytes + plan.replies(lengths) > self._ledger.kv_planned:
                self._save(best)
                tail = len(best.tokens) - reused
                best.rewind(reused)
                if tail >= WORTH_KEEPING:
                    best.shrink()
                return best
            self._idle.append(best)
        twin = best.fork(reused)  # First, because making room may drop the checkpoint it needs.
        self._fit(lease)
        twin.thin(lease.favoured, lease.checkpoints)
        twin.shrink()
        return twin

    def _with_spare(self, length: int) -> int:
        return min(length + CACHE_STEP // 2, self._runtime.plan.context)

    def _fit(self, *coming: _Lease, least_beyond: int = 0) -> bool:
        """Share out the room: to running caches, then to the copy that lets a write go on in the
        background, to further checkpoints, and to idle caches. False if the first don't fit."""
        ledger, leases = self._ledger, [*self._running.values(), *coming]
        plan, lengths = ledger.plan, [lease.tokens for lease in leases]
        self._chunk = 0  # Until it fits, every step tries again.
        if (total := plan.replies(lengths)) > (limit := ledger.kv_limit(len(leases))):
            return False
        unsaved = [len(cache.tokens) for cache in self._unsaved]
        copy = self._for_writing(max(lengths + unsaved)) if self._disk and lengths else 0
        in_background = 0 < copy <= limit - total
        total += copy if in_background else 0
        if self._disk and not (in_background and self._disk.in_background):
            self._disk.wait()
            self._disk.in_background = False  # Until its room is held.
        for lease in leases:
            size = plan.costs.snapshot(lease.tokens, 0)
            extra = self._extra_checkpoints(lease.tokens, size, ledger.kv_planned - total)
            lease.checkpoints, total = checkpoints(lease.tokens) + extra, total + extra * size
        for cache, lease in self._running.items():
            cache.thin(lease.favoured, lease.checkpoints)
        try:
            ledger.hold_kv(total + self._keep_idle(total), least_beyond)
        except BudgetError:
            return False
        self._runtime.apply_budget()
        if ledger.plan.chunk != plan.chunk:
            # The charge has changed the chunk, and so what sliding windows hold. Fit again, but
            # never lower the charge, or the two could change each other for ever.
            return self._fit(*coming, least_beyond=ledger.kv_beyond)
        self._chunk = plan.chunk
        if self._disk:
            self._disk.in_background = in_background
        return True

    def _for_writing(self, length: int) -> int:
        """A copy of a segment or of a state, on its way to the disk."""
        plan = self._ledger.plan
        return max(min(length, SPACING) * plan.shape.token_bytes, plan.costs.snapshot(length, 0))

    def _extra_checkpoints(self, length: int, size: int, free: int) -> int:
        """Checkpoints of `size` beyond the plan's, as far as they are useful and fit in `free`."""
        wanted = length // SPACING + 4 - checkpoints(length)  # And at three marks, and the end.
        most = max(EXTRA_CHECKPOINT_BYTES, 0 if self._ledger.plan.pages else 3 * size)
        return max(0, min(wanted, min(free, most) // size)) if size else 0

    def _keep_idle(self, taken: int) -> int:
        """Drop the idle caches that don't fit beside `taken` bytes, and return what the rest hold.
        Slots never shrink for a cache that is also on disk."""
        ledger, sizes = self._ledger, {cache: cache.nbytes for cache in self._idle}
        for cache in list(sizes):
            on_disk = self._disk and cache.goes_to_disk and cache not in self._unsaved
            most = ledger.kv_held if on_disk and ledger.plan.pages else ledger.kv_planned
            if taken + sum(sizes.values()) > min(most, ledger.kv_planned) or len(sizes) > MAX_IDLE:
                self._save(cache)
                self._idle.remove(cache)
                del sizes[cache]
        return sum(sizes.values())


def _digest(salt: str | None) -> str | None:
    """A salt may be an API key, so files and their names get only this."""
    return None if salt is None else hashlib.sha256(ascii(salt).encode()).hexdigest()
