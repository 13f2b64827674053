"""How much of the budget the KV caches may have."""

import math

from ...errors import BudgetError
from ...memory.costs import SAMPLING_BYTES, checkpoints
from ...model.runtime import Runtime
from ..prompt_cache import SPACING

# Of what the budget has to spare. Replies that took more would lose in misses what they gain by
# being decoded together. A long prompt may borrow half, and the workspace has a twentieth.
BATCH_SHARE = 0.4
EXTRA_CHECKPOINT_BYTES = 64 * 10**6  # For each running cache, beyond the checkpoints of the plan.


class Room:
    """The plan has room for one full context. This owns the charge for what running replies take
    beyond that. Only the engine's thread uses it."""

    def __init__(self, runtime: Runtime):
        self._runtime, self.charged = runtime, 0

    @property
    def planned(self) -> int:
        """Less what a stretch has borrowed of it."""
        plan = self._runtime.plan
        return plan.conversation(plan.context) - self._runtime.stretches.lent_from_context

    def needed(self, lengths: list[int]) -> int:
        """By replies that run together, each with so many tokens."""
        plan = self._runtime.plan
        sampling = max(0, len(lengths) - 1) * SAMPLING_BYTES * plan.shape.vocabulary
        return sum(map(plan.conversation, lengths)) + sampling

    def limit(self, replies: int) -> float:
        """The most that so many running replies may have."""
        plan = self._runtime.plan
        if replies < 2:
            return self.planned
        if plan.budget is None:
            return math.inf
        free = plan.budget - plan.min_budget
        most = BATCH_SHARE * (free + self.charged)
        # Other charges may have cut what is free since a prompt borrowed its half.
        lent = self._runtime.statement()["prefill"] - self._runtime.stretches.lent_from_context
        if lent > plan.workspace:
            most = min(most, self.charged + max(0, free - lent))
        return self.planned + most

    def for_writing(self, length: int) -> int:
        """A copy of a segment or of a state, on its way to the disk."""
        segment = min(length, SPACING) * self._runtime.plan.shape.token_bytes
        return max(segment, self.checkpoint_bytes(length))

    def checkpoint_bytes(self, length: int) -> int:
        return sum(x.size(length, 0) for x in self._runtime.plan.shape.cache if not x.rewinds)

    def extra_checkpoints(self, length: int, free: int) -> int:
        """How many more than the plan's a cache has use for, and so many free bytes can hold."""
        size = self.checkpoint_bytes(length)
        wanted = length // SPACING + 4 - checkpoints(length)  # And at three marks, and the end.
        return max(0, min(wanted, min(free, EXTRA_CHECKPOINT_BYTES) // size)) if size else 0

    def hold(self, nbytes: int, least_charge: int = 0) -> bool:
        """Slots have made room for so much when this returns, unless it returns False."""
        planned = self.planned
        if (beyond := max(least_charge, nbytes - planned)) != self.charged:
            try:
                self._runtime.charge("replies", beyond)
            except BudgetError:
                return False
            self.charged = beyond
        self._runtime.hold_kv(min(nbytes, planned))
        return True
