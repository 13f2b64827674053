"""`mep plan`: where a budget goes, and how fast the model is likely to run."""

import time
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..backends import Backend
from ..memory.ledger import Ledger
from ..model.spec import ModelSpec
from ..placement import curve
from . import disk

LAYER_WAIT = 0.0004  # Seconds that reading a router's choices back adds to a paged layer.
BUDGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # GB.


def weight_rate(backend: Backend) -> float:
    """Bytes of 4-bit weights that one token's products get through in a second."""
    rows, width = backend.probe_rows, 4096
    weight, x = mx.ones((rows, width // 8), mx.uint32), mx.ones((1, width), mx.bfloat16)
    scales = mx.ones((rows, width // 64), mx.bfloat16)
    mx.eval(weight, scales)
    times = []
    for _ in range(6):
        began = time.perf_counter()
        mx.eval(backend.run(lambda: mx.quantized_matmul(x, weight, scales, scales)))
        times.append(time.perf_counter() - began)
    return (weight.nbytes + 2 * scales.nbytes) / min(times)


def describe(spec: ModelSpec, read_rate: float | None = None) -> dict[str, Any]:
    ledger, catalog, backend = spec.ledger(), spec.catalog, spec.system.backend
    plan, local = ledger.plan, spec.checkpoint.local_files()
    rates = weight_rate(backend), read_rate or disk.read_rate(local)
    profiled = bool(spec.profiles().rates())
    table = []
    for budget in (gigabytes * 10**9 for gigabytes in BUDGETS):
        other = spec.ledger(replace(spec.options, budget=budget, resident=None))
        if other.plan.fits:
            table.append(outlook(other, profiled, *rates))
            if table[-1]["resident_fraction"] == 1:
                break
    download = spec.download_bytes()
    return {
        "fits": plan.fits,
        "min_budget_bytes": ledger.smallest_budget,
        **outlook(ledger, profiled, *rates),
        "trunk_bytes": catalog.trunk_bytes,
        "expert_bytes": catalog.expert_bytes,
        "download_bytes": download,
        "disk_bytes": catalog.trunk_bytes
        + catalog.expert_bytes
        + (download if spec.pending else 0),
        "needs_sharding": spec.pending is not None,
        "lossy": list(catalog.lossy),
        "memory_bytes": ledger.statement(),
        "full_context_kv_bytes": plan.conversation(plan.context),
        "hardware": backend.describe(),
        "read_rate": rates[1],
        "budgets": table,
    }


def outlook(ledger: Ledger, profiled: bool, weights: float, reads: float) -> dict[str, Any]:
    """With so many bytes of weights multiplied a second, and so many read."""
    plan, slots = ledger.plan, ledger.slots()
    start, full = plan.fraction(slots), plan.fraction(ledger.slots(plan.conversation(plan.context)))
    layers = plan.catalog.layers
    active = plan.shape.top_k * sum(layer.layout.nbytes for layer in layers)
    # Whole layers neither miss nor wait, and leave the others less than the mean share.
    sizes = [len(group.members) for group in plan.groups]
    pools = list(zip(slots, sizes))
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
