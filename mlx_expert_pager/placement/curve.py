"""How misses fall as slots grow, on real routing: for forecasts and for synthetic routing.

Measured with `mep simulate` on the routing of Qwen3-30B-A3B that Shriniwas Ramesh Suram published
(docs/performance.md names the data).
"""

import numpy as np

from .simulation import Trace

RESIDENT = (
    0,
    8 / 128,
    16 / 128,
    24 / 128,
    32 / 128,
    42 / 128,
    64 / 128,
    76 / 128,
    96 / 128,
    115 / 128,
    1,
)
LRU_MISSES = (1, 0.556, 0.396, 0.286, 0.211, 0.145, 0.064, 0.0425, 0.021, 0.010, 0)
PROFILED_MISSES = (1, 0.554, 0.363, 0.264, 0.192, 0.125, 0.046, 0.028, 0.013, 0.007, 0)


def miss_rate(resident: float, profiled: bool) -> float:
    return float(np.interp(resident, RESIDENT, PROFILED_MISSES if profiled else LRU_MISSES))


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
