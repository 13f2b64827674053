"""`mep plan`: where a budget goes, and how fast the model is likely to run."""

import itertools
import math
import time
from dataclasses import replace
from typing import Any

import mlx.core as mx

from ..backends import Backend
from ..memory.ledger import Ledger
from ..memory.lending import Chunk, lend
from ..memory.plan import CONTEXTS
from ..model.spec import ModelSpec
from ..model.vision.budget import smallest_budget
from ..model.vision.tower import Tower
from ..options import AUTO_ROUTER_BIAS
from ..placement import curve
from . import disk

LAYER_WAIT = 0.00018  # Seconds that a gate's round trip adds to a paged layer.
BIAS_WAIT = 0.00012  # And that `router_bias` does, with some forty small kernels.
PROMPTS = {"short": 50, "agent": 10_000}  # Tokens.
WEIGHT_BYTES = 4.5 / 8  # As in the probe.
BUDGETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # GB.


def weight_rate(backend: Backend, tokens: int = 1) -> float:
    """Bytes of 4-bit weights that products get through in a second, counted once for each token."""
    rows, width = max(64, backend.probe_rows // min(tokens, 16)), 4096
    weight, x = mx.ones((rows, width // 8), mx.uint32), mx.ones((tokens, width), mx.bfloat16)
    scales = mx.ones((rows, width // 64), mx.bfloat16)
    mx.eval(weight, scales)
    times = []
    for _ in range(6):
        began = time.perf_counter()
        mx.eval(backend.run(lambda: mx.quantized_matmul(x, weight, scales, scales)))
        times.append(time.perf_counter() - began)
    return tokens * (weight.nbytes + 2 * scales.nbytes) / min(times)


def describe(spec: ModelSpec, read_rate: float | None = None) -> dict[str, Any]:
    ledger, catalog, backend = spec.ledger(), spec.catalog, spec.system.backend
    plan, local = ledger.plan, spec.checkpoint.local_files()
    rates = weight_rate(backend), read_rate or disk.read_rate(local), weight_rate(backend, 32)
    table = []
    for budget in (gigabytes * 10**9 for gigabytes in BUDGETS):
        other = spec.ledger(replace(spec.options, budget=budget, resident=None))
        if other.plan.fits:
            table.append(outlook(other, *rates))
            if table[-1]["resident_fraction"] == 1:
                break
    tower = Tower(spec)
    download, longest = spec.download_bytes(), min(PROMPTS["agent"], plan.context - 1)
    return {
        "fits": plan.fits,
        "min_budget_bytes": ledger.smallest_budget,
        "min_budget_context": spec.options.context or min(CONTEXTS[0], plan.context),
        "min_budget_with_pictures_bytes": None if tower.absent else smallest_budget(ledger, tower),
        **outlook(ledger, *rates),
        "long_prompt_tokens": longest,
        "forecast_long_prompt_reads": prompt_reads(ledger, longest) if plan.fits else None,
        "trunk_bytes": catalog.trunk_bytes,
        "expert_bytes": catalog.expert_bytes,
        "download_bytes": download,
        "disk_bytes": catalog.trunk_bytes
        + catalog.expert_bytes
        + (download if spec.pending else 0),
        "needs_sharding": spec.pending is not None,
        "lossy": list(catalog.lossy),
        "router_bias": plan.options.router_bias_strength,
        "can_be_biased": not spec.bias_obstacle,
        "memory_bytes": ledger.statement(),
        "full_context_kv_bytes": plan.conversation(plan.context),
        "hardware": backend.describe(),
        "read_rate": rates[1],
        "budgets": table,
    }


def outlook(
    ledger: Ledger, weights: float, reads: float, batched: float = math.inf
) -> dict[str, Any]:
    """With so many bytes of weights multiplied a second, so many read, and so many multiplied in
    prefill."""
    plan, slots = ledger.plan, ledger.slots()
    start, full = plan.fraction(slots), plan.fraction(ledger.slots(plan.conversation(plan.context)))
    layers = plan.catalog.layers
    active = plan.shape.top_k * sum(layer.layout.nbytes for layer in layers)
    # Whole layers neither miss nor wait, and leave the others less than the mean share.
    sizes = [len(group.members) for group in plan.groups]
    pools, used = list(zip(slots, sizes)), plan.shape.top_k / plan.catalog.shape[1]
    exact = sum(size * curve.miss_rate(n / size, used) for n, size in pools) / sum(sizes)
    paged = len(layers) * sum(size for n, size in pools if n < size) / sum(sizes)

    def decoding(bias: float) -> dict[str, float]:
        misses = exact * curve.left_by_bias(bias)
        read = misses * active * curve.READS_FOR_A_MISS
        waits = paged * (LAYER_WAIT + BIAS_WAIT * bool(bias))
        # Nothing is assumed to overlap, so this errs on the slow side.
        seconds = (plan.catalog.trunk_bytes + active) / weights + waits + read / reads
        return {
            "forecast_miss_rate": misses,
            "forecast_bytes_read_per_token": read,
            "forecast_tps": 1 / seconds if plan.fits else 0.0,
        }

    bias = plan.options.router_bias_strength
    return {
        "budget_bytes": plan.budget,
        "context": plan.context,
        "resident_fraction": start if plan.fits else 0.0,
        "resident_fraction_at_full_context": full if plan.fits else 0.0,
        **decoding(bias),
        "forecast_biased_tps": decoding(bias or AUTO_ROUTER_BIAS)["forecast_tps"],
        **{
            f"forecast_{name}_prompt_seconds": first_token(ledger, tokens, reads, batched)
            for name, tokens in PROMPTS.items()
        },
    }


def prompt_reads(ledger: Ledger, tokens: int) -> float:
    """How many times over such a prompt reads the experts' bytes."""
    plan, position, read = ledger.plan, 0, 0.0
    kv, unchosen = plan.conversation(tokens), 1 - plan.shape.top_k / plan.catalog.shape[1]
    chunks = [Chunk(count) for count in plan.chunks(0, tokens)]
    starts = list(itertools.accumulate((chunk.tokens for chunk in chunks), initial=0))
    while left := chunks[starts.index(position) :]:
        ahead = (tokens - position) * plan.shape.token_bytes
        loan = lend(plan, ledger.room(kv), kv, position, left, ahead)
        length = loan.tokens if loan else left[0].tokens
        lent = max(0, loan.nbytes - loan.unfilled - plan.workspace) if loan else 0
        read += (1 - plan.fraction(ledger.slots(kv + lent))) * (1 - unchosen**length)
        position += length
    return read


def first_token(ledger: Ledger, tokens: int, reads: float, batched: float) -> float | None:
    """Seconds for a prompt of which nothing is cached, with warm slots. None if it doesn't fit."""
    plan, s = ledger.plan, ledger.plan.shape
    if not plan.fits or tokens >= plan.context:
        return None
    catalog, read = plan.catalog, prompt_reads(ledger, tokens) * plan.catalog.expert_bytes
    # Prefill looks the embedding up and skips the output head. Attention is counted as weights are:
    # a key and a value of the hidden size for each token that it looks back on.
    trunk = max(0, catalog.trunk_bytes - 2 * s.vocabulary * s.hidden * WEIGHT_BYTES)
    active = s.top_k * sum(layer.layout.nbytes for layer in catalog.layers)
    seen = sum(min(layer.window or tokens, tokens / 2) for layer in s.cache)
    return tokens * (trunk + active + 2 * seen * s.hidden * WEIGHT_BYTES) / batched + read / reads
