"""Gets experts into slots. Everything here runs under `Pager.lock`, except `Pool.load`."""

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from shard_tools.catalog import Layout
from shard_tools.hub import Aborted

from ..errors import Cancelled, translated
from ..placement.groups import Group
from ..placement.policy import Lru
from ..placement.slots import EMPTY, SlotTable
from ..storage.queue import AHEAD, BACKGROUND, DEMAND, Read, ReadQueue
from ..storage.store import Store
from .backend import memory_class, new_exchange

INLINE_BYTES = 96 * 1024  # Reading this much takes less time than waking a thread.
PART_BYTES = 512 * 1024
MAX_PARTS = 4


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    foreseen: int = 0  # Misses that were already being read when the router asked.
    prefetched: int = 0
    router_seconds: float = 0.0
    read_seconds: float = 0.0
    layer_seconds: float = 0.0  # All time in paged layers, the two above included.


class Pool:
    """The slots of one group of experts."""

    def __init__(self, group: Group, layout: Layout, slots: int):
        self.group, self.layout = group, layout
        self.allocate(slots)

    def allocate(self, slots: int) -> None:
        """Free, then allocate: the old and the new slots never coexist."""
        self.kernels: dict[object, object] = {}
        vars(self).pop("memory", None)
        mx.clear_cache()
        self.table = SlotTable(self.group.members, slots)
        self.contents = [EMPTY] * slots  # The truth, kept by the readers.
        self.reads: dict[int, Read] = {}
        self.in_use: Iterable[int] = ()  # Slots that an unfinished kernel may read.
        self.foreseen: set[int] = set()
        self.complete = False  # Holds every member, for good.
        self.memory = memory_class()(self.layout, slots)

    def load(self, store: Store, experts: int, key: int, slot: int, parts: int) -> None:
        self.contents[slot] = EMPTY
        self.memory.write(slot, partial(store.read_expert, *divmod(key, experts), parts=parts))
        self.contents[slot] = key


