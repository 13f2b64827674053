"""Predicting which experts will be used again soon, by a logistic regression for each layer:

    logit(e) = prior(e) + Σ recent(j) × affinity(j, e)

`recent` is the layer's routing over the last token or two, so `affinity` learns which experts
follow which. The prior is a learned bias plus the expert's own use over longer times.
docs/profiles.md says how the constants were chosen.
"""

from collections import deque

import numpy as np

from shard_tools.formats.counts import Weights

RECENT_DECAY = 0.25  # For each token.
HISTORY_DECAYS = 0.5 ** (1 / np.array([3, 32]))  # Half-lives, in tokens.
HISTORY_WEIGHTS = np.array([0.135, 0.225], np.float32)  # Of the logarithm of each rate of use.
FIRST_BIAS, FIRST_SELF_AFFINITY = -0.9, 1.5  # Before any training.
POPULARITY_WEIGHT = 0.15  # In a bias that is made from counts alone.
TARGET_DECAY = 0.5 ** (1 / 3)  # The target halves for every three tokens until the next use.
LEARNING_RATE = 0.16  # Divided by top_k, which the input's squared length grows with.
BIAS_RATE = 0.25  # As a share of that.
BLOCK = 16  # Tokens in a gradient step. As many again must follow, to give their targets.
MAX_BACKLOG = 2048  # Tokens. Of a longer prompt, only the end is learned from.


def moving_average(decay: float, tokens: int) -> np.ndarray:
    """`[tokens, 1 + tokens]`. Times the old average and then each token's value, it gives the
    average after each token."""
    ages = np.arange(1, tokens + 1)[:, None] - np.arange(tokens + 1)
    matrix = np.tril(decay ** np.abs(ages), 1)
    matrix[:, 1:] *= 1 - decay
    return matrix.astype(np.float32)


_AVERAGES = np.array([moving_average(decay, BLOCK) for decay in (RECENT_DECAY, *HISTORY_DECAYS)])


