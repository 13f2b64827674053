"""The KV caches of recent conversations, so that only a prompt's new tokens are prefilled."""

from collections.abc import Callable
from typing import Any

import mlx.nn as nn

from ..chat.prompt import shared_length
from ..memory.costs import CACHE_STEP
from ..model import kvcache
from ..model.runtime import Runtime
from .prompt_cache import PromptCache
from .speculation import MAX_DRAFT

MAX_CACHES = 8
WORTH_KEEPING = 64  # Tokens. A shorter tail is overwritten, not kept beside the new one.


class PrefixCache:
    """Owns the caches, which together hold no more than one full context would, and tells the
    ledger what they take. Only the engine's thread uses it."""

    def __init__(self, model: nn.Module, runtime: Runtime):
        self._model, self._runtime = model, runtime
        self._caches: list[PromptCache] = []  # Least recently used first; the last is in use.
        self._reserved = -1  # Tokens that the one in use has room for.
        self._chunk = runtime.plan.chunk

    def take(self, prompt: list[int]) -> PromptCache:
        """The cache that holds most of `prompt`, rewound to what they share."""
        best = max(reversed(self._caches), key=lambda c: c.reusable(prompt), default=None)
        reused = best.reusable(prompt) if best else 0
        if best is None or not reused:
            return self._add(PromptCache(kvcache.make(self._model)), len(prompt))
        self._caches.remove(best)
        tail = len(best.tokens) - shared_length(best.tokens, prompt)
        plan = self._runtime.plan
        both = best.nbytes + plan.conversation(len(prompt)) <= plan.conversation(plan.context)
        if tail >= WORTH_KEEPING and both:
            self._caches.append(best)
            self._make_room(len(prompt), self._caches)
            best = best.fork(reused)
        elif reused < len(best.tokens):
            best.rewind(reused)
            if tail >= WORTH_KEEPING:
                best.shrink()
        return self._add(best, len(prompt))

    def reserve(self, length: int) -> None:
        """Make room for the cache in use to take one more step from `length` tokens."""
        plan = self._runtime.plan
        # Sliding windows hold a chunk, whose length changes with the budget.
        if min(length + MAX_DRAFT + 1, plan.context) > self._reserved or plan.chunk != self._chunk:
            self._reserved, self._chunk = min(length + CACHE_STEP // 2, plan.context), plan.chunk
            self._make_room(self._reserved, self._caches[:-1])

    def find(self, tokens: list[int]) -> PromptCache | None:
        """The longest that holds only a start of `tokens`: no other conversation's text."""
        ours = [c for c in self._caches if c.tokens and c.tokens == tokens[: len(c.tokens)]]
        return max(ours, key=lambda cache: len(cache.tokens), default=None)

    def adopt(self, length: int, read: Callable[[], dict[str, Any]]) -> list[int]:
        """Make room for `length` tokens, then take in the cache that `read` returns."""
        cache = self._add(PromptCache(kvcache.make(self._model)), length)
        try:
            cache.adopt(read())
        except BaseException:
            self._caches.remove(cache)
            raise
        return list(cache.tokens)

    def _add(self, cache: PromptCache, length: int) -> PromptCache:
        self._caches.append(cache)
        self._reserved = -1
        self.reserve(length)
        return cache

    def _make_room(self, length: int, idle: list[PromptCache]) -> None:
        plan, idle = self._runtime.plan, list(idle)
        needed, limit = plan.conversation(length), plan.conversation(plan.context)
        while idle and (needed + sum(c.nbytes for c in idle) > limit or len(idle) >= MAX_CACHES):
            self._caches.remove(idle.pop(0))
        self._runtime.hold_kv(needed + sum(c.nbytes for c in idle))
