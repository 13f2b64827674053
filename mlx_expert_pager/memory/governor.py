"""Resizing the pools to the room that the ledger leaves, and to the system's memory pressure."""

import math
from collections import deque
from collections.abc import Callable
from typing import Protocol

from shard_tools import report

from ..backends.slot_memory import FREES_AS_IT_COPIES
from .ledger import HEADROOM, Ledger
from .system import Pressure, System

CHECK_SECONDS = 1.0
# A small Mac reports "warning" for much of the day, so a warning cuts the slots only once. Critical
# pressure cuts them every few seconds, which gives the system time to notice each cut.
WARNING_SHARE = 0.85
CRITICAL_CUT, CRITICAL_SECONDS, LEAST_SHARE = 0.75, 5.0, 0.05
# Slots come back after this long without pressure. If the pressure then returns, it was ours, and
# the next wait is twice as long.
CALM_SECONDS = 300.0
# After this much growth the heap is trimmed before it is measured. CUDA's compiler leaves gigabytes
# of freed heap, which would otherwise be taken from the slots for good.
TRIM_BYTES = 256 * 10**6
UNEVEN = 0.3  # How far a pool may stray from its share, so that fewer pools are emptied.
# A resize may have to read its pool again. After so many within so long, small gains must wait.
FEW_RESIZES, CHURN_SECONDS = 5, 600.0


class Pools(Protocol):
    @property
    def slots(self) -> list[int]: ...

    @property
    def unwritten_bytes(self) -> int: ...

    def resize(self, pool: int, slots: int, once_freed: Callable[[], None]) -> None: ...

    def carry(self, pool: int, slots: int) -> None: ...


