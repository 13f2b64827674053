"""NVIDIA's GPUs."""

import os
import sys
from functools import cache
from typing import Any

import mlx.core as mx

from .base import MB, Backend, Gate
from .cuda_driver import CudaMemory
from .cuda_gate import KernelGate
from .cuda_mailbox import Mailbox
from .slot_memory import SlotMemory
from .transfer import Transfer, carries

if sys.platform == "linux":
    # Prefill's waves make many different CUDA graphs, and MLX would raise when its cache churns.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")


class CudaBackend(Backend):
    name = "cuda"
    driver_bytes = 1500 * MB  # Its libraries and compiler, as measured once kernels have run.
    submits_early = False  # Measured to gain nothing: the device is faster than Python.
    # Its gate has never run on a GPU, and a kernel that faults is past the probe's help.
    gates_on_auto = False
    # Such a node would block Python all the same, and its read could find every reader waiting for
    # a gate that comes after it.
    gates_rows = False

    def device_limit(self) -> int | None:
        return mx.device_info().get("total_memory")

    def device_free(self) -> int | None:
        return mx.device_info().get("free_memory", self.device_limit())

    def new_gate(self, core: Any, readers: int, expert_bytes: int) -> Gate:
        return KernelGate(core, readers, expert_bytes)

    def new_transfer(self) -> Transfer:
        return Mailbox() if self.slot_memory() is CudaMemory and _mailbox_works() else Transfer()

    def _direct_memory(self) -> type[SlotMemory]:
        return CudaMemory


@cache
def _mailbox_works() -> bool:
    return carries(Mailbox)
