"""The core in Python: the reference for the native one, and what runs where that one can't."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ...backends.slot_memory import SlotMemory
from ...placement.slots import EMPTY, SlotTable
from ...storage.queue import AHEAD, DEMAND, Read, ReadQueue
from ...storage.store import Store, explained
from .core import Counters, Table


class PythonCore:
    """Owns the counters and the read queue. Any thread may read the counters."""

    bytes_read = 0  # It reads through the Store.

    def __init__(self, store: Store, worth: np.ndarray, queue: ReadQueue):
        self._store, self._worth, self._queue, self._counters = store, worth, queue, Counters()

    @property
    def counters(self) -> Counters:
        return replace(self._counters)

    @property
    def parallel(self) -> bool:
        return self._queue.parallel

    def new_table(self, members: np.ndarray, memory: SlotMemory, contents: list[int]) -> Table:
        shared = self._store, self._queue, self._worth, self._counters
        return PythonTable(members, memory, contents, *shared)

    def drain(self) -> None:
        self._store.cancel_fetches()
        self._queue.drain()
        self._store.allow_fetches()

    def close(self) -> None:
        self._store.cancel_fetches()
        self._queue.drain()
        self._queue.close()


class PythonTable:
    """One thread at a time may use it, while reader threads run `_load`."""

    def __init__(
        self,
        members: np.ndarray,
        memory: SlotMemory,
        contents: list[int],
        store: Store,
        queue: ReadQueue,
        worth: np.ndarray,
        counters: Counters,
    ):
        self._memory, self._store, self._queue = memory, store, queue
        self._worth, self._counters, self._per_layer = worth, counters, store.catalog.shape[1]
        self._table = SlotTable(members, len(contents))
        self._table.restore(contents)
        # The expert whose bytes are in each slot. Only a read that is filling the slot writes it.
        self._contents = contents
        self._reads: dict[int, Read] = {}  # By slot, until they are settled.
        self._pinned: set[int] = set()
        self._foreseen: set[int] = set()  # Keys that lookahead read, until the router is heard.
        self._failed: set[int] = set()  # Keys whose prefetch failed, which now wait for a demand.
        self.mean_read_seconds = 0.0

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
        return list(map(self._table.slot_of.__getitem__, keys))

    def unpin(self, slots: list[int]) -> None:
        self._pinned.difference_update(slots)

    def consistent(self) -> bool:
        self._table.check()
        return True

    def find_misses(self, keys: list[int], uses: int) -> list[int]:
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

    def demand(self, keys: list[int], priority: int) -> int:
        slots = self._start(keys, self._pinned, priority)
        self._pinned.update(slots)
        return len(slots)

    def prefetch(self, keys: list[int], priority: int) -> int:
        slot_of = self._table.slot_of
        absent = [key for key in keys if key not in slot_of and key not in self._failed]
        if not (absent := [key for key in absent if self._is_local(key)]):
            return 0
        keep = self._pinned.union(slot_of[key] for key in keys if key in slot_of)
        room = max(0, self._table.slots // 2 - len(self._reads))
        count = len(self._start(absent[:room], keep, priority))
        if priority == AHEAD:
            self._foreseen.update(absent[:count])
        return count

    def arrival(self, key: int) -> float:
        read = self._reads.get(self._table.slot_of[key])
        return read.began if read and not read.finished else 0

    def wait(self, slots: list[int]) -> None:
        if not self._reads:
            return
        began = time.perf_counter()
        for slot in slots:
            if read := self._reads.get(slot):
                self._queue.wait(read)
                if read.error:
                    with explained():
                        raise read.error
                self._settle(slot)
        self._counters.read_seconds += time.perf_counter() - began

    def make_room(self) -> None:
        for slot in self._reads.keys() - self._pinned:
            if not self._call_off(slot):
                self._reads[slot].wait()
        self.collect_reads()

    def collect_reads(self) -> None:
        for slot, read in list(self._reads.items()):
            if read.finished and not read.error:
                self._settle(slot)
            elif read.finished and slot not in self._pinned:
                del self._reads[slot]
                self._failed.add(int(self._table.key_in[slot]))
                self._table.release(slot)

    def rebuild(self) -> None:
        for slot, key in enumerate(self._contents):
            if key != EMPTY and self._table.is_loading(slot):
                self._memory.commit(slot)
        self._reads, self._pinned = {}, set()
        self._table.restore(self._contents)

    def _is_local(self, key: int) -> bool:
        return self._store.has_expert(*divmod(key, self._per_layer))

    def _start(self, keys: list[int], keep: Iterable[int], priority: int) -> list[int]:
        slots, nbytes = self._table.claim(keys, self._worth, keep), sum(self._memory.sizes)
        for key, slot in zip(keys, slots):
            self._reads[slot] = read = Read(partial(self._load, key, slot), priority, nbytes)
            self._queue.submit(read)
        self._counters.prefetched += len(slots) if priority != DEMAND else 0
        return slots

    def _load(self, key: int, slot: int) -> None:
        began, place = time.perf_counter(), divmod(key, self._per_layer)
        self._contents[slot] = EMPTY
        self._memory.write(slot, partial(self._store.read_expert, *place))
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
