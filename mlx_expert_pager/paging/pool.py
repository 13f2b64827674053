"""One pool of slots: what each holds, and the reads that fill them. Only the Pager uses it."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools.formats.catalog import Layout
from shard_tools.sources.hub_client import Aborted

from ..backends import Backend
from ..errors import Cancelled, translated
from ..placement.groups import Group
from ..placement.policy import Lru
from ..placement.slots import EMPTY, SlotTable
from ..storage.queue import AHEAD, DEMAND, INLINE_BYTES, Read, ReadQueue
from ..storage.store import Store
from .experts import Experts

# One read leaves a disk's queue, and the other cores, mostly idle. So a lone miss is read in parts.
PART_BYTES, MAX_PARTS = 512 * 1024, 4


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    foreseen: int = 0  # Misses that were already being read when the router asked.
    prefetched: int = 0
    read_seconds: float = 0.0  # Spent waiting for reads.


class Pool:
    """An expert's key is layer × experts + expert. One thread at a time may use a pool, while
    reader threads run `_load`."""

    def __init__(
        self,
        group: Group,
        layout: Layout,
        slots: int,
        backend: Backend,
        store: Store,
        queue: ReadQueue,
        policy: Lru,
        counters: Counters,
    ):
        self.members, self.layout = group.members, layout
        self._backend, self._store, self._queue = backend, store, queue
        self._policy, self._counters = policy, counters
        self._per_layer = store.catalog.shape[1]
        self._failed: set[int] = set()  # Keys whose prefetch failed, which now wait for a demand.
        self.mean_read_seconds = 0.0  # How long a read has taken of late.
        self.allocate(slots)

    def allocate(self, slots: int, once_freed: Callable[[], None] | None = None) -> None:
        """Free, then allocate: the old and the new slots never coexist."""
        self.free()
        self._table = SlotTable(self.members, slots)
        # The expert whose bytes are in each slot. Only a read that is filling the slot writes it.
        self._contents = [EMPTY] * slots
        self._pinned: set[int] = set()  # Slots that are acquired, or that a kernel may yet read.
        self._foreseen: set[int] = set()  # Keys that lookahead read, until the router is heard.
        mx.clear_cache()
        if once_freed:
            once_freed()
        self._memory = self._backend.slot_memory()(self.layout, slots)
        self.in_place, self._allocated = self._memory.in_place, slots

    def free(self) -> None:
        self._experts: dict[tuple[int, bool], Experts] = {}
        self._reads: dict[int, Read] = {}  # By slot, until they are settled.
        self.filled = False  # It holds every member, for good.
        vars(self).pop("_memory", None)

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
    def slots(self) -> int:
        return self._table.slots

    @property
    def whole(self) -> bool:
        """Whether every member has a slot of its own."""
        return self._table.whole

    @property
    def full(self) -> bool:
        return self._table.full

    def holds(self, key: int) -> bool:
        """Whether it has a slot, into which it may still be loading."""
        return key in self._table.slot_of

    def slots_of(self, keys: list[int]) -> list[int]:
        return list(map(self._table.slot_of.__getitem__, keys))

    def held(self) -> list[int]:
        """The experts that have slots, most valuable first."""
        keys = np.array(list(self._table.slot_of), int)
        return keys[np.argsort(-self._policy.worth[keys])].tolist()

    @staticmethod
    def worth_prefetching(pools: list["Pool"], policy: Lru, most: int, idle: bool) -> list[int]:
        return policy.wanted([pool._table for pool in pools], most, idle)

    def unpin(self, slots: Iterable[int]) -> None:
        self._pinned.difference_update(slots)

    def check(self) -> None:
        self._table.check()

    @property
    def reading(self) -> int:
        return len(self._reads)

    @property
    def unwritten_bytes(self) -> int:
        return self._contents.count(EMPTY) * self.layout.nbytes

    def find_misses(self, keys: list[int], uses: int) -> list[int]:
        """Those of the distinct `keys` that have no slot. The rest are pinned and, if they are
        still on their way, hurried. Guesses that the router has now disproved are called off."""
        slot_of, early = self._table.slot_of, 0
        if self._reads or self._foreseen:
            wanted = set(keys)
            self.collect_reads()
            for slot, read in list(self._reads.items()):
                key = int(self._table.key_in[slot])
                if key in wanted:
                    early += key not in self._foreseen
                    if not read.started:
                        read.priority = DEMAND
                        self._queue.submit(read)
                elif read.priority == AHEAD:
                    self._call_off(slot)
            early += sum(key in slot_of for key in self._foreseen & wanted)
            self._foreseen.clear()
        misses = [key for key in keys if key not in slot_of]
        self._pinned.update(slot_of[key] for key in keys if key in slot_of)
        self._counters.foreseen += early
        self._counters.misses += early + len(misses)
        self._counters.hits += uses - early - len(misses)
        return misses

    def demand(self, keys: list[int]) -> int:
        """Start reading as many of `keys` as there are slots for, pin them, and say how many."""
        slots = self._start(keys, self._pinned, DEMAND)
        self._pinned.update(slots)
        return len(slots)

    def prefetch(self, keys: list[int], priority: int) -> int:
        """The same for experts that may be needed, if they are on this machine. It evicts none
        of `keys`, and leaves half the slots free of reads."""
        slot_of = self._table.slot_of
        absent = [key for key in keys if key not in slot_of and key not in self._failed]
        if not (absent := [key for key in absent if self.is_local(key)]):
            return 0
        keep = self._pinned.union(slot_of[key] for key in keys if key in slot_of)
        room = max(0, self._table.slots // 2 - len(self._reads))
        count = len(self._start(absent[:room], keep, priority))
        if priority == AHEAD:
            self._foreseen.update(absent[:count])
        return count

    def fill(self) -> bool:
        """Read every member into a pool with a slot for each, unless that means downloading."""
        absent = [key for key in self.members.tolist() if key not in self._table.slot_of]
        if all(map(self.is_local, absent)):
            for start in range(0, len(absent), 64):
                self.wait(self._start(absent[start : start + 64], (), AHEAD))
            self.wait(list(self._reads))
            self.filled = True
        return self.filled

    def is_local(self, key: int) -> bool:
        return self._store.has_expert(*divmod(key, self._per_layer))

    def arrival(self, key: int) -> float:
        """Zero if its bytes are here. Otherwise when its read began, or infinity if it hasn't."""
        read = self._reads.get(self._table.slot_of[key])
        return read.began if read and not read.finished else 0

    def wait(self, slots: Iterable[int]) -> None:
        if not self._reads:
            return
        began = time.perf_counter()
        for slot in slots:
            if read := self._reads.get(slot):
                self._queue.wait(read)
                if isinstance(read.error, Aborted):
                    raise Cancelled("The request was cancelled.")
                if read.error:
                    with translated():
                        raise read.error
                self._settle(slot)
        self._counters.read_seconds += time.perf_counter() - began

    def make_room(self) -> None:
        """Free the slots that guesses hold, so that there is always room for one step."""
        for slot in self._reads.keys() - self._pinned:
            if not self._call_off(slot):
                self._reads[slot].wait()
        self.collect_reads()

    def collect_reads(self) -> None:
        """Settle the reads that have ended. A pinned one that failed is left to `wait`."""
        for slot, read in list(self._reads.items()):
            if read.finished and not read.error:
                self._settle(slot)
            elif read.finished and slot not in self._pinned:
                del self._reads[slot]
                self._failed.add(int(self._table.key_in[slot]))
                self._table.release(slot)

    def rebuild(self) -> None:
        """Start again from what the slots truly hold. No read or kernel may be running."""
        if not hasattr(self, "_memory"):
            # A resize broke off. If that was for want of memory, the old size is known to fit.
            self.allocate(min(self._table.slots, self._allocated))
        for slot, key in enumerate(self._contents):
            if key != EMPTY and self._table.is_loading(slot):
                self._memory.commit(slot)
        self._reads, self._pinned = {}, set()
        self._table.restore(self._contents)

    def _start(self, keys: list[int], keep: Iterable[int], priority: int) -> list[int]:
        slots, nbytes = self._table.claim(keys, self._policy.worth, keep), self.layout.nbytes
        # `wait` does the reads that no thread has begun.
        inline = priority == DEMAND and nbytes <= INLINE_BYTES and not self._store.slow
        parts = 1
        if priority == DEMAND and slots:
            parts = min(MAX_PARTS // len(slots), nbytes // PART_BYTES)
        for key, slot in zip(keys, slots):
            work = partial(self._load, key, slot, parts)
            self._reads[slot] = read = Read(work, priority, 0 if inline or parts > 1 else nbytes)
            if not inline:
                self._queue.submit(read)
        self._counters.prefetched += len(slots) if priority != DEMAND else 0
        return slots

    def _load(self, key: int, slot: int, parts: int) -> None:
        began, place = time.perf_counter(), divmod(key, self._per_layer)
        self._contents[slot] = EMPTY
        self._memory.write(slot, partial(self._store.read_expert, *place, parts=parts))
        self._contents[slot] = key
        self.mean_read_seconds += (time.perf_counter() - began - self.mean_read_seconds) / 16

    def _settle(self, slot: int) -> None:
        self._memory.commit(slot)
        self._failed.discard(self._contents[slot])
        del self._reads[slot]
        self._table.loaded(slot)

    def _call_off(self, slot: int) -> bool:
        read = self._reads[slot]
        if not read.cancel():
            return False
        self._counters.prefetched -= 0 if read.priority == DEMAND else 1
        del self._reads[slot]
        # Nothing was written, so the expert that made way has its slot back.
        if not self._table.release(slot, self._contents[slot]):
            self._contents[slot] = EMPTY
        return True
