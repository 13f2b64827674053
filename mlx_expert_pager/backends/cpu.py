"""The CPU with MLX's own kernels, whose logits are mlx-lm's bit for bit."""

import contextlib
import platform
from pathlib import Path

import mlx.core as mx
import psutil

from shard_tools.formats.arrays import clear_cache
from shard_tools.formats.catalog import Layout

from .base import MB, Backend

FULL = 0.85  # Of the cache. The rest is too little for a chunk's arrays.


class CpuBackend(Backend):
    name = "cpu"
    suits_large_models = False
    cache_bytes, cache_evicts = 24 * MB, False
    maps_lazily = True
    paged_share = 0.8
    brief_chunk = 64
    computes_while_reading = True
    parallel_rows = False
    compiles_kernels = False
    scores_in_float32 = True
    probe_rows = 512

    def describe(self) -> str:
        name = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, StopIteration):
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            name = next(line for line in lines if "model name" in line).split(": ")[1]
        return f"{name}, {psutil.cpu_count()} cores (cpu)"

    def device_bytes(self) -> tuple[int, int]:
        return 0, 0

    def refresh_cache(self, limit: int) -> None:
        """Here it never evicts. Once it is full of sizes that don't recur, every large array would
        be mapped afresh, with a fault for each page."""
        if mx.get_cache_memory() > FULL * limit:
            clear_cache()

    def widens(self, layout: Layout) -> bool:
        """MLX's `gather_mm` takes only float32 here."""
        weights = (spec for spec in layout.tensors if spec.name.endswith(".weight"))
        return any(spec.dtype in ("F16", "BF16") for spec in weights)