class Predictor:
    """Owns the weights, and the routing that they have yet to learn from. It trains a few layers at
    a time, so that no token waits for a whole step. One thread at a time may use it."""

    def __init__(self, layers: int, experts: int, top_k: int):
        affinity = np.zeros((layers, experts, experts), np.float32)
        self.weights = Weights(affinity, np.zeros((layers, experts), np.float32))
        self._top_k, self._mean_use = top_k, top_k / experts
        self._backlog: deque[np.ndarray] = deque(maxlen=MAX_BACKLOG)  # Each token's keys.
        self._uses = np.zeros((2 * BLOCK, layers, experts), bool)  # Of the step in progress.
        self._next_layer = layers  # Of that step.
        # The recent routing and the history, as they were before that step's first token.
        self._averages = np.full((len(_AVERAGES), layers, experts), self._mean_use, np.float32)
        self.reset()

    def reset(self, popularity: np.ndarray | None = None) -> None:
        """Start from nothing, or from the share of tokens that use each expert."""
        affinity, bias = self.weights
        affinity[:] = FIRST_SELF_AFFINITY * np.eye(affinity.shape[1], dtype=np.float32)
        bias[:] = FIRST_BIAS
        if popularity is not None:
            bias += POPULARITY_WEIGHT * (self._log(popularity) - self._log(self._mean_use))

    def untrained(self) -> "Predictor":
        """Another, for the same model."""
        layers, experts = self.weights.bias.shape
        return Predictor(layers, experts, self._top_k)

    def take(self, weights: Weights) -> None:
        for ours, theirs in zip(self.weights, weights):
            ours[:] = theirs

    def prior(self, history: np.ndarray, layers: int | slice = slice(None)) -> np.ndarray:
        """`history` has these layers' rates of use, for each of `HISTORY_DECAYS`."""
        return self._own_use(history) + self.weights.bias[layers]

    def untrained_prior(self, history: np.ndarray) -> np.ndarray:
        """It ranks experts by their history alone."""
        return self._own_use(history) + FIRST_BIAS

    def _own_use(self, history: np.ndarray) -> np.ndarray:
        return np.einsum("h,h...->...", HISTORY_WEIGHTS, self._log(history))

    def add(self, keys: np.ndarray) -> None:
        """Routing to learn from, `[tokens, uses]`: one sequence's, in order."""
        self._backlog.extend(keys[-MAX_BACKLOG:].astype(np.min_scalar_type(self._uses[0].size)))

    def train(self) -> bool:
        """About one token's share of the work. False if there was none to do."""
        layers = self._uses.shape[1]
        if self._next_layer >= layers:
            if len(self._backlog) < len(self._uses):
                return False
            self._uses[:] = False
            for uses, keys in zip(self._uses, self._backlog):
                uses.put(keys, True)
            for _ in range(BLOCK):
                self._backlog.popleft()
            self._next_layer = 0
        # One more than an even share, so that a prompt's backlog shrinks during its reply.
        first = self._next_layer
        self._next_layer += layers // BLOCK + 1
        self._step(slice(first, self._next_layer))
        return True

    def catch_up(self) -> None:
        while self.train():
            pass

    def study(self, keys: np.ndarray) -> None:
        """Learn from all of this routing now, however long it is."""
        for start in range(0, len(keys), BLOCK):
            self.add(keys[start : start + BLOCK])
            self.catch_up()

    def _step(self, layers: slice) -> None:
        """Gradient descent on the cross-entropy."""
        uses = self._uses[:, layers].astype(np.float32)
        affinity, bias = (array[layers] for array in self.weights)
        before = self._averages[:, layers]
        after = _product(_AVERAGES[..., 1:], uses[:BLOCK].reshape(BLOCK, -1))
        after += _AVERAGES[..., :1] * before.reshape(len(before), 1, -1)
        after = after.reshape(len(before), BLOCK, *bias.shape)
        # A token's prior is worked out before the token is routed.
        history = np.concatenate([before[1:, None], after[1:, :-1]], axis=1)
        self._averages[:, layers] = flushed(after[:, -1])

        recent = after[0].swapaxes(0, 1)  # [layers, tokens, experts]
        logits = self.prior(history, layers).swapaxes(0, 1) + _product(recent, affinity)
        errors = 0.5 + 0.5 * np.tanh(logits / 2) - _targets(uses).swapaxes(0, 1)
        # A layer with a slot for every expert doesn't report its routing.
        reported = uses.max(axis=2).min(axis=0)
        errors *= LEARNING_RATE / self._top_k * reported[:, None, None]
        affinity -= _product((recent - self._mean_use).swapaxes(1, 2), errors)
        bias -= BIAS_RATE * errors.sum(axis=1)

    def _log(self, rates: np.ndarray | float) -> np.ndarray:
        """Smoothed, since an expert that has not been used may yet be."""
        return np.log(rates + self._mean_use / 4)


def predictor_bytes(layers: int, experts: int, top_k: int) -> int:
    """The weights, the backlog, and a step's routing and temporary arrays."""
    return 4 * layers * experts * (experts + 32) + MAX_BACKLOG * (2 * layers * top_k + 128)


def flushed(averages: np.ndarray) -> np.ndarray:
    """Left to decay, they would become subnormal numbers, which are very slow to compute with."""
    return np.maximum(averages, 1e-12)


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In strips. OpenBLAS gives a larger one to threads, which then spin on the model's cores."""
    width = max(1, 2**18 // (a.shape[-2] * a.shape[-1]))
    strips = [a @ b[..., start : start + width] for start in range(0, b.shape[-1], width)]
    return np.concatenate(strips, axis=-1)


def _targets(uses: np.ndarray) -> np.ndarray:
    """For each token of the block: 1 for the experts that the next token uses, and less for those
    that are used later."""
    soon = uses[1:].copy()
    for token in reversed(range(len(soon) - 1)):
        np.maximum(soon[token], TARGET_DECAY * soon[token + 1], out=soon[token])
    return soon[:BLOCK]
