"""One pool: the arrays that hold its slots, and the table that says what is in them."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools.formats.arrays import clear_cache
from shard_tools.formats.catalog import Layout

from ...backends import Backend
from ...placement.groups import Group
from ...placement.slots import EMPTY
from ..experts import Experts
from .core import AHEAD, Core, Table


class Pool:
    """Owns the arrays. One thread at a time may use it."""

    table: Table  # Absent while the arrays are.

    def __init__(
        self, group: Group, layout: Layout, slots: int, per_layer: int, backend: Backend, core: Core
    ):
        self.members, self.layout, self._per_layer = group.members, layout, per_layer
        self._backend, self._core = backend, core
        self.allocate(slots)

    def allocate(self, slots: int, once_freed: Callable[[], None] | None = None) -> None:
        """Free, then allocate: the old and the new slots never coexist."""
        self.free()
        self.slots = slots
        mx.synchronize()  # A GPU holds an array until the work that read it has retired.
        clear_cache()
        if once_freed:
            once_freed()
        self._memory = self._backend.slot_memory()(self.layout, slots)
        self.in_place, self._last_size = self._memory.in_place, slots
        self.table = self._core.new_table(self.members, self._memory, [EMPTY] * slots)

    def carry(self, slots: int, keys: list[int]) -> None:
        """Resize, and keep these of its experts. Call `rebuild` first."""
        # In their old order, so that the new arrays fill as the old ones empty.
        keys = [key for _, key in sorted(zip(self.table.slots_of(keys), keys))]
        memory, old = self._memory, self.table.slots_of(keys)
        unused = not self.whole  # The Pager doesn't track the decode steps of whole layers.
        self.free()
        mx.synchronize()
        self.slots, contents = slots, np.full(slots, EMPTY)
        new = np.searchsorted(self.members, keys).tolist() if self.whole else range(len(keys))
        memory.carry(self.layout, slots, list(zip(old, new)), unused)
        contents[list(new)] = keys
        self._memory, self._last_size = memory, slots
        self.table = self._core.new_table(self.members, memory, contents.tolist())

    def free(self) -> None:
        self._experts: dict[tuple[int, bool], Experts] = {}
        self.filled = False  # It holds every member, for good.
        vars(self).pop("table", None)
        vars(self).pop("_memory", None)

    def rebuild(self) -> None:
        if not self.allocated:
            # A resize broke off. If that was for want of memory, the old size is known to fit.
            self.allocate(min(self.slots, self._last_size))
        self.table.rebuild()

    def fill(self) -> None:
        """Read every member into a pool with a slot for each."""
        table, members = self.table, self.members.tolist()
        for start in range(0, len(members), 64):
            keys = members[start : start + 64]
            table.demand([key for key in keys if not table.holds(key)], AHEAD)
            table.wait(slots := table.slots_of(keys))
            table.unpin(slots)
        self.filled = True

    def experts(self, layer: int, module: nn.Module, whole: bool = False) -> Experts:
        if (layer, whole) not in self._experts:
            arrays, places = self._memory.arrays, None
            if whole:
                # This layer's own rows, so that the kernels see just what mlx-lm's would.
                keys = layer * self._per_layer + np.arange(self._per_layer + 1)
                places = np.searchsorted(self.members, keys)
                rows = slice(int(places[0]), int(places[-1]))
                arrays = {name: array[rows] for name, array in arrays.items()}
                mx.eval(arrays)
                places = places[:-1] - places[0]
            self._experts[layer, whole] = Experts(
                self._backend, module, self.layout, arrays, places
            )
        return self._experts[layer, whole]

    @property
    def allocated(self) -> bool:
        return hasattr(self, "table")

    @property
    def whole(self) -> bool:
        """Whether every member has a slot of its own."""
        return self.slots == len(self.members)

    @property
    def unwritten_bytes(self) -> int:
        if not self.allocated:
            return 0
        return max(0, self.table.unwritten * self.layout.nbytes - self._memory.touched_early)
