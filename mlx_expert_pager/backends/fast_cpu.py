"""The CPU with the native module's kernels."""

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import psutil

from shard_tools.formats.catalog import Layout

from .. import native
from . import stand_ins
from .cpu import CpuBackend

MAX_THREADS = 8  # A token's products are short, and memory bandwidth runs out before cores do.
# A thread's activations, decoded weights and attention scores: see the constants in native/kernels.
SCRATCH_BYTES = 2 * 2**20
SCRATCH_BYTES_PER_TOKEN = 13 * 4  # Of context: the scores of twelve queries, and one mask.


class _Kernels:
    """The native ones, for one pass. It tells attention where each sliding window's ring starts, so
    that a decoded token rounds as it would in a prompt or a draft."""

    def __init__(self, kernels: dict[str, Callable[..., Any]]):
        vars(self).update(kernels, attention=self._attention)
        self._attend, self._rings = kernels["attention"], dict[int, Any]()

    def ring_fetched(self, cache: Any) -> None:
        self._rings[id(cache.keys)] = cache

    def _attention(self, q: mx.array, k: mx.array, *args: Any, **kwargs: Any) -> mx.array | None:
        ring = self._rings.get(id(k))
        if ring is not None and ring.keys is k and not ring.keep and kwargs.get("mask") is None:
            kwargs["oldest"] = ring._idx % k.shape[2]
        return self._attend(q, k, *args, **kwargs)


class FastCpuBackend(CpuBackend):
    fuses_attention = True
    fuses_quantized_attention = True
    fuses_gated_delta = True
    compiles_experts = False  # A compiled function would keep to MLX's kernels.
    casts_weights = False
    orders_windows = True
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
        ops = module.Ops(instruction_set, self.threads)
        self._kernels = {name: getattr(ops, name) for name in dir(ops) if name[0] != "_"}

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return stand_ins.run(_Kernels(self._kernels), function, *args)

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
