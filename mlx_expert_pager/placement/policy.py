"""What each expert is worth keeping, and so which are evicted and which are prefetched."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

# Reuse has no one time scale, and a single half-life loses to plain LRU when there is no profile.
HALF_LIVES = np.array([[2], [16]])  # Tokens.
DECAYS = 0.5 ** (1 / HALF_LIVES)
FRESH = float((1 - DECAYS).sum())  # What a use is worth at first.
PASSED = float(DECAYS.min())
EVIDENCE_DECAY = 0.5 ** (1 / 4)
PROFILE_SHARE = 0.75
TRUST = 8.0  # The evidence that the classifier's word is worth: that of a few tokens.
MAX_PREFETCH = 32  # Experts a token.
# A prefetch costs a read for certain, so it must beat its victim by a use in the long run.
MARGIN = float(1 - DECAYS.max())


Holding = tuple[np.ndarray, np.ndarray]  # A pool's members, and the key in each of its slots.


class ScoreUpdate(NamedTuple):
    """What a gate does to the scores once the ids are known: see native/pager/scores.h."""

    decay: float
    gains: list[float]


class Lru:
    """Plain least-recently-used. `score` is only ever changed in place."""

    prior: np.ndarray | None = None
    affinity: np.ndarray | None = None

    def __init__(self, layers: int, experts: int):
        self.score = np.zeros(layers * experts + 1)
        self.score[-1] = -1  # An empty slot.
        self.task: str | None = None
        self._experts, self._clock, self._counting = experts, 0, True

    def begin(self, replies: int) -> None:
        """The tokens of the pass that begins are of so many replies, one reply after another."""

    def keys(self, layer: int, ids: np.ndarray) -> np.ndarray:
        """Of a layer's experts, from the router's ids."""
        return np.add(ids, layer * self._experts, dtype=np.int64)

    def used(self, keys: np.ndarray) -> None:
        """One layer's choices, `[tokens, top_k]`."""
        if self._counting:
            self._count(keys)

    def _count(self, keys: np.ndarray) -> None:
        self.score[keys.ravel()] = self.update(*keys.shape).gains

    def update(self, tokens: int, top_k: int) -> ScoreUpdate:
        """With `record`, it is `used` in two halves: one before the choices are known."""
        first, self._clock = self._clock + 1, self._clock + tokens * top_k
        return ScoreUpdate(1, list(range(first, self._clock + 1)))

    def record(self, keys: np.ndarray) -> None:
        pass

    @contextmanager
    def sparing(self, needed: Mapping[int, Collection[int]]) -> Iterator[None]:
        """For a stretch, which has `needed` for the layer that it is computing and then the next.
        In here, finished layers give up their slots first, then those still to come, and `needed`
        last. Uses are not counted."""
        plain = self.score.copy()
        tiers = np.zeros(len(plain) - 1).reshape(-1, self._experts)
        tiers[min(needed, default=len(tiers)) :] = 1
        for tier, (layer, experts) in zip((3, 2), needed.items()):
            tiers[layer, list(experts)] = tier
        try:
            self._counting = False
            self.score[:-1] += tiers.ravel() * (np.ptp(plain) + 1)
            yield
        finally:
            self.score[:], self._counting = plain, True

    def tick(self, tokens: int) -> np.ndarray | None:
        """End a forward pass; returns its uses of each key, if the policy counts them."""
        return None

    def set_profiles(self, rates: dict[str, np.ndarray]) -> None:
        pass

    def expect(self, task: str | None, fixed: bool = False) -> None:
        pass

    def wanted(self, pools: list[Holding], limit: int, idle: bool = False) -> list[int]:
        """Keys to prefetch, best first."""
        return []


