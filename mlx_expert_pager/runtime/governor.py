"""Resizing the pools as the KV cache, the process and the system's memory pressure move."""

import math
import time

import mlx.core as mx

from shard_tools import report

from ..placement.slots import EMPTY
from . import machine
from .budget import MB, Plan
from .pager import Pager

CHECK_SECONDS = 1.0
PRESSURE_SECONDS = 5.0  # Between cuts, so that the system can notice the last one.
CALM_SECONDS = 30.0
PRESSURE_CUT = 0.75
UNEVEN = 0.15  # How far a pool may stray from its share, so that fewer pools are emptied.


class Governor:
    def __init__(self, plan: Plan, pager: Pager, kv: int):
        self.plan, self.pager, self.kv = plan, pager, kv
        self.lost: list[int] = []  # Experts that a resize dropped, to be read again.
        self._base = plan.base
        self._allowed = 1.0
        self._checked = self._changed = time.monotonic()

    @property
    def slots(self) -> list[int]:
        return [pool.table.slots for pool in self.pager.pools]

    def reserve(self, kv: int) -> None:
        """Make room for so much KV cache, before it is allocated."""
        if kv != self.kv:
            self.kv = kv
            self.fit()

    def check(self, now: bool = False) -> None:
        clock = time.monotonic()
        if self.plan.budget is None or not (now or clock - self._checked >= CHECK_SECONDS):
            return
        self._checked = clock
        self._base = max(self.plan.base, self._outside_mlx() + 24 * MB)
        if machine.under_pressure():
            if clock - self._changed >= PRESSURE_SECONDS or self._allowed == 1:
                if self._allowed == 1:
                    report.inform("The system is short of memory; giving some slots back.")
                self._allowed, self._changed = max(self._allowed * PRESSURE_CUT, 0.05), clock
        elif self._allowed < 1 and clock - self._changed >= CALM_SECONDS:
            self._allowed, self._changed = min(1.0, self._allowed / PRESSURE_CUT), clock
        self.fit()

    def fit(self) -> None:
        plan = self.plan
        if plan.budget is None:
            return
        room = int(min(plan.room(self.kv, self._base), plan.catalog.expert_bytes) * self._allowed)
        held = plan.slot_bytes(self.slots)
        # A resize empties its pool, so it goes a step further than it must, and small gains wait.
        step = max(held // 50, *plan.costs)
        if held > room:
            self._move(room - step)
        elif room == plan.catalog.expert_bytes > held:
            self._move(room)
        elif room - held > 3 * step:
            self._move(room - step)

    def _move(self, room: int) -> None:
        plan, old = self.plan, self.slots
        fair, new = plan.share(room), self.slots
        shrinking = plan.slot_bytes(old) > room
        for i in sorted(range(len(old)), key=lambda i: old[i] / fair[i], reverse=shrinking):
            group, spare = plan.groups[i], room - plan.slot_bytes(new)
            if (spare >= 0) == shrinking:
                break
            low, high = math.ceil(fair[i] * (1 - UNEVEN)), int(fair[i] * (1 + UNEVEN))
            wanted = min(max(old[i] + spare // plan.costs[i], low), high)
            wanted = (
                min(old[i], wanted) if shrinking else min(wanted, old[i] + spare // plan.costs[i])
            )
            new[i] = max(group.least, min(wanted, len(group.members)))
        if plan.slot_bytes(new) > room:
            new = fair
        for i in sorted(range(len(old)), key=lambda i: new[i] - old[i]):
            if new[i] != old[i]:
                self.lost += self.pager.resize(self.pager.pools[i], new[i])

    def _outside_mlx(self) -> int:
        arrays = mx.get_active_memory() + mx.get_cache_memory()
        if machine.backend() == "cpu":
            # Slots that were never written have no pages yet.
            pools = self.pager.pools
            arrays -= sum(pool.contents.count(EMPTY) * pool.layout.nbytes for pool in pools)
        return machine.footprint() - arrays