class Pager:
    def __init__(self, store: Store, pools: list[Pool], policy: Lru, readers: int):
        self.store, self.pools, self.policy = store, pools, policy
        self.experts = store.catalog.shape[1]
        self.pool_of = {int(key): pool for pool in pools for key in pool.group.members}
        self.exchange = new_exchange()
        self.queue = ReadQueue(readers)
        self.helpers = store.helpers = ReadQueue(8)
        self.lazy = False  # A forward pass is running, and will submit what is left.
        self.lock = threading.RLock()
        self.counters = Counters()
        self.outputs: list[mx.array] = []  # Once these are computed, no slot is in use.
        self.observed = False  # Whole layers report their routing too.
        self.cancel: threading.Event | None = None
        self.interrupted = False
        self._used: list[Pool] = []
        self._failed: set[int] = set()

    def begin(self, cancellable: bool = True) -> None:
        """Ctrl-C can land between any two lines. So work is bracketed, and unfinished work is
        not unwound: the next `begin` rebuilds the tables from what the slots hold."""
        if self.interrupted:
            self.quiesce()
        if cancellable and self.cancel and self.cancel.is_set():
            raise Cancelled("The request was cancelled.")
        self.interrupted = True

    def end(self) -> None:
        self.interrupted = False

    def quiesce(self) -> None:
        """Leave no read and no kernel running."""
        self.interrupted = True
        self.store.abort.set()
        self.queue.drain()
        self.helpers.drain()
        self.store.abort.clear()
        outputs, self.outputs = self.outputs, []
        mx.eval(outputs)
        for pool in self.pools:
            if not hasattr(pool, "memory"):
                pool.allocate(pool.table.slots)  # A resize broke off.
            for slot, key in enumerate(pool.contents):
                if key != EMPTY and slot in pool.table.loading:
                    pool.memory.commit(slot)
            pool.reads, pool.in_use = {}, ()
            pool.table.restore(pool.contents)
        self.interrupted = False

    def submit(self, y: mx.array, pool: Pool, slots: Iterable[int], now: bool) -> None:
        """Protect the slots that `y` reads until it is computed and `release` is called.

        It may not stay lazy past the forward pass: no other thread could evaluate it.
        """
        if now or not self.lazy:
            mx.async_eval(y)
        self.outputs.append(y)
        pool.in_use = slots
        self._used.append(pool)

    def release(self) -> None:
        """The caller has waited for `outputs`."""
        self.outputs = []
        while self._used:
            self._used.pop().in_use = ()

    def settle_outputs(self) -> None:
        mx.eval(self.outputs)
        self.release()

    def survey(self, pool: Pool, keys: list[int], uses: int) -> list[int]:
        """Count `uses` of the distinct `keys`, hurry those on their way, and return the absent."""
        slot_of, counters = pool.table.slot_of, self.counters
        early = 0
        if pool.reads or pool.foreseen:
            wanted = set(keys)
            self.harvest(pool)
            for slot, read in list(pool.reads.items()):
                key = int(pool.table.key_in[slot])
                if key in wanted:
                    early += key not in pool.foreseen
                    if not read.started:
                        read.priority = DEMAND
                        self.queue.submit(read)
                elif read.priority == AHEAD:
                    self._call_off(pool, slot)
            early += sum(key in slot_of for key in pool.foreseen & wanted)
            pool.foreseen.clear()
        absent = [key for key in keys if key not in slot_of]
        counters.foreseen += early
        counters.misses += early + len(absent)
        counters.hits += uses - early - len(absent)
        return absent

    def request(self, pool: Pool, keys: list[int], keep: Iterable[int], priority: int) -> list[int]:
        """Start reading as many of `keys` as there are slots for, outside `keep`."""
        slots, nbytes = pool.table.claim(keys, self.policy.worth, keep), pool.layout.nbytes
        # `wait` does the reads that no thread has begun.
        inline = priority == DEMAND and nbytes <= INLINE_BYTES
        inline = inline and not (self.store.hub or self.store.throttle)
        # One read leaves a disk's queue, and the other cores, mostly idle.
        parts = 1
        if priority == DEMAND and slots:
            parts = min(MAX_PARTS // len(slots), nbytes // PART_BYTES)
        for key, slot in zip(keys, slots):
            work = partial(pool.load, self.store, self.experts, key, slot, parts)
            pool.reads[slot] = read = Read(work, priority, 0 if inline or parts > 1 else nbytes)
            if not inline:
                self.queue.submit(read)
        self.counters.prefetched += len(slots) if priority != DEMAND else 0
        return slots

    def make_room(self, pool: Pool, keep: Iterable[int]) -> None:
        """Free the slots that guesses hold, so that there is always room for one step."""
        for slot in set(pool.reads).difference(keep):
            if not self._call_off(pool, slot):
                pool.reads[slot].wait()
        self.harvest(pool)

    def wait(self, pool: Pool, slots: Iterable[int]) -> None:
        began = time.perf_counter()
        for slot in slots:
            if read := pool.reads.get(slot):
                self.queue.wait(read)
                if isinstance(read.error, Aborted):
                    raise Cancelled("The request was cancelled.")
                if read.error:
                    with translated():
                        raise read.error
                self._settle(pool, slot)
        self.counters.read_seconds += time.perf_counter() - began

    def harvest(self, pool: Pool) -> None:
        for slot, read in list(pool.reads.items()):
            if read.error and read.finished:
                del pool.reads[slot]
                # Not guessed at again. If it is needed, that read reports what is wrong.
                self._failed.add(int(pool.table.key_in[slot]))
                pool.table.release(slot)
            elif read.finished:
                self._settle(pool, slot)

    def prefetch(self, keys: list[int], priority: int = BACKGROUND) -> int:
        """Start reading those of `keys` that are on this machine; returns how many."""
        wanted: dict[Pool, list[int]] = {}
        for key in keys:
            pool = self.pool_of[key]
            if key not in pool.table.slot_of and key not in self._failed and self.is_local(key):
                wanted.setdefault(pool, []).append(key)
        started = 0
        for pool, absent in wanted.items():
            slot_of = pool.table.slot_of
            keep = [*pool.in_use, *[slot_of[key] for key in keys if key in slot_of]]
            room = pool.table.slots // 2 - len(pool.reads)
            count = len(self.request(pool, absent[: max(room, 0)], keep, priority))
            started += count
            if priority == AHEAD:
                pool.foreseen.update(absent[:count])
        return started

    def is_local(self, key: int) -> bool:
        return self.store.has_expert(*divmod(key, self.experts))

    def complete(self, pool: Pool) -> bool:
        """Fill a pool that has a slot for every member, unless that means downloading."""
        absent = [key for key in pool.group.members.tolist() if key not in pool.table.slot_of]
        if not all(map(self.is_local, absent)):
            return False
        for start in range(0, len(absent), 64):
            self.wait(pool, self.request(pool, absent[start : start + 64], (), AHEAD))
        self.wait(pool, list(pool.reads))
        pool.complete = True
        return True

    def resize(self, pool: Pool, slots: int) -> list[int]:
        """Returns the experts that were lost and are worth reading again, best first."""
        self.quiesce()
        held = np.array(list(pool.table.slot_of), int)
        self.interrupted = True
        pool.allocate(slots)
        self.interrupted = False
        return held[np.argsort(-self.policy.worth[held])][:slots].tolist()

    def close(self) -> None:
        self.store.abort.set()
        self.queue.drain()
        self.helpers.drain()
        self.queue.close()
        self.helpers.close()
        for pool in self.pools:
            pool.kernels, pool.reads = {}, {}
            vars(pool).pop("memory", None)
        self.outputs = []

    def _settle(self, pool: Pool, slot: int) -> None:
        pool.memory.commit(slot)
        self._failed.discard(pool.contents[slot])
        del pool.reads[slot]
        pool.table.loading.discard(slot)

    def _call_off(self, pool: Pool, slot: int) -> bool:
        read = pool.reads[slot]
        if not read.cancel():
            return False
        self.counters.prefetched -= read.priority != DEMAND
        del pool.reads[slot]
        # Nothing was written, so the expert that made way has its slot back.
        if not pool.table.release(slot, pool.contents[slot]):
            pool.contents[slot] = EMPTY
        return True
