"""Choosing how slots are written on this machine, by trying it."""

import os
from functools import cache

import mlx.core as mx

from shard_tools import report

from . import machine
from .cuda import CudaLink, CudaMemory
from .memory import CopiedMemory, Link, SlotMemory, works


def memory_class() -> type[SlotMemory]:
    return CopiedMemory if os.environ.get("MEP_WRITER") == "copied" else _probed(machine.backend())


@cache
def _probed(backend: str) -> type[SlotMemory]:
    fast = CudaMemory if backend == "cuda" else SlotMemory
    if works(fast):
        return fast
    report.note("Writing straight into slots doesn't work here, so experts are copied: slower.")
    return CopiedMemory


def make_link() -> Link:
    if memory_class() is CudaMemory:
        try:
            link = CudaLink()
            ids, _ = link.receive(link.send([3, 1], (1, 2)) + mx.array(1, mx.uint32), None, [])
            if ids.tolist() == [[4, 2]]:
                return link
        except Exception:  # The plain link needs nothing of the driver.
            pass
    return Link()
