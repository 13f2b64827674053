"""`mep plan`: where a budget goes, and how fast the model is likely to run."""

import time
from dataclasses import replace
from typing import Any

import mlx.core as mx

from shard_tools.files import cache_home

from ..placement import curve
from ..runtime import machine
from ..runtime.budget import Plan
from ..runtime.kernels import Kernels
from ..runtime.planning import Candidate
from . import disk

LAYER_WAIT = 0.0004  # Seconds that reading a router's choices back adds to a paged layer.
BUDGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # GB.


def weight_rate(kernels: Kernels) -> float:
    """Bytes of 4-bit weights that one token's products get through in a second."""
    rows, width = (32768 if machine.backend() != "cpu" else 4096 if kernels.fast else 512), 4096
    weight, x = mx.ones((rows, width // 8), mx.uint32), mx.ones((1, width), mx.bfloat16)
    scales = mx.ones((rows, width // 64), mx.bfloat16)
    times = []
    for _ in range(6):
        began = time.perf_counter()
        mx.eval(kernels.run(lambda: mx.quantized_matmul(x, weight, scales, scales)))
        times.append(time.perf_counter() - began)
    return (weight.nbytes + 2 * scales.nbytes) / min(times)


def describe(candidate: Candidate, read_rate: float | None = None) -> dict[str, Any]:
    plan = candidate.plan()
    catalog, source = plan.catalog, candidate.checkpoint.source
    local = [path for file in candidate.checkpoint.files[:256] if (path := source.local(file))]
    rates = weight_rate(plan.kernels), read_rate or disk.read_rate(local, cache_home())
    profiled = bool(candidate.profiles().rates())
    total = catalog.trunk_bytes + catalog.expert_bytes
    table = []
    for budget in (gigabytes * 10**9 for gigabytes in BUDGETS):
        other = candidate.replan(replace(plan.options, budget=budget, resident=None))
        if other.fits:
            table.append(_outlook(other, profiled, *rates))
            if table[-1]["resident_fraction"] == 1:
                break
    slots, download = plan.slots(plan.conversation(0)), candidate.download_bytes()
    return {
        "fits": plan.fits,
        "min_budget_bytes": plan.safe_min_budget,
        **_outlook(plan, profiled, *rates),
        "trunk_bytes": catalog.trunk_bytes,
        "expert_bytes": catalog.expert_bytes,
        "download_bytes": download,
        "disk_bytes": total + (download if candidate.pending else 0),
        "needs_sharding": candidate.pending is not None,
        "lossy": list(catalog.lossy),
        "memory_bytes": {
            "interpreter": plan.base,
            "trunk": plan.trunk,
            "slots": plan.slot_bytes(slots),
            "kv_cache": plan.conversation(0),
            "prefill": plan.workspace,
            "buffers": plan.buffers,
        },
        "full_context_kv_bytes": plan.conversation(plan.context),
        "hardware": machine.describe(),
        "read_rate": rates[1],
        "budgets": table,
    }


def _outlook(plan: Plan, profiled: bool, weights: float, reads: float) -> dict[str, Any]:
    start, full = (plan.fraction(plan.slots(plan.conversation(n))) for n in (0, plan.context))
    layers = plan.catalog.layers
    active = plan.shape.top_k * sum(layer.layout.nbytes for layer in layers)
    # Whole layers neither miss nor wait, and leave the others less than the mean share.
    sizes = [len(group.members) for group in plan.groups]
    pools = list(zip(plan.slots(plan.conversation(0)), sizes))
    misses = sum(size * curve.miss_rate(n / size, profiled) for n, size in pools) / sum(sizes)
    paged = len(layers) * sum(size for n, size in pools if n < size) / sum(sizes)
    compute = (plan.catalog.trunk_bytes + active) / weights + LAYER_WAIT * paged
    return {
        "budget_bytes": plan.budget,
        "context": plan.context,
        "resident_fraction": start if plan.fits else 0.0,
        "resident_fraction_at_full_context": full if plan.fits else 0.0,
        "forecast_miss_rate": misses,
        # Nothing is assumed to overlap, so this errs on the slow side.
        "forecast_tps": 1 / (compute + misses * active / reads) if plan.fits else 0.0,
    }
