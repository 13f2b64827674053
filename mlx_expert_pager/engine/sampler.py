"""Choosing a token. Each request has its own random state, so a seed holds on any thread."""

import secrets

import mlx.core as mx

from shard_tools import mlxlm

from ..chat.grammar import Constraint
from ..chat.request import Request
from .logprobs import Measured, measure

PENALTY_WINDOW = 64


class Sampler:
    """Owns one sequence's random key and grammar. Only the engine's thread uses it."""

    def __init__(self, request: Request, constraint: Constraint | None):
        self._request, self._constraint = request, constraint
        self.may_force_token = False  # While it is set, no token is chosen ahead.
        self._forced: list[int] = []
        self.measured: dict[int, Measured] = {}  # Log probabilities, by their token's position.
        biases = request.logit_bias
        self._bias = (mx.array(list(biases)), mx.array(list(biases.values()))) if biases else None
        self.key = mx.random.key(
            secrets.randbits(64) if request.seed is None else request.seed % 2**64
        )
        penalises = request.repetition_penalty != 1
        self._penalties = mlxlm.sample_utils.make_logits_processors(
            repetition_penalty=request.repetition_penalty if penalises else None,
            repetition_context_size=PENALTY_WINDOW,
            presence_penalty=request.presence_penalty,
            presence_context_size=PENALTY_WINDOW,
            frequency_penalty=request.frequency_penalty,
            frequency_context_size=PENALTY_WINDOW,
        )

    @property
    def constrained(self) -> bool:
        """Whether each token must be accepted before the next is chosen."""
        return bool(self._constraint or self.may_force_token or self._forced)

    @property
    def needs_history(self) -> bool:
        return bool(self._penalties or self.constrained) or self._request.logprobs is not None

    @property
    def forcing(self) -> bool:
        return bool(self._forced)

    def force(self, tokens: list[int]) -> None:
        """These come next, whatever the model would choose."""
        self._forced = list(tokens)

    def accept(self, token: int) -> bool:
        """Returns whether that completes the schema."""
        del self._forced[:1]
        if self._constraint:
            self._constraint.accept(token)
        return bool(self._constraint and self._constraint.finished)

    def __call__(self, logits: mx.array, history: list[int]) -> mx.array:
        """`logits` is `[1, vocabulary]`; the result is lazy, and `[1]`."""
        token = self._choose(logits, history)
        if self._request.logprobs is None:
            return token
        self.measured[len(history)] = measured = measure(logits, token, self._request.logprobs)
        return mx.depends(token, list(measured))

    def _choose(self, logits: mx.array, history: list[int]) -> mx.array:
        if self._forced:
            # Through the logits, because evaluating the token is what runs the model.
            return mx.depends(mx.array(self._forced[:1], mx.uint32), logits)
        request, filters = self._request, mlxlm.sample_utils
        if self._bias:
            logits = logits.astype(mx.float32).at[:, self._bias[0]].add(self._bias[1])
        if self._penalties:
            # A picture's tokens are outside the vocabulary.
            recent = [token for token in history[-PENALTY_WINDOW:] if token < logits.shape[-1]]
            logits = mx.array(logits)  # The penalties write into what they are given.
            for penalty in self._penalties:
                logits = penalty(mx.array(recent, mx.int32), logits)
        if self._constraint:
            logits = mx.where(mx.array(self._constraint.allowed(logits.shape[-1])), logits, -mx.inf)
        # Rounded as in mlx-lm's loop, because the rounding decides ties.
        scores = logits - mx.logsumexp(logits, keepdims=True)
        if request.temperature < 1e-4 or request.top_p == 0:
            return mx.argmax(scores, axis=-1)
        scores = scores.astype(mx.float32)
        if request.top_p < 1:
            scores = filters.apply_top_p(scores, request.top_p)
        if request.min_p:
            scores = filters.apply_min_p(scores, request.min_p)
        if 0 < request.top_k < scores.shape[-1]:
            scores = filters.apply_top_k(scores, request.top_k)
        self.key, key = mx.random.split(self.key)
        return mx.random.categorical(scores / request.temperature, key=key)
