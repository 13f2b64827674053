"""Guessing a reply's next tokens: from its own earlier text, or with a small model."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from shard_tools import mlxlm
from shard_tools.errors import ShardError
from shard_tools.sources.folder import Source

from ..backends import Backend
from ..errors import UsageError
from ..model import kvcache
from .prompt_cache import PromptCache

MAX_DRAFT = 12
NGRAM = 3


class Ngrams:
    """Proposes what followed the last time that the latest few tokens were seen.

    It owns the index of one sequence, and only the engine's thread uses it.
    """

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = NGRAM

    def propose(self, history: list[int], count: int) -> list[int]:
        for end in range(self._indexed, len(history)):
            self._after[tuple(history[end - NGRAM : end])] = end
        self._indexed = max(self._indexed, len(history))
        start = self._after.get(tuple(history[-NGRAM:]))
        return [] if start is None else history[start : start + count]


class DraftModel:
    """Owns a small resident model and its cache. Only the engine's thread uses it."""

    def __init__(
        self, source: Source, vocabulary: dict[str, int], trust_remote_code: bool, backend: Backend
    ):
        self._backend = backend
        source.download(source.weight_files())
        config = mlxlm.load_config(source)
        theirs = mlxlm.load_tokenizer(source, config, trust_remote_code).get_vocab()
        if sum(vocabulary.get(word) == number for word, number in theirs.items()) < 0.99 * len(
            theirs
        ):
            raise UsageError(f"The draft model {source.name} has another tokenizer. Use a sibling.")
        for file in source.weight_files():
            source.header(file)  # Refuses a damaged file by name.
        weights = mlxlm.load_weights(source, source.weight_files())
        classes = mlxlm.model_classes(config, source.folder, trust_remote_code)
        self._model: nn.Module = mlxlm.build(classes, config, weights, sanitize=True)[0]
        if mlxlm.expert_modules(self._model) and not config.get("quantization"):
            raise ShardError(f"The draft model {source.name} must be dense or quantised.")
        mlxlm.evaluate(self._model)
        self._known = min(len(theirs), len(vocabulary))
        self._cache = PromptCache(kvcache.make(self._model))

    def keep_only(self, tokens: list[int]) -> None:
        """Its cache is charged for the reply that runs, so it may hold no longer text."""
        self._cache.rewind(self._cache.reusable([*tokens, -1]))
        self._cache.shrink()

    def propose(self, history: list[int], count: int) -> list[int]:
        cache = self._cache
        cache.rewind(cache.reusable(history))
        while len(cache.tokens) < len(history) - 1:
            self._run(history[len(cache.tokens) : -1][:64])
            mx.eval(kvcache.arrays(cache.layers))
        cache.checkpoint()
        draft = history[-1:]
        for _ in range(count):
            draft.append(self._run(draft[-1:])[0, -1, : self._known].argmax().item())
        return draft[1:]

    def _run(self, tokens: list[int]) -> Any:
        ids = mx.array([[min(token, self._known - 1) for token in tokens]])
        self._cache.extend(tokens)
        return self._backend.run(lambda: self._model(ids, cache=self._cache.layers))
