"""Trying the gate beside synchronous routing, on a toy model that takes milliseconds."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from shard_tools.formats.catalog import Layout
from shard_tools.formats.tensorfile import Spec

from ... import native
from ...backends import Backend
from ...placement.slots import EMPTY
from .core import DEMAND

EXPERTS, WIDTH, LAYERS, ROUNDS = 8, 4096, 6, 6
BUILD_SECONDS = 0.0002  # What Python takes to build a real layer. A gate lets the device work then.


@dataclass(frozen=True)
class Verdict:
    same: bool  # Both ways gave the right numbers, with misses at most layers.
    gate_seconds: float  # Of a layer with no miss.
    waiting_seconds: float

    @property
    def pays(self) -> bool:
        return self.same and self.gate_seconds < self.waiting_seconds


def probe(backend: Backend, bare: bool) -> Verdict:
    """If `bare`, layers have no work of their own, so the times are those of one round trip."""
    weights = np.random.default_rng(0).integers(2**32, size=(EXPERTS, WIDTH), dtype=np.uint32)
    resident = mx.array(weights)
    with tempfile.NamedTemporaryFile() as file:
        file.write(weights.tobytes())
        file.flush()
        toy = _Toy(file.name, 3, backend)
        wanted = _run(lambda ids: resident[ids], bare)
        same = all(toy.run(way, bare) == wanted for way in (toy.gated, toy.waiting))
        toy = _Toy(file.name, EXPERTS, backend)
        rounds = [[toy.time(way, bare) for way in (toy.gated, toy.waiting)] for _ in range(ROUNDS)]
    return Verdict(same, *(min(times) / LAYERS for times in zip(*rounds)))


def _run(experts: Callable[[mx.array], mx.array], bare: bool) -> int:
    x = mx.arange(WIDTH, dtype=mx.uint32)
    for _ in range(LAYERS):
        y = experts(x[:2] % EXPERTS)
        x = x + y.sum(axis=0)
        if not bare:
            time.sleep(BUILD_SECONDS)
            x = mx.sort(x)
    return x.sum().item()


class _Toy:
    def __init__(self, path: str, slots: int, backend: Backend):
        self._core = native.module().Core(False, 1, np.zeros(EXPERTS + 1), EXPERTS)
        self._gate = backend.new_gate(self._core, 1, 4 * WIDTH)
        file = self._core.add_file(os.fsencode(path), None, "")
        for key in range(EXPERTS):
            self._core.add_blob(key, [(file, key * 4 * WIDTH, 4 * WIDTH)], "", False)
        memory = backend.slot_memory()(Layout((Spec("weight", "U32", (WIDTH,)),), ()), slots)
        self._pool, self._last = memory.arrays["weight"], list[mx.array]()
        self._table = self._core.add_table(
            list(range(EXPERTS)), memory.stacks(), [EMPTY] * slots, _fail
        )

    def gated(self, ids: mx.array) -> mx.array:
        slots = self._gate(0, (1, [1, 1]), ids, None, None, self._last)
        self._last = [self._pool[slots]]
        mx.async_eval(self._last)
        return self._last[0]

    def waiting(self, ids: mx.array) -> mx.array:
        table, keys = self._table, ids.tolist()
        table.demand(table.find_misses(list(dict.fromkeys(keys)), len(keys)), DEMAND)
        table.wait(slots := table.slots_of(keys))
        table.unpin(slots)  # The next ids depend on this output.
        mx.async_eval(y := self._pool[mx.array(slots)])
        return y

    def run(self, way: Callable[[mx.array], mx.array], bare: bool) -> int:
        result = _run(way, bare)
        self._core.finish()
        self._table.rebuild()
        return result

    def time(self, way: Callable[[mx.array], mx.array], bare: bool) -> float:
        began = time.perf_counter()
        self.run(way, bare)
        return time.perf_counter() - began


def _fail(key: int, slot: int) -> None:
    raise OSError("The probe's own file could not be read.")
