"""The module that stands in for a layer's experts: from the router's ids to slots, and on."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm

from ..errors import PagerError
from ..storage.queue import DEMAND
from . import machine
from .kernel import Kernel
from .lookahead import Lookahead
from .pager import Pager, Pool

WAVE = 16  # Experts computed together in prefill, while twice as many load.
SPLIT_BYTES = 256 * 1024  # On the CPU, experts this large are computed while the misses load.


class PagedExperts(nn.Module):
    def __init__(self, original: nn.Module, layer: "PagedLayer"):
        super().__init__()
        # Models hang other things on their expert module, such as a norm.
        projections = mlxlm.projections(original)
        dict.update(self, {name: v for name, v in original.items() if name not in projections})
        self.layer: Any = layer

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        return self.layer(x, indices)


class PagedLayer:
    def __init__(self, index: int, module: nn.Module, pager: Pager, lookahead: Lookahead):
        self.index, self.module, self.pager, self.lookahead = index, module, pager, lookahead
        self.first = index * pager.experts
        keys = range(self.first, self.first + pager.experts)
        self.pools = list(dict.fromkeys(pager.pool_of[key] for key in keys if key in pager.pool_of))
        self.on_cpu = machine.backend() == "cpu"
        # Submitting at once lets the device work while Python builds the next layer. That gains
        # nothing where the device is the faster of the two.
        large = self.pools[0].layout.nbytes >= SPLIT_BYTES
        self._eager = large and machine.backend() != "cuda"
        self.kernel_class: Callable[..., Kernel] = Kernel
        self.watch: Callable[[int, np.ndarray], Any] | None = None

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        pager, began = self.pager, time.perf_counter()
        with pager.lock:
            pager.begin()
            y = self._resident(x, indices)
            if y is None:
                y = self._paged(x, indices)
                pager.counters.layer_seconds += time.perf_counter() - began
            pager.end()
        return y

    def _kernel(self, pool: Pool, whole: bool = False) -> Kernel:
        kernel = pool.kernels.get((self.index, whole))
        if kernel is None:
            arrays, places = pool.memory.arrays, None
            if whole:
                # This layer's own rows, so that the kernels see just what mlx-lm's would.
                keys = self.first + np.arange(self.pager.experts + 1)
                places = np.searchsorted(pool.group.members, keys)
                arrays = {
                    name: array[int(places[0]) : int(places[-1])] for name, array in arrays.items()
                }
                mx.eval(arrays)
                places = places[:-1] - places[0]
            kernel = self.kernel_class(self.module, pool.layout, arrays, places)
            pool.kernels[self.index, whole] = kernel
        assert isinstance(kernel, Kernel)
        return kernel

    def _resident(self, x: mx.array, indices: mx.array) -> mx.array | None:
        """With every expert in its own slot, the host need not know which were chosen."""
        pager, pool = self.pager, self.pools[0]
        if not pool.table.whole or len(self.pools) > 1 or pager.observed:
            return None
        if not (pool.complete or pager.complete(pool)):
            return None
        kernel = self._kernel(pool, whole=True)
        if kernel.converts(x):
            return None
        pager.counters.hits += indices.size
        return kernel.by_expert(x, indices)

    def _paged(self, x: mx.array, indices: mx.array) -> mx.array:
        pager, top_k = self.pager, indices.shape[-1]
        guess = self.lookahead.guess(self.index, x, top_k)
        began = time.perf_counter()
        ids, guessed = pager.exchange.receive(indices, guess, pager.outputs)
        pager.counters.router_seconds += time.perf_counter() - began
        pager.release()
        keys = np.add(ids.reshape(-1, top_k), self.first, dtype=np.int64)
        pager.policy.used(keys)
        if self.watch:
            self.watch(self.index, keys - self.first)
        flat, pool = keys.ravel().tolist(), self.pools[0]
        distinct = list(dict.fromkeys(flat))
        if not all(map(pager.pool_of.__contains__, distinct)):
            raise PagerError("The router chose an expert that this build left out. Shard it again.")
        if len(self.pools) > 1:
            return self._in_waves(x, keys, indices.shape, None, guessed)

        absent = pager.survey(pool, distinct, len(flat))
        kernel, slot_of = self._kernel(pool), pool.table.slot_of
        waiting = len(absent) + len(pool.reads)
        overlap = waiting and self.on_cpu and pool.layout.nbytes >= SPLIT_BYTES
        crowded = len(distinct) > min(pool.table.slots, max(top_k, 2 * WAVE))
        if overlap or crowded:
            return self._in_waves(x, keys, indices.shape, absent, guessed)

        if absent:
            held = [slot_of[key] for key in distinct if key in slot_of]
            if len(distinct) + len(pool.reads) > pool.table.slots:
                pager.make_room(pool, held)
            pager.request(pool, absent, held, DEMAND)
        pool.in_use = slots = [slot_of[key] for key in flat]
        self.lookahead.act(self.index, guessed, top_k)
        if not pool.memory.in_place:
            pager.wait(pool, slots)
        y = kernel(x, pager.exchange.send(slots, indices.shape), slots)
        if pool.reads:
            pager.wait(pool, slots)
        pager.submit(y, pool, slots, self._eager)
        return y

    def _in_waves(
        self,
        x: mx.array,
        keys: np.ndarray,
        shape: tuple[int, ...],
        absent: list[int] | None,
        guessed: np.ndarray | None,
    ) -> mx.array:
        """Expert by expert, hits first: each is read once, however few slots there are."""
        pager, top_k = self.pager, shape[-1]
        flat = keys.ravel()
        order = np.argsort(flat, kind="stable")
        distinct, starts = np.unique(flat[order], return_index=True)
        rows_of = dict(zip(distinct.tolist(), np.split(order, starts[1:])))
        tokens = x.reshape(-1, x.shape[-1])
        outputs, placed = [], []
        for pool in self.pools:
            mine = [key for key in rows_of if pager.pool_of[key] is pool]
            if absent is None or len(self.pools) > 1:
                absent = pager.survey(pool, mine, sum(len(rows_of[key]) for key in mine))
            slot_of = pool.table.slot_of
            here = (key for key in mine if key in slot_of)
            claimed = deque(sorted(here, key=lambda key: slot_of[key] in pool.reads))
            running: list[int] = []
            while claimed or absent:
                absent = self._claim(pool, claimed, absent, running)
                if guessed is not None and not absent and pool is self.pools[-1]:
                    pool.in_use = running + [slot_of[key] for key in claimed]
                    self.lookahead.act(self.index, guessed, top_k)
                    guessed = None
                wave = self._next_wave(pool, claimed)
                slots = [slot_of[key] for key in wave]
                pager.wait(pool, slots)
                rows = np.concatenate([rows_of[key] for key in wave])
                each = np.repeat(slots, [len(rows_of[key]) for key in wave]).astype(np.uint32)
                inputs = tokens[mx.array((rows // top_k).astype(np.uint32))]
                y = self._kernel(pool)(inputs, mx.array(each[:, None]), each.tolist())
                earlier = list(pager.outputs)
                pager.submit(y, pool, running + slots, now=True)
                if absent or len(earlier) > 1:
                    mx.eval(earlier)
                    pager.outputs, running = [y], []
                running += slots
                outputs.append(y)
                placed.append(rows)
        back = np.argsort(np.concatenate(placed)).astype(np.uint32)
        return mx.concatenate(outputs)[mx.array(back)].reshape(*shape, -1)

    def _claim(
        self, pool: Pool, claimed: deque[int], absent: list[int], running: list[int]
    ) -> list[int]:
        """Move experts from `absent` to `claimed` as slots allow; returns those still absent."""
        pager = self.pager
        held = [pool.table.slot_of[key] for key in claimed]
        wanted = absent[: max(0, 2 * WAVE - sum(slot in pool.reads for slot in held))]
        count = len(pager.request(pool, wanted, held + running, DEMAND)) if wanted else 0
        if not count and not claimed:
            mx.eval(pager.outputs)
            running.clear()
            pager.make_room(pool, ())
            count = len(pager.request(pool, wanted, (), DEMAND))
        claimed.extend(absent[:count])
        return absent[count:]

    def _next_wave(self, pool: Pool, claimed: deque[int]) -> list[int]:
        """The experts that are ready or, if none is, the next to arrive."""
        reads, slot_of = pool.reads, pool.table.slot_of

        def arrival(key: int) -> float:
            read = reads.get(slot_of[key])
            return read.began if read and not read.finished else 0

        if self.on_cpu:
            # Readers take their turns in any order.
            ordered = sorted(claimed, key=arrival)
            claimed.clear()
            claimed.extend(ordered)
        wave = [claimed.popleft()]
        # A GPU is idle either way and does better with fewer, larger calls.
        patient = not self.on_cpu and slot_of[wave[0]] in reads
        while claimed and len(wave) < WAVE:
            read = reads.get(slot_of[claimed[0]])
            if read and not (read.finished or patient or pool.layout.nbytes < SPLIT_BYTES):
                break
            wave.append(claimed.popleft())
        return wave
