"""Choosing how slots are written and ids are read on this machine, by trying it."""

import os
from functools import cache

from shard_tools import report

from . import machine
from .cuda import CudaMemory
from .exchange import Exchange, carries
from .mailbox import Mailbox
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


def new_exchange() -> Exchange:
    pinned = memory_class() is CudaMemory and _mailbox_works()
    return Mailbox() if pinned else Exchange()


@cache
def _mailbox_works() -> bool:
    return carries(Mailbox)
