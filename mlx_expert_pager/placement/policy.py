"""Each expert's score, which decides what is evicted and what is prefetched.

An expert's key is layer × experts + expert.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .predictor import HISTORY_DECAYS, RECENT_DECAY, Predictor, flushed, predictor_bytes
from .slots import EMPTY

MAX_PREFETCH = 32  # Background reads at a time.
# A prefetch costs a read for certain, so the task must use the expert about twice as often as the
# one that it evicts.
PREFETCH_MARGIN = 0.25
LONGEST_STEP = 16  # Tokens. A longer pass reads a prompt.

Holding = tuple[np.ndarray, np.ndarray]  # A pool's members, and the key in each of its slots.


class ScoreUpdate(NamedTuple):
    """What a gate needs to update its layer's scores as `used` would, once the ids are known."""

    decay: float  # How much of the layer's old scores remains.
    gains: list[float]  # The weight of each use.


class Lru:
    """Plain least-recently-used. The core reads its arrays in place, so none is ever replaced."""

    prior: np.ndarray | None = None
    affinity: np.ndarray | None = None

    def __init__(self, layers: int, experts: int):
        self.score = np.zeros(layers * experts + 1)
        self.score[EMPTY] = -np.inf
        self._experts, self._clock, self._counting = experts, 0, True
        self._known = np.zeros(layers * experts, bool)  # Used, or in the profile.
        self._routing: list[np.ndarray] = []  # Each layer's keys, in the pass that is running.
        self._replies = 1

    def begin(self, replies: int) -> None:
        """The tokens of the pass that begins are of so many replies, one reply after another."""
        self._replies = replies

    def keys(self, layer: int, ids: np.ndarray) -> np.ndarray:
        """Of a layer's experts, from the router's ids."""
        return np.add(ids, layer * self._experts, dtype=np.int64)

    def used(self, keys: np.ndarray) -> None:
        """One layer's choices, `[tokens, top_k]`. With a gate, call `update` and `record`."""
        if self._counting:
            self._apply(keys, self.update(*keys.shape))
            self.record(keys)

    def update(self, tokens: int, top_k: int) -> ScoreUpdate:
        first, self._clock = self._clock + 1, self._clock + tokens * top_k
        return ScoreUpdate(1, list(range(first, self._clock + 1)))

    def _apply(self, keys: np.ndarray, update: ScoreUpdate) -> None:
        self.score[keys.ravel()] = update.gains

    def record(self, keys: np.ndarray) -> None:
        self._routing.append(keys)
        self._known[keys] = True

    def tick(self, tokens: int, learn: bool = True) -> np.ndarray | None:
        """End a pass of so many tokens, or with 0 drop it. Returns its keys, `[tokens, uses]`."""
        routing, self._routing = [keys for keys in self._routing if len(keys) == tokens], []
        replies, self._replies = self._replies, 1
        if not routing:
            return None
        keys = np.concatenate(routing, axis=1)
        self._pass_ended(keys, replies, learn)
        return keys

    def _pass_ended(self, keys: np.ndarray, replies: int, learn: bool) -> None:
        pass

    @contextmanager
    def sparing(self, needed: Mapping[int, Collection[int]]) -> Iterator[None]:
        """For layer-wise prefill. `needed` has the experts of the layer being computed, and then
        those of the next. In here, finished layers give up their slots first, then the layers still
        to come, and `needed` last. Uses are not counted."""
        plain = self.score[:-1].copy()
        tiers = np.zeros(len(plain)).reshape(-1, self._experts)
        tiers[min(needed, default=len(tiers)) :] = 1
        for tier, (layer, experts) in zip((3, 2), needed.items()):
            tiers[layer, list(experts)] = tier
        try:
            self._counting = False
            self.score[:-1] += tiers.ravel() * (np.ptp(plain) + 1)
            yield
        finally:
            self.score[:-1], self._counting = plain, True

    def wanted(self, pools: list[Holding], limit: int) -> list[int]:
        """Keys to prefetch while the model is idle, best first: those that fill an empty slot."""
        return self._better_than_held(pools, limit, np.inf)

    def forget(self) -> None:
        """Want none of the experts that have been used so far."""
        self._known[:] = False

    def _better_than_held(self, pools: list[Holding], limit: int, margin: float) -> list[int]:
        found: list[np.ndarray] = [np.zeros(0, int)]
        for members, key_in in pools:
            absent = np.setdiff1d(members[self._known[members]], key_in)
            best = absent[np.argsort(-self.score[absent])][: min(limit, len(key_in))]
            victims = np.sort(self.score[key_in])[: len(best)]
            found.append(best[self.score[best] - victims >= margin])
        keys = np.concatenate(found)
        return keys[np.argsort(-self.score[keys])][:limit].tolist()


