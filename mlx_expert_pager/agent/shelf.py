"""The caches of recent conversations, charged to the budget."""

import mlx.nn as nn

from ..runtime import kvcache
from ..runtime.runtime import Runtime
from .prompt_cache import PromptCache, shared_length

MAX_CACHES = 8
WORTH_KEEPING = 64  # Tokens. A shorter tail is overwritten, not kept beside the new one.


class Shelf:
    """Together they hold no more than one full context would."""

    def __init__(self, model: nn.Module, runtime: Runtime):
        self._model, self._runtime = model, runtime
        self.caches: list[PromptCache] = []  # The one in use is last.
        self._others: dict[str, int] = {}
        self._reserved = -1

    def new(self) -> PromptCache:
        return PromptCache(kvcache.make(self._model))

    def take(self, prompt: list[int]) -> PromptCache:
        """The cache that holds most of `prompt`, rewound to what they share."""
        best = max(reversed(self.caches), key=lambda c: c.reusable(prompt), default=None)
        reused = best.reusable(prompt) if best else 0
        if best is None or not reused:
            return self.add(self.new(), len(prompt))
        self.caches.remove(best)
        tail = len(best.tokens) - shared_length(best.tokens, prompt)
        plan = self._runtime.plan
        both = best.nbytes + plan.conversation(len(prompt)) <= plan.conversation(plan.context)
        if tail >= WORTH_KEEPING and both:
            self.caches.append(best)
            self._make_room(len(prompt), self.caches)
            best = best.fork(reused)
        elif reused < len(best.tokens):
            best.rewind(reused)
            if tail >= WORTH_KEEPING:
                best.shrink()
        return self.add(best, len(prompt))

    def add(self, cache: PromptCache, length: int) -> PromptCache:
        self.caches.append(cache)
        self._reserved = -1
        self.reserve(length)
        return cache

    def reserve(self, length: int) -> None:
        """Make room for the cache in use to reach `length` tokens."""
        if length > self._reserved:
            self._reserved = min(length + kvcache.STEP // 2, self._runtime.plan.context)
            self._make_room(self._reserved, self.caches[:-1])

    def charge(self, what: str, nbytes: int) -> None:
        """Set aside memory for something else that a reply needs."""
        plan, others = self._runtime.plan, self._others | {what: nbytes}
        if plan.budget is not None:
            plan.refuse_unless_it_fits(sum(others.values()), f" with its {what}")
        self._others = others
        self._make_room(max(self._reserved, 0), self.caches[:-1])

    def _make_room(self, length: int, idle: list[PromptCache]) -> None:
        plan, idle = self._runtime.plan, list(idle)
        needed, limit = plan.conversation(length), plan.conversation(plan.context)
        while idle and (needed + sum(c.nbytes for c in idle) > limit or len(idle) >= MAX_CACHES):
            self.caches.remove(idle.pop(0))
        self._runtime.set_aside(needed + sum(c.nbytes for c in idle) + sum(self._others.values()))
