"""The slots' one owner. Its users acquire experts and release them, prefetch, and resize."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..errors import PagerError
from ..memory.plan import Plan
from ..placement.policy import MAX_PREFETCH, Lru
from ..placement.slots import EMPTY
from ..storage.store import Store
from .experts import Experts
from .slots.core import AHEAD, BACKGROUND, Core, Counters
from .slots.fallback import PythonCore
from .slots.gates import Gates
from .slots.native import NativeCore
from .slots.pool import Pool
from .slots.waves import Released, Waves

MAX_AHEAD = 32  # Experts. In prefill, enough to keep the disk busy through the next attention.
LEFT_OUT = "The router chose an expert that this build left out. Shard it again."


class Place(IntEnum):
    """Where an expert is."""

    RESIDENT = 1
    ON_DISK = 2
    REMOTE = 3
    LEFT_OUT = 4


@dataclass
class Wave:
    """Experts of one layer that keep their slots until the wave is released and computed."""

    slot_of: dict[int, int]  # By the router's id.
    experts: Experts
    last: bool  # No other wave of this layer follows.
    pool: Pool  # For the Pager alone.


class Pager:
    """Owns the pools, the reads into them, and the kernels that may still be reading them.

    One thread at a time may call it. Ctrl-C can land between any two lines, so work that breaks off
    is not unwound: the next call rebuilds the tables from what the slots truly hold.
    """

    def __init__(
        self,
        plan: Plan,
        slots: list[int],
        modules: list[nn.Module],
        store: Store,
        policy: Lru,
        native: bool,
    ):
        self._backend, self._modules, self._store = plan.costs.backend, modules, store
        self._policy, self._per_layer = policy, plan.catalog.shape[1]
        self._shared = plan.options.distributed  # Other ranks have the experts that are absent.
        self._gates: Gates | None = None
        self._core: Core
        if native:
            self._core = NativeCore(plan, store, policy)
            self._gates = Gates(self._core, policy, self._backend)
        else:
            self._core = PythonCore(store, policy.score, plan.options.setting("readers"))
        shared = self._per_layer, self._backend, self._core
        self._pools = [
            Pool(group, plan.costs.layouts[group.kind], count, *shared)
            for group, count in zip(plan.groups, slots)
        ]
        self._pool_of = {key: pool for pool in self._pools for key in pool.members.tolist()}
        self._pools_of_layer = [
            [pool for pool in self._pools if (pool.members // self._per_layer == layer).any()]
            for layer in range(len(modules))
        ]
        self._waves = Waves(self._backend)
        self._unfinished = False  # Set during each change, so still set after one that broke off.

    # What a forward pass calls.

    def acquire(
        self,
        layer: int,
        ids: np.ndarray,
        ahead: list[int],
        at_once: bool,
        x: mx.array | None = None,
    ) -> Iterator[Wave]:
        """The experts in `ids`, `[tokens, top_k]`, each in one wave. Release a wave before taking
        the next. With `at_once` there is only one, if the slots and the reads' speed allow.
        Experts of other ranks are in none. Waves may be wider for an input `x` that needs no copy
        of their experts.

        The next layer's experts in `ahead` are prefetched behind these. Call `reclaim` first.
        """
        self._begin()
        keys = self._policy.keys(layer, ids)
        self._policy.used(keys)
        flat, pools = keys.ravel().tolist(), self._pools_of_layer[layer]
        if not all(map(self._pool_of.__contains__, flat)):
            if not self._shared:
                raise PagerError(LEFT_OUT)
            if not (flat := list(filter(self._pool_of.__contains__, flat))):
                self._unfinished = False
                return
        shares = [(pools[0], flat)]
        if len(pools) > 1:
            shares = [(pool, [key for key in flat if self._pool_of[key] is pool]) for pool in pools]
            shares = [(pool, uses) for pool, uses in shares if uses]
        for pool, uses in shares:
            final = pool is shares[-1][0]
            read_ahead = partial(self._read_ahead, layer + 1, ahead if final else [])
            join = x is not None and not pool.experts(layer, self._modules[layer]).converts(x)
            waves = self._waves.split(pool, uses, ids.shape[1], at_once, read_ahead, join)
            for mine, last in waves:
                yield self._wave(layer, pool, mine, final and last)

    def release(self, wave: Wave, output: mx.array, submit: bool) -> None:
        """Wait for the wave's reads, which may still have been running while `output` was built.

        Its slots are free once `output` is computed. Unless `submit`, `output` stays lazy until
        `reclaim` or `end_pass`.
        """
        wave.pool.table.wait(slots := list(wave.slot_of.values()))
        if submit:
            mx.async_eval(output)
        self._waves.running.append(Released(wave.pool, slots, output))
        self._unfinished = not wave.last

    def reclaim(self, *more: mx.array | None) -> None:
        """Free every released slot, and compute `more` in the same wait. Raises GateGaveUp if one
        has."""
        self._begin()
        if self._gates:
            self._gates.check()
        self._waves.finish(*more)
        self._unfinished = False

    def gates(self) -> Gates | None:
        """For a decode step that doesn't wait for its routers. They take the place of `acquire`
        and `release`, until the next call of another method."""
        if self._gates and (self._waves.running or self._unfinished):
            self.reclaim()
        return self._gates

    def behind_gate(self, layer: int, uses: int) -> Experts | None:
        """The layer's module, if all that so many uses may ask for can have slots at once."""
        pool, *others = self._pools_of_layer[layer]
        if others or min(uses, self._per_layer) > pool.slots:
            return None
        return pool.experts(layer, self._modules[layer])

    def begin_pass(self, rows: int) -> None:
        self._policy.begin(rows)

    def end_pass(self) -> None:
        """No output may stay lazy past its forward pass: another thread couldn't compute it."""
        self._waves.submit()

    def abandon_passes(self, gave_up: bool) -> None:
        """See `Gates.abandon`."""
        self._policy.tick(0)
        if self._gates:
            self._gates.abandon(gave_up)

    def whole(self, layer: int) -> Wave | None:
        """All of a layer's experts, by their ids, if each has a slot of its own."""
        pool, *others = self._pools_of_layer[layer]
        if others or self._shared or not pool.whole:
            return None
        if not pool.filled:
            self._begin()
            absent = (key for key in pool.members.tolist() if not pool.table.holds(key))
            if all(self._store.has_expert(*divmod(key, self._per_layer)) for key in absent):
                pool.fill()
            self._unfinished = False
        if not pool.filled:
            return None
        return Wave({}, pool.experts(layer, self._modules[layer], whole=True), True, pool)

    # What a layer-wise prefill calls too. `needed` has the experts that its chunks have chosen,
    # for the layer that is being computed and then the next.

    def sparing(self, needed: Mapping[int, Collection[int]]) -> AbstractContextManager[None]:
        """See `Lru.sparing`."""
        return self._policy.sparing(needed)

    def read_needed(self, needed: Mapping[int, Collection[int]]) -> None:
        """Start on as many as their pools can hold."""
        self._begin()
        keys = [layer * self._per_layer + e for layer, experts in needed.items() for e in experts]
        for pool, mine in self._by_pool(filter(self._pool_of.__contains__, keys)).items():
            if not all(map(pool.table.holds, mine := mine[: pool.slots])):
                pool.table.collect_reads()
                with self.sparing(needed):
                    pool.table.prefetch(mine, AHEAD)
        self._unfinished = False

    def note(self, layer: int, ids: np.ndarray, for_now: bool = False) -> None:
        """Count choices that were acquired while `sparing`. With `for_now` they only say what a
        finished layer should keep for the reply, and nothing is learned from them."""
        self._policy.used(self._policy.keys(layer, ids))
        if for_now:
            self._policy.tick(0)

    # What the Runtime calls between passes.

    def prefetch(self) -> bool:
        """While idle, start reading what the policy wants. False once nothing is left to do."""
        # The last layer's experts are still pinned. Left so, a better expert than they would be
        # evicted in their place, and prefetched again in the next round.
        self.reclaim()
        self._begin()
        for pool in self._pools:
            pool.table.collect_reads()
        reading = sum(pool.table.reading for pool in self._pools)
        holdings = [(pool.members, pool.table.key_in()) for pool in self._pools]
        keys = self._policy.wanted(holdings, max(0, MAX_PREFETCH - reading))
        started = self._prefetch(keys, BACKGROUND)
        self._unfinished = False
        return bool(started or reading)

    def resize(self, pool: int, slots: int, once_freed: Callable[[], None] | None = None) -> None:
        """It empties the pool, and `prefetch` then reads the best of its experts again."""
        self.quiesce()
        self._unfinished = True
        self._pools[pool].allocate(slots, once_freed)
        self._unfinished = False

    def carry(self, pool: int, slots: int) -> None:
        """Resize it by copying the best of its experts. Only for slots that the host can read."""
        held = self._best(pool, slots)
        self._unfinished = True
        self._pools[pool].carry(slots, held)
        self._unfinished = False

    def _best(self, pool: int, count: int) -> list[int]:
        self.quiesce()
        keys = self._pools[pool].table.key_in()
        keys = keys[keys != EMPTY]
        return keys[np.argsort(-self._policy.score[keys])][:count].tolist()

    def empty(self) -> None:
        """Forget what the paged layers hold, as if they had just been loaded."""
        for index, pool in enumerate(self._pools):
            if not pool.whole:
                self.resize(index, pool.slots)
        self._policy.forget()

    def quiesce(self) -> None:
        """Leave no read and no kernel running."""
        self._unfinished = True
        if self._gates:
            self._gates.settle()
        self._store.cancel_fetches()
        self._core.drain()
        mx.eval(self._waves.forget())
        for pool in self._pools:
            pool.rebuild()
        self._store.allow_fetches()
        self._unfinished = False

    def close(self) -> None:
        self._store.cancel_fetches()
        if self._gates:
            self._gates.settle()
            for pool in self._pools:
                if pool.allocated:
                    pool.rebuild()
        self._core.close()
        self._waves.forget()
        for pool in self._pools:
            pool.free()

    # What the rest can read. Any thread may ask for `counters`, `slots` and `all_resident`.

    @property
    def counters(self) -> Counters:
        return self._core.counters

    @property
    def bytes_read(self) -> int:
        return self._store.bytes_read + self._core.bytes_read

    @property
    def slots(self) -> list[int]:
        return [pool.slots for pool in self._pools]

    @property
    def unwritten_bytes(self) -> int:
        """Of slots that don't count in the footprint yet."""
        lazy = self._backend.maps_lazily
        return sum(pool.unwritten_bytes for pool in self._pools) if lazy else 0

    @property
    def all_resident(self) -> bool:
        return all(pool.filled for pool in self._pools)

    @property
    def all_whole(self) -> bool:
        """Whether every expert has a slot of its own, which it may not have been read into yet."""
        return all(pool.whole for pool in self._pools)

    @property
    def reads_overlap(self) -> bool:
        """Whether this disk serves several reads in the time of one."""
        return self._core.parallel

    @property
    def longest_read_seconds(self) -> float:
        """How long the oldest running read has been at the disk. Any thread may ask."""
        return self._core.longest_read_seconds

    def resident(self) -> np.ndarray:
        """Which experts have slots, `[layers, experts]`. It doesn't wait for gates that run."""
        held = np.zeros(len(self._modules) * self._per_layer + 1, bool)  # The last is for EMPTY.
        for pool in self._pools:
            if pool.allocated:
                held[pool.table.key_in()] = True
        return held[:-1].reshape(-1, self._per_layer)

    def is_paged(self, layer: int) -> bool:
        return not all(pool.whole for pool in self._pools_of_layer[layer])

    def place(self, layer: int, expert: int) -> Place:
        key = layer * self._per_layer + expert
        if (pool := self._pool_of.get(key)) is None:
            return Place.LEFT_OUT
        if pool.allocated and pool.table.holds(key):
            return Place.RESIDENT
        return Place.ON_DISK if self._store.has_expert(layer, expert) else Place.REMOTE

    def check(self) -> None:
        """Raises AssertionError unless every slot is accounted for."""
        for pool in self._pools:
            assert pool.table.consistent()

    def _begin(self) -> None:
        if self._unfinished:
            self.quiesce()
        self._unfinished = True
        if self._gates:
            self._gates.settle()

    def _wave(self, layer: int, pool: Pool, keys: list[int], last: bool) -> Wave:
        first = layer * self._per_layer
        slots = dict(zip([key - first for key in keys], pool.table.slots_of(keys)))
        if not pool.in_place:
            pool.table.wait(list(slots.values()))
        return Wave(slots, pool.experts(layer, self._modules[layer]), last, pool)

    def _read_ahead(self, layer: int, experts: list[int]) -> None:
        if experts:
            first, known = layer * self._per_layer, self._pool_of
            keys = [key for expert in experts if (key := first + expert) in known]
            if len(keys) > MAX_AHEAD:
                absent = [key for key in keys if not known[key].table.holds(key)]
                keys = list(set(keys).difference(absent)) + absent[:MAX_AHEAD]
            self._prefetch(keys, AHEAD)

    def _prefetch(self, keys: list[int], priority: int) -> int:
        shares = self._by_pool(keys).items()
        return sum(pool.table.prefetch(mine, priority) for pool, mine in shares)

    def _by_pool(self, keys: Iterable[int]) -> dict[Pool, list[int]]:
        by_pool: dict[Pool, list[int]] = {}
        for key in keys:
            by_pool.setdefault(self._pool_of[key], []).append(key)
        return by_pool