class Governor:
    """Owns the cap that memory pressure puts on slots. Call it between forward passes,
    from the thread that has the pools."""

    def __init__(self, ledger: Ledger, pools: Pools, system: System):
        self._ledger, self._pools, self._system = ledger, pools, system
        self._cap = math.inf  # The most bytes of slots that memory pressure allows.
        self._calm_needed, self._regrown = CALM_SECONDS, False
        self._checked = self._cut = self._calm_since = system.now()
        self._samples: deque[tuple[float, int]] = deque()  # When, and the bytes outside arrays.
        self._trimmed = self._outside_arrays()  # The least such bytes since the heap was trimmed.
        self._changes, self._plan = ledger.changes, ledger.plan
        self._resized: deque[float] = deque(maxlen=FEW_RESIZES)  # When the last ones were.
        self._resting = False  # A rest has been asked for.
        self._rested = False  # The pools have been emptied for one, and must grow again.

    def rest(self) -> None:
        """From the next check until `wake`, the pools hold one step's experts and no more."""
        self._resting = True

    def wake(self) -> bool:
        """True if the next check has slots to bring back."""
        self._resting = False
        return self._rested

    def check(self) -> bool:
        """Cheap unless the ledger has changed or a second has passed. True if it resized."""
        ledger, now = self._ledger, self._system.now()
        if self._resting or self._rested:
            return self._follow_rest()
        due = now - self._checked >= CHECK_SECONDS
        if ledger.plan.budget is None or not (due or ledger.changes != self._changes):
            return False
        self._changes = ledger.changes
        before, planned, self._plan = self._pools.slots, self._plan, ledger.plan
        if due:
            self._checked = now
            self._measure(now)
            self._follow_pressure(now)
        self._fit(eager=planned.budget != ledger.plan.budget)
        return self._pools.slots != before

    def _follow_rest(self) -> bool:
        plan, before = self._ledger.plan, self._pools.slots
        least = [group.least for group in plan.groups]
        room = int(min(self._ledger.room(), self._cap))
        self._rested = True  # It stays set if a resize fails, so the next check tries again.
        self._resize_all(least if self._resting else plan.share(room))
        self._rested = self._resting
        return self._pools.slots != before

    def _measure(self, now: float) -> None:
        """Where freed memory lingers, one sample may be too high. So the least of the last few
        seconds' samples is taken."""
        system, samples = self._system, self._samples
        outside = self._outside_arrays()
        if outside > self._trimmed + TRIM_BYTES:
            system.return_freed_memory()
            self._trimmed = outside = self._outside_arrays()
        self._trimmed = min(self._trimmed, outside)
        samples.append((now, outside))
        span = 4 * system.linger_seconds
        while len(samples) > 1 and now - samples[1][0] >= span:
            samples.popleft()
        if now - samples[0][0] >= span:
            self._ledger.measured(min(nbytes for _, nbytes in samples))

    def _outside_arrays(self) -> int:
        arrays = max(0, self._system.array_bytes() - self._pools.unwritten_bytes)
        return self._system.footprint() - arrays

    def _follow_pressure(self, now: float) -> None:
        pressure, plan = self._system.pressure(), self._ledger.plan
        room = min(self._ledger.room(), plan.catalog.expert_bytes)
        if pressure == Pressure.NORMAL:
            if self._cap < math.inf and now - self._calm_since >= self._calm_needed:
                self._cap = 2 * self._cap if 2 * self._cap < room else math.inf
                self._calm_since, self._regrown = now, True
                self._fit(eager=True)
            return
        self._calm_since, first = now, self._cap == math.inf
        if self._regrown:
            self._calm_needed, self._regrown = min(2 * self._calm_needed, 16 * CALM_SECONDS), False
        held = plan.slot_bytes(self._pools.slots)
        if first:
            report.inform("The system is short of memory; giving some slots back.")
        if pressure == Pressure.WARNING and first:
            self._cap = WARNING_SHARE * held
        elif pressure == Pressure.CRITICAL and (first or now - self._cut >= CRITICAL_SECONDS):
            self._cap, self._cut = max(CRITICAL_CUT * held, LEAST_SHARE * room), now

    def _fit(self, eager: bool = False) -> None:
        """A resize copies or empties its pool, so they are kept rare: pools shrink a step further
        than they must, and grow only for a gain of more than a step."""
        plan, now = self._ledger.plan, self._system.now()
        everything = plan.catalog.expert_bytes
        room = int(min(self._ledger.room(), everything, self._cap))
        held = plan.slot_bytes(self._pools.slots)
        step = max(int(held * plan.costs.backend.resize_step), *plan.slot_costs)
        calm = len(self._resized) < FEW_RESIZES or now - self._resized[0] > CHURN_SECONDS
        if room == everything > held:
            self._move(room, room)
        elif held > room:
            # The extra step is for the KV cache to grow into. A cap leaves that room already.
            self._move(room if room + 1 > self._cap else room - step, room)
        elif room - held > (1 if eager else 1.5 if calm else 3) * step:
            self._move(room - step // 2, room - step)

    def _move(self, goal: int, enough: int) -> None:
        """Change as few pools as will do, starting with those furthest from their fair share. No
        further pool is touched once they have reached `enough` bytes, on their way to `goal`."""
        plan, old = self._ledger.plan, self._pools.slots
        fair, new, costs = plan.share(goal), list(old), plan.slot_costs
        shrinking = plan.slot_bytes(old) > goal
        for i in sorted(range(len(old)), key=lambda i: old[i] / fair[i], reverse=shrinking):
            group, held = plan.groups[i], plan.slot_bytes(new)
            if held <= enough if shrinking else held >= enough:
                break
            affordable = old[i] + (goal - held) // costs[i]
            if shrinking:
                wanted = min(old[i], max(affordable, math.ceil(fair[i] * (1 - UNEVEN))))
            else:
                wanted = max(old[i], min(affordable, int(fair[i] * (1 + UNEVEN))))
            new[i] = max(group.least, min(wanted, len(group.members)))
        if plan.slot_bytes(new) > max(goal, enough):
            new = fair
        self._resize_all(new)

    def _resize_all(self, new: list[int]) -> None:
        old = self._pools.slots
        for i in sorted(range(len(old)), key=lambda i: new[i] - old[i]):
            if new[i] != old[i]:
                self._resize(i, new[i])

    def _resize(self, pool: int, slots: int) -> None:
        """Without room to copy it, the new pool is allocated only once the old one has left the
        footprint."""
        system, plan = self._system, self._ledger.plan
        cost = plan.slot_costs[pool]
        self._resized.append(system.now())
        goal = system.footprint() - 0.9 * self._pools.slots[pool] * cost
        if self._can_copy(pool, slots):
            self._pools.carry(pool, slots)
            self._wait_for(goal + slots * cost)
            return
        if plan.budget is not None:  # What a prompt or a KV cache has just freed may linger too.
            goal = min(goal, plan.budget - plan.workspace // 2 - slots * cost)
        self._pools.resize(pool, slots, lambda: self._wait_for(goal))

    def _can_copy(self, pool: int, slots: int) -> bool:
        """Whether the old and the new arrays both fit in what is idle between two passes."""
        plan, old = self._ledger.plan, self._pools.slots[pool]
        backend, layout = plan.costs.backend, plan.costs.layouts[plan.groups[pool].kind]
        if plan.budget is None or self._cap < math.inf or not backend.copies_slots:
            return False
        paged = max(slots, old) < len(plan.groups[pool].members)
        if FREES_AS_IT_COPIES and backend.maps_lazily and paged:
            return True
        # Arrays are copied one at a time, but where freed ones linger, all are held twice.
        twice = layout.nbytes if backend.frees_late else max(x.nbytes for x in layout.tensors)
        needed = max(0, slots - old) * layout.nbytes + min(slots, old) * twice
        idle = self._ledger.room() + self._ledger.statement()["prefill"]
        idle -= plan.slot_bytes(self._pools.slots)
        return needed <= min(idle, plan.budget - self._system.footprint() - HEADROOM)

    def _wait_for(self, footprint: float) -> None:
        system = self._system
        deadline = system.now() + 2 * system.linger_seconds
        while system.now() < deadline and system.footprint() > footprint:
            system.sleep(0.02)
