"""How misses fall as slots grow, on real routing: for forecasts and for synthetic routing.

Measured with `mep simulate` on the routing of Qwen3-30B-A3B that Shriniwas Ramesh Suram published
(docs/profiles.md names the data). What guesses and a bias do was counted on real Granite.
"""

import numpy as np

from .simulation import Trace

RESIDENT = np.array([0, 8, 16, 24, 32, 42, 64, 76, 96, 115, 128]) / 128
LRU_MISSES = (1, 0.556, 0.396, 0.286, 0.211, 0.145, 0.064, 0.0425, 0.021, 0.010, 0)
PROFILED_MISSES = (1, 0.554, 0.363, 0.264, 0.192, 0.125, 0.046, 0.028, 0.013, 0.007, 0)
READS_FOR_A_MISS = 1.17  # With lookahead's wrong guesses.
BIASES, LEFT_BY_BIAS = (0, 0.35, 0.7, 1, 2), (1, 0.75, 0.56, 0.44, 0.33)


def miss_rate(resident: float, profiled: bool) -> float:
    return float(np.interp(resident, RESIDENT, PROFILED_MISSES if profiled else LRU_MISSES))


def left_by_bias(strength: float) -> float:
    """The share of exact routing's misses that remain with this `router_bias`."""
    return float(np.interp(strength, BIASES, LEFT_BY_BIAS))


def synthetic(layers: int, experts: int, top_k: int, tokens: int) -> Trace:
    """Routing on which LRU misses about as it does on the real one. It has no tasks."""
    random = np.random.default_rng(0)
    # An expert at this depth of the recency stack is a miss with fewer slots than that.
    odds = -np.diff(np.interp(np.arange(experts + 1) / experts, RESIDENT, LRU_MISSES))
    stacks = np.array([random.permutation(experts) for _ in range(layers)])
    chosen = np.empty((layers, tokens, top_k), np.int16)
    for token in range(tokens):
        # Evenly spaced points pick distinct depths with just these odds.
        points = (random.random((layers, 1)) + np.arange(top_k)) / top_k
        depths = np.searchsorted(np.cumsum(odds), points).clip(max=experts - 1)
        depths = np.maximum.accumulate(depths - np.arange(top_k), axis=1) + np.arange(top_k)
        picked = np.zeros(stacks.shape, bool)
        np.put_along_axis(picked, depths.clip(max=experts - 1), True, axis=1)
        stacks = np.take_along_axis(stacks, np.argsort(~picked, axis=1, kind="stable"), axis=1)
        chosen[:, token] = stacks[:, :top_k]
    return Trace(chosen, experts)