class LearnedPolicy(Lru):
    """The score is the Predictor's logit that an expert will be used soon.

    A layer's scores follow each of its tokens at once, at the cost of adding one row of `affinity`
    for each use. The `prior` that they decay towards moves slowly, and is renewed after each pass.
    """

    prior: np.ndarray
    affinity: np.ndarray

    def __init__(self, layers: int, experts: int, top_k: int):
        super().__init__(layers, experts)
        self.predictor = Predictor(layers, experts, top_k)
        self.affinity = self.predictor.weights.affinity
        self._history = np.zeros((len(HISTORY_DECAYS), layers, experts), np.float32)
        self.prior = self.predictor.prior(self._history)
        self._rows = self.score[:-1].reshape(layers, experts)
        self._rows[:] = self.prior
        self._expected: np.ndarray | None = None

    def expect(self, rates: np.ndarray | None) -> None:
        """The next prompt is of another task, whose tokens use each expert at these rates. They
        take the place of the history if there is time to prefetch before that prompt."""
        self._expected = rates

    def wanted(self, pools: list[Holding], limit: int) -> list[int]:
        if self._expected is None:
            return super().wanted(pools, limit)
        self._history[:] = self._expected
        self._known |= self._expected.ravel() > 0
        self.prior[:] = self.predictor.prior(self._history)
        self._rows[:] = self.predictor.untrained_prior(self._history)
        return self._better_than_held(pools, limit, PREFETCH_MARGIN)

    def update(self, tokens: int, top_k: int) -> ScoreUpdate:
        return _update(tokens, top_k, self._replies)

    def used(self, keys: np.ndarray) -> None:
        if len(keys) <= LONGEST_STEP or not self._counting:
            return super().used(keys)
        # A prompt says far more than the old prior does about what its layer should keep.
        layer, ids = keys.item(0) // self._experts, keys % self._experts
        history = _advanced(self._history[:, layer], ids, self._replies)
        recent = _uses(RECENT_DECAY, ids, self._replies, self._experts).astype(np.float32)
        self._rows[layer] = self.predictor.prior(history, layer) + recent @ self.affinity[layer]
        self.record(keys)

    def _apply(self, keys: np.ndarray, update: ScoreUpdate) -> None:
        layer = keys.item(0) // self._experts
        row = self._rows[layer]
        row *= update.decay
        row += (1 - update.decay) * self.prior[layer].astype(float)
        row += np.dot(update.gains, self.affinity.reshape(-1, self._experts)[keys.ravel()])

    def _pass_ended(self, keys: np.ndarray, replies: int, learn: bool) -> None:
        self._expected = None
        history = self._history.reshape(len(HISTORY_DECAYS), -1)
        history[:] = _advanced(history, keys, replies)
        if learn:
            self.predictor.add(keys[: len(keys) // replies])  # Of a batch, the first reply.
            self.predictor.train()
        self.prior[:] = self.predictor.prior(self._history)


def new_policy(name: str, layers: int, experts: int, top_k: int) -> Lru:
    return Lru(layers, experts) if name == "lru" else LearnedPolicy(layers, experts, top_k)


def policy_bytes(name: str, layers: int, experts: int, top_k: int) -> int:
    return 0 if name == "lru" else predictor_bytes(layers, experts, top_k)


@lru_cache(maxsize=64)
def _update(tokens: int, top_k: int, replies: int) -> ScoreUpdate:
    gains = np.repeat(_weights(RECENT_DECAY, tokens, replies), top_k)
    return ScoreUpdate(RECENT_DECAY ** (tokens / replies), gains.tolist())


def _advanced(history: np.ndarray, keys: np.ndarray, replies: int) -> np.ndarray:
    """The rates of use after a pass that used `keys`."""
    after = [
        decay ** (len(keys) / replies) * old + _uses(decay, keys, replies, len(old))
        for old, decay in zip(history, HISTORY_DECAYS.tolist())
    ]
    return flushed(np.array(after, np.float32))


def _uses(decay: float, keys: np.ndarray, replies: int, size: int) -> np.ndarray:
    """What a pass adds to each key's moving average."""
    weights = np.repeat(_weights(decay, len(keys), replies), keys.shape[1])
    return np.bincount(keys.ravel(), weights, size)


def _weights(decay: float, tokens: int, replies: int) -> np.ndarray:
    """Each token's weight in a moving average, after its pass. A token ages only by the later
    tokens of its own reply. Otherwise a batch would forget too fast, and favour its last row."""
    ages = np.arange(tokens)[::-1] % -(-tokens // replies)
    return (1 - decay) * decay**ages / replies
