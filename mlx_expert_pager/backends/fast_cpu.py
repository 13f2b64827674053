"""The CPU with the native module's kernels.

The model code is mlx-lm's, and calls MLX by name. While a model with fast kernels builds a forward
pass, those names lead through `_dispatcher`, which serves that thread alone. They are MLX's own
again when the pass is built, so other models in the process never compute with ours.
"""

import contextlib
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import psutil

from shard_tools import mlxlm
from shard_tools.formats.catalog import Layout

from .. import native
from .cpu import CpuBackend

MAX_THREADS = 8  # A token's products are short, and memory bandwidth runs out before cores do.
# A thread's activations, decoded weights and attention scores: see the constants in native/kernels.
SCRATCH_BYTES = 2 * 2**20
SCRATCH_BYTES_PER_TOKEN = 13 * 4  # Of context: the scores of twelve queries, and one mask.

# Where each function lives, its name there, and the method of `Ops` that stands in for it.
_STAND_INS = (
    (mx, "quantized_matmul", "quantized_matmul"),
    (mx, "gather_qmm", "gather_qmm"),
    (mx, "gather_mm", "gather_mm"),
    (mx, "addmm", "addmm"),
    (mx, "conv1d", "conv1d"),
    (mx.array, "__matmul__", "matmul"),
    (mx.fast, "scaled_dot_product_attention", "attention"),
    (mlxlm, "quantized_attention", "quantized_attention"),
    (mx.fast, "rope", "rope"),
    (mx.fast, "rms_norm", "rms_norm"),
    (mlxlm.gated_delta, "gated_delta_ops", "gated_delta"),
    (mlxlm.switch_layers, "swiglu", "swiglu"),
)
_lock = threading.Lock()
_building: dict[int, Any] = {}  # The `Ops` of each thread that is in a pass.


def _dispatcher(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (ops := _building.get(threading.get_ident())) is not None:
            try:
                result = getattr(ops, method)(*args, **kwargs)
            except TypeError:  # An argument that ours doesn't take.
                result = None
            if result is not None:
                return result
        return original(*args, **kwargs)

    return call


_SWAPS = [
    (owner, name, getattr(owner, name), _dispatcher(getattr(owner, name), method))
    for owner, name, method in _STAND_INS
]


class FastCpuBackend(CpuBackend):
    fuses_attention = True
    fuses_quantized_attention = True
    fuses_gated_delta = True
    compiles_experts = False  # A compiled function would keep to MLX's kernels.
    casts_weights = False
    probe_rows = 4096
    paged_share = 1.0  # A gate costs so little that no layer is worth the slots to make it whole.

    def __init__(self, threads: int | None = None, instruction_set: str | None = None):
        """Raises native.Unavailable."""
        module = native.module()
        if not module.instruction_sets():
            raise native.Unavailable("The fast kernels need a processor with AVX2 or NEON.")
        instruction_set = instruction_set or module.instruction_sets()[0]
        self.threads = threads or default_threads()
        self.kernels = f"fast ({instruction_set}, threads: {self.threads})"
        self._ops = module.Ops(instruction_set, self.threads)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        thread = threading.get_ident()
        if thread in _building:
            return function(*args)
        try:
            with _lock:
                _building[thread] = self._ops
                for owner, name, _, dispatcher in _SWAPS:
                    setattr(owner, name, dispatcher)
            return function(*args)
        finally:
            # First and on its own, so that Ctrl-C can at worst leave dispatchers that serve nobody.
            _building.pop(thread, None)
            with _lock:
                for owner, name, original, _ in () if _building else _SWAPS:
                    setattr(owner, name, original)

    def widens(self, layout: Layout) -> bool:
        return False

    def scratch_bytes(self, context: int) -> int:
        return self.threads * (SCRATCH_BYTES + SCRATCH_BYTES_PER_TOKEN * context)


def usable_cores() -> int:
    """Physical ones, within the affinity mask and a container's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def default_threads() -> int:
    return min(usable_cores(), MAX_THREADS)
