"""Choosing how slots are written on this machine, by trying it."""

import os
from functools import cache

from shard_tools import report

from . import machine
from .cuda import CudaMemory
from .memory import CopiedMemory, SlotMemory, works


def memory_class() -> type[SlotMemory]:
    return CopiedMemory if os.environ.get("MEP_WRITER") == "copied" else _probed(machine.backend())


@cache
def _probed(backend: str) -> type[SlotMemory]:
    fast = CudaMemory if backend == "cuda" else SlotMemory
    if works(fast):
        return fast
    report.note("Writing straight into slots doesn't work here, so experts are copied: slower.")
    return CopiedMemory
