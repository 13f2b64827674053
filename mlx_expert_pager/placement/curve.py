"""How misses fall as slots grow, on real routing: for forecasts and for synthetic routing.

Measured with `mep simulate`, on the routing that docs/profiles.md credits. What guesses and a bias
do was counted on real Granite.
"""

import numpy as np

from .simulation import Trace

# The share of uses that miss, by the share of experts with slots. This is LRU on Qwen3-30B-A3B.
_QWEN_SLOTS = np.array([0, 8, 16, 24, 32, 42, 64, 76, 96, 115, 128]) / 128
_QWEN_LRU = (1, 0.556, 0.396, 0.286, 0.211, 0.145, 0.064, 0.0425, 0.021, 0.010, 0)
# And this is the learned score, by the share of a layer's experts that a token uses.
_LEARNED = {
    8 / 128: (_QWEN_SLOTS, (1, 0.525, 0.337, 0.237, 0.169, 0.111, 0.045, 0.029, 0.016, 0.009, 0)),
    4 / 32: (  # gpt-oss-20b
        np.array([0, 4, 6, 8, 10, 12, 16, 20, 24, 28, 32]) / 32,
        (1, 0.538, 0.398, 0.297, 0.219, 0.159, 0.082, 0.038, 0.017, 0.008, 0),
    ),
    8 / 32: (  # Granite 1B
        np.array([0, 8, 10, 12, 16, 20, 24, 28, 32]) / 32,
        (1, 0.514, 0.414, 0.328, 0.197, 0.107, 0.048, 0.015, 0),
    ),
}
READS_FOR_A_MISS = 1.17  # With lookahead's wrong guesses.
_BIASES, _LEFT_BY_BIAS = (0, 0.45, 0.75, 1, 2), (1, 0.69, 0.56, 0.47, 0.38)


def miss_rate(resident: float, used: float) -> float:
    """On the routing that is most like that of a model whose tokens use this share of experts."""
    nearest = min(_LEARNED, key=lambda share: abs(np.log(share / used)))
    return float(np.interp(resident, *_LEARNED[nearest]))


def left_by_bias(strength: float) -> float:
    """The share of exact routing's misses that remain with this `router_bias`."""
    return float(np.interp(strength, _BIASES, _LEFT_BY_BIAS))


def synthetic(layers: int, experts: int, top_k: int, tokens: int) -> Trace:
    """Routing on which LRU misses about as it does on the real one. It has no tasks."""
    random = np.random.default_rng(0)
    # An expert at this depth of the recency stack is a miss with fewer slots than that.
    odds = -np.diff(np.interp(np.arange(experts + 1) / experts, _QWEN_SLOTS, _QWEN_LRU))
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
