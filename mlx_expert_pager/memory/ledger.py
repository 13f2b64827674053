"""The budget's one owner. Whatever takes memory charges it here, by name."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from shard_tools import report
from shard_tools.formats.catalog import Catalog

from ..errors import BudgetError, UsageError
from ..options import Options
from ..placement.policy import policy_bytes
from ..sizes import spell_up
from .costs import FREE_REQUEST_BYTES, Costs, request_bytes, request_charge
from .lending import Chunk, Loan, lend
from .plan import CONTEXTS, MB, Plan, make_plan, replan
from .system import System

# What the process gains after it is measured: threads, templates, the classifier, the modules of a
# server or a chat, ordinary requests and the heap's own waste. The Governor measures any more.
SLACK = 75 * MB
HEADROOM = 24 * MB  # Kept above a process that has outgrown that, for its growth between checks.
JITTER = 12 * MB  # The interpreter's size differs by a few megabytes from one run to the next.
OTHER_READERS = 7  # Threads besides the readers that may each hold an expert, as downloads do.
# The share of the budget's spare room that a batch's KV caches may take from the slots. With more,
# the extra misses would cost all that batching gains. It leaves room for a prompt's loan.
BATCH_SHARE = 0.4


class OnLoan(BudgetError):
    """A charge that would fit, but for what a prompt has borrowed."""


class Ledger:
    """Owns the plan and every charge. Slots get the rest, which the Governor then applies.

    Any thread may call it.
    """

    def __init__(
        self,
        catalog: Catalog,
        costs: Costs,
        options: Options,
        system: System,
        in_use: int,
        trunk: int,
        before_loading: int = 0,
        hypothetical: bool = False,
    ):
        """`in_use` is the process without the model. `before_loading` is the peak of sharding it,
        if that comes first. A `hypothetical` ledger accepts a budget that this machine lacks."""
        self._system, self._lock = system, threading.RLock()
        direct = costs.backend.copies_slots and not costs.downloads  # From a file into its slot.
        buffers = 1 if direct else options.setting("readers") + OTHER_READERS
        self._charges = {
            "interpreter": in_use + SLACK + costs.backend.driver_bytes,
            "trunk": trunk,
            "placement": policy_bytes(options.policy, *catalog.shape, costs.shape.top_k),
            "buffers": costs.backend.cache_bytes + buffers * costs.largest_expert,
        }
        self._automatic = options.budget_bytes is None
        budget = options.budget_bytes
        if options.resident is None and not hypothetical:
            budget = self._allowed(budget)
        self._before_loading = before_loading
        self._lent = 0  # To a prompt that is read layer by layer, in place of the workspace.
        self.lent_from_context = 0  # The part of the loan that was planned for KV caches.
        self._borrowed = 0  # By work between two steps, beyond the workspace.
        self._outgrown = 0  # By how much the process is larger than its charges say.
        self._requests = 0  # What requests hold, from their first byte until their reply ends.
        self._room_for_requests = 0  # The part of their charge that slots have made room for.
        self._admitting = threading.Lock()
        self.changes = 0  # Counts whatever may have changed the room for slots.
        self._make_plan(catalog, costs, options, budget)

    def _make_plan(
        self, catalog: Catalog, costs: Costs, options: Options, budget: int | None
    ) -> None:
        plan = make_plan(catalog, costs, options, budget, sum(self._charges.values()))
        least = max(plan.min_budget, self._charges["interpreter"] + self._before_loading)
        self.plan: Plan = replace(plan, min_budget=least)
        self._kv = plan.conversation(0)

    def with_charge(self, name: str, nbytes: int) -> "Ledger":
        """Plan again from the start, before the model is loaded."""
        plan, self._charges[name] = self.plan, nbytes
        self._make_plan(plan.catalog, plan.costs, plan.options, plan.budget)
        return self

    @property
    def smallest_budget(self) -> int:
        """With a margin, so that it also does for the next run."""
        return _with_jitter(self.plan.min_budget)

    def smallest_budget_with(self, charge: Callable[[Plan], int], context: int) -> int:
        """The least budget from which every load has room for such a charge and such a context.
        A larger budget may choose a longer context and so not fit, so it searches downwards."""
        plan, passing = self.plan, ("replies", "requests", "pictures", "vision")
        fixed = sum(n for name, n in self._charges.items() if name not in passing)
        context = min(context, plan.options.context or plan.shape.max_context)

        def does(budget: int) -> bool:
            other = make_plan(plan.catalog, plan.costs, plan.options, budget, fixed)
            return other.context >= context and replan(other, budget, fixed + charge(other)).fits

        budget = 2 * (plan.min_budget + charge(plan))
        while not does(budget):
            budget *= 2
        for step in (budget // 100, MB):
            while does(budget - step):
                budget -= step
        return _with_jitter(budget)

    def require_fit(self) -> None:
        self._require_fit(self.plan, self._automatic)

    def charge(self, name: str, nbytes: int) -> None:
        """Replace the charge of this name, or raise BudgetError and leave it."""
        with self._lock:
            plan, charges = self.plan, self._charges | {name: nbytes}
            if charges != self._charges:
                new = replan(plan, plan.budget, self._fixed(charges))
                self._require_fit(new, self._automatic, reason := f" with its {name}")
                if nbytes > self._charges.get(name, 0):
                    lent = max(0, self._lent - self.lent_from_context - new.workspace)
                    needed = replace(new, min_budget=new.min_budget + lent)
                    self._require_fit(needed, self._automatic, reason, OnLoan)
                self.plan, self._charges = new, charges
                self.changes += 1

    # Requests.

    def try_admit(self, nbytes: int) -> bool:
        """Take memory for a request, until `release`. False if slots would first have to shrink."""
        with self._lock:
            fits = self._requests + nbytes <= FREE_REQUEST_BYTES + self._room_for_requests
            self._requests += nbytes if fits else 0
            return fits

    def admit(self, nbytes: int, charge: Callable[[str, int], None]) -> None:
        """Take memory for a request, and wait for slots to shrink if need be. `charge` must charge
        this ledger and return once they have, or raise BudgetError."""
        while not self.try_admit(nbytes):
            with self._admitting:
                wanted = request_charge(self._requests + nbytes)
                charge("requests", max(wanted, self._room_for_requests))
                with self._lock:
                    self._room_for_requests = self._charges["requests"]

    def release(self, nbytes: int) -> None:
        """It never waits. Slots take the memory back at the Governor's next check."""
        with self._lock:
            self._requests -= nbytes
            if self._requests <= FREE_REQUEST_BYTES and self._room_for_requests:
                self._room_for_requests = 0
                self.charge("requests", 0)

    # KV caches.

    @property
    def kv_planned(self) -> int:
        """The plan's room for one full context, less what a prompt has borrowed of it."""
        plan = self.plan
        if plan.budget is None:  # Checkpoints then cost no slots.
            return plan.conversation(plan.context) + 2 * plan.costs.snapshot(
                plan.context, plan.chunk
            )
        return plan.conversation(plan.context) - self.lent_from_context

    @property
    def kv_beyond(self) -> int:
        """What replies that run together are charged beyond `kv_planned`."""
        return self._charges.get("replies", 0)

    @property
    def kv_held(self) -> int:
        return self._kv + self.kv_beyond

    def kv_limit(self, replies: int) -> float:
        """The most that the caches of so many running replies may have."""
        with self._lock:
            plan = self.plan
            if replies < 2:
                return self.kv_planned
            if plan.budget is None:
                return math.inf
            free = plan.budget - plan.min_budget
            most = BATCH_SHARE * (free + self.kv_beyond)
            # Other charges may have cut what is free since a prompt took its loan.
            if (lent := self._lent - self.lent_from_context) > plan.workspace:
                most = min(most, self.kv_beyond + max(0, free - lent))
            return self.kv_planned + most

    def hold_kv(self, nbytes: int, least_beyond: int = 0) -> None:
        """Set the KV caches' share. Raises BudgetError if the part beyond the plan doesn't fit."""
        with self._lock:
            planned = self.kv_planned
            if (beyond := max(least_beyond, nbytes - planned)) != self.kv_beyond:
                self.charge("replies", beyond)
            self.changes += min(nbytes, planned) != self._kv
            self._kv = min(nbytes, planned)

    # Prompts, the process, and what is left for slots.

    def lend(self, position: int, chunks: list[Chunk], ahead: int = 0) -> Loan | None:
        """Room to read the first of these chunks layer by layer. It replaces the last loan. Of the
        KV caches' share, `ahead` is held for these chunks and not yet allocated."""
        with self._lock:
            before, self._lent = self._lent, 0
            loan = None
            if len(chunks) > 1:
                loan = lend(self.plan, self.room(), self._kv, position, chunks, ahead)
            self._lent = loan.nbytes - loan.unfilled if loan else 0
            self.lent_from_context = loan.from_context if loan else 0
            self.changes += self._lent != before
            return loan

    @contextmanager
    def borrowing(self, nbytes: int) -> Iterator[None]:
        """For work between two steps. No KV cache grows meanwhile, so it may have what they haven't
        taken, the workspace, and all the slots but one step's. Raises BudgetError beyond that."""
        with self._lock:
            plan = self.plan
            beyond = max(0, nbytes - max(0, plan.workspace - self._lent))
            least = plan.slot_bytes([group.least for group in plan.groups])
            if plan.budget is not None and beyond and self.room() - beyond < least:
                raise BudgetError(f"The budget has no {report.size(nbytes)} to spare.")
            self._borrowed, self.changes = beyond, self.changes + 1
        try:
            yield
        finally:
            with self._lock:
                self._borrowed, self.changes = 0, self.changes + 1

    def measured(self, outside_arrays: int) -> None:
        """Record what the process holds besides MLX's arrays. Slots give way to any excess."""
        with self._lock:
            arrays = ("trunk", "buffers", "adapters", "pictures", "replies", "batch", "scores")
            expected = sum(n for name, n in self._charges.items() if name not in arrays)
            self._outgrown = max(0, outside_arrays + HEADROOM - expected)

    def set_budget(self, budget: str | int) -> None:
        """Too small a budget is refused, and the old one holds."""
        with self._lock:
            if self.plan.budget is None:
                raise UsageError(
                    "This session has a fixed resident fraction. Open it with a budget."
                )
            asked = Options(budget).budget_bytes
            plan = replan(self.plan, self._allowed(asked), self._fixed(self._charges))
            self._require_fit(plan, asked is None)
            self.plan, self._automatic = plan, asked is None
            self.changes += 1

    def room(self, kv: int | None = None) -> int:
        """Bytes for slots. With `kv`, as if the KV caches held that much."""
        with self._lock:
            plan = self.plan
            taken = sum(self._charges.values()) + self._outgrown + max(plan.workspace, self._lent)
            free = (plan.budget or 0) - taken - self._borrowed - (self._kv if kv is None else kv)
            return int(free * plan.options.setting("pool_scale"))

    def slots(self, kv: int | None = None) -> list[int]:
        return self.plan.share(self.room(kv))

    def statement(self) -> dict[str, int]:
        """Where the budget goes now."""
        with self._lock:
            slots = self.plan.slot_bytes(self.slots())
            return self._charges | {
                "slots": slots,
                "kv_cache": self._kv,
                "prefill": max(self.plan.workspace, self._lent),
            }

    def _fixed(self, charges: dict[str, int]) -> int:
        """The charges, less the one large request that the plan already has room for."""
        planned = request_bytes(self.plan.context)
        return sum(charges.values()) - min(charges.get("requests", 0), planned)

    def _allowed(self, asked: int | None) -> int:
        if asked is None:
            return self._system.auto_budget()
        limit, why = self._system.ceiling()
        if asked > limit:
            report.warn(f"The budget is lowered to the {report.size(limit)} that {why}.")
        return min(asked, limit)

    @staticmethod
    def _require_fit(
        plan: Plan, automatic: bool, reason: str = "", kind: type[BudgetError] = BudgetError
    ) -> None:
        if plan.budget is None or plan.fits:
            return
        least, size = _with_jitter(plan.min_budget), report.size(plan.budget)
        given = f"The {size} of memory that is free" if automatic else f"A budget of {size}"
        hint = " A smaller --context needs less." if plan.context > CONTEXTS[0] else ""
        raise kind(
            f"{given} is too small for this model{reason}. "
            f"The smallest that would do is --budget {spell_up(least)}.{hint}",
            least,
        )


def _with_jitter(budget: int) -> int:
    return math.ceil((budget + JITTER) / MB) * MB
