"""Apple's GPUs. This is written from MLX's sources and peers' reports, and has never been run."""

import os
import platform
import re
import sys
from functools import cache

import mlx.core as mx

from shard_tools import report

from .base import MB, Backend

if sys.platform == "darwin":
    # Metal commits a command buffer once its inputs pass about 40M elements, and one pool alone
    # does. MLX reads this when it first uses the GPU. Rare commits also keep MLX's memory limit
    # from acting, which is why prefill waits for each layer itself.
    os.environ.setdefault("MLX_MAX_MB_PER_BUFFER", "8192")
    # Or macOS 26 ends long GPU work while the display is on. llama.cpp sets it too.
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")


class MetalBackend(Backend):
    name = "metal"
    driver_bytes = 100 * MB  # An allowance for pipelines that are compiled later; not measured.
    cache_bytes = 24 * MB
    fused_head_dims = (64, 72, 80, 96, 128)
    tile_rows = 32  # The height of MLX's tiled kernel, which it takes for so many rows.
    joined_waves = 2  # More would save few submissions, and their tiles take room from the slots.
    gates_pay = False
    computes_during_gates = True
    fuses_gated_delta = True
    unrolls_scans = False
    copies_broadcasts = False
    frees_late = True
    refuses_allocations = True
    # A resize here also has to wait for the freed pool to leave, so they are made rarer.
    opening_tokens = 1024
    resize_step = 0.04

    def __init__(self) -> None:
        generation = re.search(r"applegpu_g(\d+)", str(mx.device_info().get("architecture")))
        if generation and int(generation[1]) >= 17:  # The M5 would take 32 rows one by one.
            self.tile_rows = 64

    def warm_up(self) -> None:
        x = mx.ones((64, 64), mx.float16)
        mx.eval(mx.quantized_matmul(x, *mx.quantize(x)))

    def gate_hazard(self) -> str | None:
        if os.environ.get("MLX_METAL_FAST_SYNCH", "0").strip() in ("", "0"):
            return None
        return "with MLX_METAL_FAST_SYNCH set, a gate spins on the GPU and can hang it. Unset it"

    def device_limit(self) -> int | None:
        return mx.device_info().get("max_recommended_working_set_size")

    def may_wire(self) -> int:
        """None unless asked for. MLX's wired limit is a cap that any later buffer may fill, and
        wiring buffers that come and go is reported to panic the kernel."""
        asked = os.environ.get("MEP_WIRE") == "1" and _can_wire()
        return (self.device_limit() or 0) if asked else 0


@cache
def _can_wire() -> bool:
    if platform.mac_ver()[0].startswith("14."):
        report.warn("MEP_WIRE=1 does nothing here: macOS 14 can't wire memory. macOS 15 can.")
        return False
    return True
