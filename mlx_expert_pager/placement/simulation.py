"""Replaying routing through the runtime's own tables and policies, and through the optimum."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shard_tools.formats.counts import Weights

from .groups import LAYERS_PER_POOL, arrange, share
from .policy import LearnedPolicy, Lru
from .predictor import Predictor
from .slots import SlotTable

TURN = 128  # Tokens of one trace that are learned from before the next trace has its turn.


@dataclass(frozen=True)
class Trace:
    experts: np.ndarray  # [layers, tokens, top_k]
    num_experts: int

    def by_token(self) -> np.ndarray:
        """Keys, `[tokens, layers, top_k]`, in the order of use."""
        first = np.arange(len(self.experts)) * self.num_experts
        return self.experts.transpose(1, 0, 2).astype(np.int64) + first[:, None]

    def uses(self) -> np.ndarray:
        shape = (len(self.experts), self.num_experts)
        return np.bincount(self.by_token().ravel(), minlength=math.prod(shape)).reshape(shape)

    @property
    def tokens(self) -> int:
        return self.experts.shape[1]


@dataclass(frozen=True)
class Outcome:
    miss_rate: float
    reads_per_token: float


def joined(traces: list[Trace]) -> Trace:
    return Trace(np.concatenate([t.experts for t in traces], axis=1), traces[0].num_experts)


def slots_per_layer(fraction: float, experts: int) -> int:
    # The nudge keeps 0.29 × 100 from coming out as 28.
    return math.floor(fraction * experts + 1e-9)


def replay(trace: Trace, fraction: float, policy: Lru, layers_per_pool: int) -> Outcome:
    layers, tokens, top_k = trace.experts.shape
    groups = arrange(np.zeros((layers, trace.num_experts), int), top_k, layers_per_pool)
    total = slots_per_layer(fraction, trace.num_experts) * layers
    slots = share(groups, [1] * len(groups), total)
    tables = [SlotTable(group.members, n, trace.num_experts) for group, n in zip(groups, slots)]
    table_of = {int(key): table for table in tables for key in table.members}
    misses = 0
    for token in trace.by_token():
        for keys in token:
            wanted = keys.tolist()
            table = table_of[wanted[0]]
            policy.used(keys[None])
            if missing := [key for key in dict.fromkeys(wanted) if key not in table.slot_of]:
                hits = [table.slot_of[key] for key in wanted if key in table.slot_of]
                table.claim(missing, policy.score, hits)
                table.loading.clear()
                misses += len(missing)
        policy.tick(1)
    # The policies prefetch only while a model is idle, so every read here is a miss.
    return Outcome(misses / trace.experts.size, misses / tokens)


def learned(traces: Sequence[Trace]) -> Weights | None:
    """The weights that these traces teach. They take turns, as calibration's tasks do, so that the
    last doesn't push out the others."""
    if not traces:
        return None
    layers, _, top_k = traces[0].experts.shape
    predictor = Predictor(layers, traces[0].num_experts, top_k)
    for start in range(0, max(trace.tokens for trace in traces), TURN):
        for trace in traces:
            keys = Trace(trace.experts[:, start : start + TURN], trace.num_experts).by_token()
            predictor.study(keys.reshape(len(keys), layers * top_k))
    return predictor.weights


def mep(trace: Trace, fraction: float, weights: Weights | None = None) -> Outcome:
    layers, _, top_k = trace.experts.shape
    policy = LearnedPolicy(layers, trace.num_experts, top_k)
    if weights:
        policy.predictor.take(weights)
    return replay(trace, fraction, policy, LAYERS_PER_POOL)


def lru(trace: Trace, fraction: float) -> Outcome:
    return replay(trace, fraction, Lru(len(trace.experts), trace.num_experts), 1)


def optimal(trace: Trace, fraction: float) -> Outcome:
    """Belady's rule over slots that all layers share: evict what is needed furthest ahead."""
    keys = trace.by_token().ravel().tolist()
    slots = slots_per_layer(fraction, trace.num_experts) * len(trace.experts)
    following, seen = [0] * len(keys), dict[int, int]()
    for index in reversed(range(len(keys))):
        following[index] = seen.get(keys[index], len(keys))
        seen[keys[index]] = index
    due: dict[int, int] = {}
    furthest: list[tuple[int, int]] = []
    misses = 0
    for key, again in zip(keys, following):
        misses += key not in due
        while key not in due and len(due) >= slots:
            when, victim = heapq.heappop(furthest)
            if due.get(victim) == -when:
                del due[victim]
        due[key] = again
        heapq.heappush(furthest, (-again, key))
    return Outcome(misses / len(keys), misses / trace.tokens)
