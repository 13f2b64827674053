"""Trying the gate beside synchronous routing, on a toy model that takes milliseconds."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from shard_tools.formats.catalog import Layout
from shard_tools.formats.tensorfile import Spec

from ... import native
from ...backends import Backend
from ...placement.slots import EMPTY
from .core import DEMAND

EXPERTS, WIDTH, LAYERS, ROUNDS = 8, 4096, 6, 6


def gate_works(backend: Backend) -> bool:
    """Whether both ways give the right numbers, with misses at most layers."""
    with _toy(3, backend) as toy:
        wanted = _run(mx.array(_weights()).__getitem__)
        return all(toy.run(way) == wanted for way in (toy.gated, toy.synchronous))


def round_trips(backend: Backend) -> list[float]:
    """The seconds of a layer with no miss: through a gate, and with synchronous routing."""
    with _toy(EXPERTS, backend) as toy:
        rounds = [[toy.time(way) for way in (toy.gated, toy.synchronous)] for _ in range(ROUNDS)]
    return [min(times) / LAYERS for times in zip(*rounds)]


def _weights() -> np.ndarray:
    return np.random.default_rng(0).integers(2**32, size=(EXPERTS, WIDTH), dtype=np.uint32)


@contextmanager
def _toy(slots: int, backend: Backend) -> Iterator["_Toy"]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(_weights().tobytes())
        file.flush()
        yield _Toy(file.name, slots, backend)


def _run(experts: Callable[[mx.array], mx.array]) -> int:
    x = mx.arange(WIDTH, dtype=mx.uint32)
    for _ in range(LAYERS):
        x = x + experts(x[:2] % EXPERTS).sum(axis=0)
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

    def synchronous(self, ids: mx.array) -> mx.array:
        table, keys = self._table, ids.tolist()
        table.demand(table.find_misses(list(dict.fromkeys(keys)), len(keys)), DEMAND)
        table.wait(slots := table.slots_of(keys))
        table.unpin(slots)  # The next ids depend on this output.
        mx.async_eval(y := self._pool[mx.array(slots)])
        return y

    def run(self, way: Callable[[mx.array], mx.array]) -> int:
        result = _run(way)
        self._core.finish()
        self._table.rebuild()
        return result

    def time(self, way: Callable[[mx.array], mx.array]) -> float:
        began = time.perf_counter()
        self.run(way)
        return time.perf_counter() - began


def _fail(key: int, slot: int) -> None:
    raise OSError("The probe's own file could not be read.")
