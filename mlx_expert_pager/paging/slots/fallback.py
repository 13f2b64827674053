"""The core in Python, for where the native one can't run. It evicts the same experts, but reads
in the order asked, and never calls a guess off."""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

import numpy as np

from ...backends.slot_memory import SlotMemory
from ...placement.slots import EMPTY, SlotTable
from ...storage.store import Store, explained
from .core import AHEAD, BACKGROUND, DEMAND, Counters, Table


class PythonCore:
    """Owns the reader threads and the counts, which its tables share."""

    bytes_read = 0  # It reads through the Store.
    parallel = False

    def __init__(self, store: Store, score: np.ndarray, readers: int):
        self._store, self.score, self.counts = store, score, Counters()
        self.experts = store.catalog.shape[1]  # Of a layer.
        self._new_readers = partial(ThreadPoolExecutor, readers, "mep-reader")
        self.readers = self._new_readers()
        self._began: dict[int, float] = {}  # Of each expert that is being read from the disk.

    @property
    def longest_read_seconds(self) -> float:
        began = list(self._began.values())
        return time.monotonic() - min(began) if began else 0.0

    @property
    def counters(self) -> Counters:
        return replace(self.counts)

    def new_table(self, members: np.ndarray, memory: SlotMemory, contents: list[int]) -> Table:
        return PythonTable(self, members, memory, contents)

    def is_local(self, key: int) -> bool:
        return self._store.has_expert(*divmod(key, self.experts))

    def read(self, key: int, views: list[memoryview]) -> None:
        if self.is_local(key):
            self._began[key] = time.monotonic()
        try:
            self._store.read_expert(*divmod(key, self.experts), views)
        finally:
            self._began.pop(key, None)

    def drain(self) -> None:
        self.close()
        self.readers = self._new_readers()

    def close(self) -> None:
        self.readers.shutdown(cancel_futures=True)


class PythonTable:
    """One thread at a time may use it, while reader threads run `_load`."""

    mean_read_seconds = 0.0

    def __init__(
        self, core: PythonCore, members: np.ndarray, memory: SlotMemory, contents: list[int]
    ):
        self._core, self._memory = core, memory
        self._table = SlotTable(members, len(contents), core.experts)
        self._table.restore(contents)
        # The expert whose bytes are in each slot. Only a read that is filling the slot writes it.
        self._contents = contents
        self._reads: dict[int, Future[None]] = {}  # By slot, until they are settled.
        self._pinned: set[int] = set()
        self._foreseen: set[int] = set()  # Keys that lookahead read, until the router is heard.
        self._failed: set[int] = set()  # Keys whose prefetch failed, which now wait for a demand.

    @property
    def reading(self) -> int:
        return len(self._reads)

    @property
    def unwritten(self) -> int:
        return self._contents.count(EMPTY)

    def key_in(self) -> np.ndarray:
        return self._table.key_in

    def holds(self, key: int) -> bool:
        return key in self._table.slot_of

    def slots_of(self, keys: list[int]) -> list[int]:
        return [self._table.slot_of[key] for key in keys]

    def unpin(self, slots: list[int]) -> None:
        self._pinned.difference_update(slots)

    def consistent(self) -> bool:
        self._table.check()
        return True

    def find_misses(self, keys: list[int], uses: int) -> list[int]:
        self.collect_reads()
        held, counts = list(filter(self.holds, keys)), self._core.counts
        misses = [key for key in keys if not self.holds(key)]
        early = sum(key in self._foreseen or self.arrival(key) > 0 for key in held)
        self._foreseen.clear()
        self._pinned.update(self.slots_of(held))
        counts.foreseen += early
        counts.misses += early + len(misses)
        counts.hits += uses - early - len(misses)
        return misses

    def demand(self, keys: list[int], priority: int) -> int:
        self._pinned.update(slots := self._start(keys, self._pinned, priority))
        return len(slots)

    def prefetch(self, keys: list[int], priority: int) -> int:
        absent = [key for key in keys if not self.holds(key) and key not in self._failed]
        absent = list(filter(self._core.is_local, absent))
        keep = self._pinned.union(self.slots_of(list(filter(self.holds, keys))))
        room = max(0, self._table.slots // 2 - self.reading)
        count = len(self._start(absent[:room], keep, priority))
        if priority == AHEAD:
            self._foreseen.update(absent[:count])
        return count

    def arrival(self, key: int) -> float:
        read = self._reads.get(self._table.slot_of[key])
        return float(read is not None and not read.done())

    def wait(self, slots: list[int]) -> None:
        began = time.perf_counter()
        for slot in self._reads.keys() & slots:
            with explained():
                self._reads[slot].result()
            self._settle(slot)
        self._core.counts.read_seconds += time.perf_counter() - began

    def make_room(self) -> None:
        wait([self._reads[slot] for slot in self._reads.keys() - self._pinned])
        self.collect_reads()

    def collect_reads(self) -> None:
        for slot in [slot for slot, read in self._reads.items() if read.done()]:
            if not self._reads[slot].exception():
                self._settle(slot)
            elif slot not in self._pinned:
                del self._reads[slot]
                self._failed.add(int(self._table.key_in[slot]))
                self._table.release(slot)

    def rebuild(self) -> None:
        for slot, key in enumerate(self._contents):
            if key != EMPTY and self._table.is_loading(slot):
                self._memory.commit(slot)
        self._reads, self._pinned = {}, set()
        self._table.restore(self._contents)

    def _start(self, keys: list[int], keep: Iterable[int], priority: int) -> list[int]:
        slots = self._table.claim(keys, self._core.score, keep, idle=priority == BACKGROUND)
        for key, slot in zip(keys, slots):
            self._reads[slot] = self._core.readers.submit(self._load, key, slot)
        self._core.counts.prefetched += len(slots) if priority != DEMAND else 0
        return slots

    def _load(self, key: int, slot: int) -> None:
        self._contents[slot] = EMPTY
        self._memory.write(slot, partial(self._core.read, key))
        self._contents[slot] = key

    def _settle(self, slot: int) -> None:
        self._memory.commit(slot)
        self._failed.discard(self._contents[slot])
        del self._reads[slot]
        self._table.loaded(slot)