class TaskPolicy(Lru):
    """Recent use, plus how often the task at hand uses the expert. The routing tells the task.

    One more hypothesis stands beside the profiles: that all experts are equally likely. It wins
    when none of them fits, which is why a wrong profile does no harm.
    """

    def __init__(self, layers: int, experts: int):
        super().__init__(layers, experts)
        self._size = layers * experts
        self.prior = np.zeros((layers, experts), np.float32)
        self.affinity = np.tile(np.eye(experts, dtype=np.float32), (layers, 1, 1))
        self._recent = np.zeros((len(DECAYS), self._size))
        self._steps: list[np.ndarray] = []
        self._replies = 1  # Of the pass that is running.
        self._tasks: list[str] = []
        self._evidence = np.zeros(1)
        self._fixed: str | None = None
        self.set_profiles({})

    def set_profiles(self, rates: dict[str, np.ndarray]) -> None:
        evidence = dict(zip(self._tasks, self._evidence))
        self._tasks = list(rates)
        self._rates = np.array([r.ravel() for r in rates.values()]).reshape(-1, self._size)
        even = self._rates.mean(axis=1, keepdims=True) + 1e-9
        self._odds = np.log(0.9 * self._rates / even + 0.1)  # Smoothed: unseen is not impossible.
        self._evidence = np.array([evidence.get(task, 0.0) for task in self._tasks] + [0.0])
        self._revalue()

    def expect(self, task: str | None, fixed: bool = False) -> None:
        """Believe `task` until the routing says otherwise or, if `fixed`, whatever it says."""
        self._fixed = task if fixed else None
        if task in self._tasks:
            self._evidence[:] = -TRUST
            self._evidence[self._tasks.index(task)] = 0
        self._revalue()

    def begin(self, replies: int) -> None:
        self._replies = replies

    def update(self, tokens: int, top_k: int) -> ScoreUpdate:
        return _update(tokens, top_k, self._replies)

    def record(self, keys: np.ndarray) -> None:
        self._steps.append(keys)

    def _count(self, keys: np.ndarray) -> None:
        self.record(keys)
        # A layer that has just run is the furthest from running again, so it gives up slots first.
        first = keys.item(0) - keys.item(0) % self._experts
        self.score[first : first + self._experts] *= PASSED
        if len(keys) == 1:
            self.score[keys] += FRESH
        else:
            # Valued now by what is left of each use when the prompt ends, so that the experts
            # that pass through early are the first to make room for the rest.
            np.add.at(self.score, keys, _left(len(keys), self._replies).sum(axis=0)[:, None])

    def tick(self, tokens: int) -> np.ndarray | None:
        steps, self._steps = [step for step in self._steps if len(step) == tokens], []
        replies, self._replies = self._replies, 1
        if not steps:
            return None
        keys, ages = np.concatenate(steps, axis=1), _ages(tokens, replies)
        self._recent *= DECAYS ** (tokens / replies)
        for recent, left in zip(self._recent, _left(tokens, replies)):
            np.add.at(recent, keys, left[:, None])
        if self._tasks:
            # Layers choose alike, so a token counts as one layer's worth of evidence.
            last, weights = keys[-32:], EVIDENCE_DECAY ** ages[-32:] / (len(steps) * replies)
            self._evidence *= EVIDENCE_DECAY ** (tokens / replies)
            self._evidence[:-1] += self._odds[:, last].sum(axis=2) @ weights
        self._revalue()
        return np.bincount(keys.ravel(), minlength=self._size)

    def wanted(self, pools: list[Holding], limit: int, idle: bool = False) -> list[int]:
        if self.task is None and not idle:
            return []
        found: list[tuple[float, int]] = []
        for members, key_in in pools:
            if len(key_in) == len(members):
                continue
            outside = self.score.copy()
            outside[key_in] = -1
            gains = outside[members]
            # While nothing waits, an empty slot is worth filling with any expert that is in use.
            held = np.maximum(self.score[key_in], -MARGIN if idle else 0)
            if gains.max() <= held.min() + MARGIN:
                continue
            best = np.argsort(-gains)[: min(limit, len(key_in) - 1)]
            gains = gains[best] - np.sort(held)[: len(best)]
            pays = gains > MARGIN
            found += zip(gains[pays].tolist(), members[best[pays]].tolist())
        return [key for _, key in sorted(found, reverse=True)[:limit]]

    def _revalue(self) -> None:
        self.score[:-1] = self._recent.sum(axis=0)
        self.task = None
        if self._tasks:
            belief = np.exp(self._evidence - self._evidence.max())
            if self._fixed in self._tasks:
                belief = np.array([float(task == self._fixed) for task in [*self._tasks, ""]])
            self.task = [*self._tasks, None][int(belief.argmax())]
            # A profile that fits takes over most of the long memory's part.
            belief = PROFILE_SHARE * belief[:-1] / belief.sum()
            self.score[:-1] += belief @ self._rates - belief.sum() * self._recent[-1]


@cache
def _update(tokens: int, top_k: int, replies: int) -> ScoreUpdate:
    return ScoreUpdate(PASSED, np.repeat(_left(tokens, replies).sum(axis=0), top_k).tolist())


def _left(tokens: int, replies: int) -> np.ndarray:
    """What remains of each token's use after the pass, at each time scale."""
    return (1 - DECAYS) * DECAYS ** _ages(tokens, replies) / replies


def _ages(tokens: int, replies: int) -> np.ndarray:
    """Each reply has its own time. On one clock, a batch would forget too fast, and would favour
    its last row."""
    return np.arange(tokens)[::-1] % -(-tokens // replies)
