"""NVIDIA's GPUs."""

import os
import sys
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import mlx.core as mx

from . import cuda_kernels, stand_ins
from .base import MB, Backend, Gate, Product
from .cuda_driver import CudaMemory
from .cuda_gate import KernelGate
from .slot_memory import SlotMemory

if sys.platform == "linux":
    # Prefill's waves make many different CUDA graphs, and MLX would raise when its cache churns.
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")


class CudaBackend(Backend):
    name = "cuda"
    driver_bytes = 1500 * MB  # Its libraries and compiler, as measured once kernels have run.
    compiler_bytes = 5000 * MB  # A process that compiled peaked at 4.8 GB.
    # A CUDA graph of a hundred kernels keeps all their inputs until it ends. As measured.
    layers_in_flight, scan_copies = 2, 40
    # At 60% resident, whole layers save as much in gates as their slots cost in misses, even from
    # RAM. From here on a layer's misses cost less than its gate.
    paged_share = 0.75
    submits_early = False  # Measured to gain nothing: the device is faster than Python.
    # Such a node would block Python all the same, and its read could find every reader waiting for
    # a gate that comes after it.
    gates_rows = False
    layers_per_submit = 6  # Each submission costs the host, which sets the speed. As measured.
    tile_rows = 16  # MLX's kernel has tiles of this height, and would give each row one of its own.
    joined_waves = 8  # Each wave costs the host an upload and a wait.

    def __init__(self) -> None:
        if mx.device_info().get("compute_capability_major", 0) >= 8:  # cuDNN's kernel needs Ampere.
            self.fused_head_dims = range(8, 129, 8)

    def compile_first(self, products: Collection[Product], budget: int, in_use: int) -> None:
        from .cuda_compiler import compile_first

        compile_first(products, budget, in_use + self.compiler_bytes)

    def device_limit(self) -> int | None:
        return mx.device_info().get("total_memory")

    def device_free(self) -> int | None:
        return mx.device_info().get("free_memory", self.device_limit())

    def new_gate(self, core: Any, readers: int, expert_bytes: int) -> Gate:
        return KernelGate(core, readers, expert_bytes)

    def _direct_memory(self) -> type[SlotMemory]:
        return CudaMemory


class FastCudaBackend(CudaBackend):
    """It reads the prompts of hybrid models with a kernel of ours, which rounds differently."""

    kernels = "fast (for the gated delta rule)"
    fuses_gated_delta = True

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return stand_ins.run(SimpleNamespace(gated_delta=cuda_kernels.gated_delta), function, *args)
