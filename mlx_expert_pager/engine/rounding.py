"""Whether a model gives the same logits however its tokens are grouped into steps.

A GPU is allowed to round differently then, and the CPU is not. Float32 BLAS, latent attention and
Mamba's scans do, so each model is tried once. That also catches a GPU kernel that is wrong for
a batch.
"""

import mlx.core as mx
import mlx.nn as nn

from shard_tools import report

from ..errors import PagerError
from ..model import kvcache
from ..model.runtime import Runtime
from ..model.step import Cache
from ..paging.layer import Phase
from .provisional import Provisional
from .sequence import Sequence
from .step import step_for

MOST_DISTANCE = 0.3  # Rounding moves logits by a few hundredths, and unrelated ones are 1.4 apart.


class Rounding:
    """Owns what has been found, for each adapter. Only the engine's thread uses it."""

    def __init__(self, model: nn.Module, runtime: Runtime, provisional: Provisional):
        self._model, self._runtime, self._provisional = model, runtime, provisional
        self._chunks_alike: dict[str | None, bool] = {}
        self._rows_alike: dict[str | None, bool] = {}

    def may_regroup(self, sequence: Sequence) -> bool:
        """Whether its tokens may be taken more or fewer to a step."""
        backend, layers = self._runtime.backend, self._runtime.plan.shape.cache
        if backend.parallel_rows:
            return True
        if not backend.orders_windows and any((layer.window or 0) > 1 for layer in layers):
            return False  # Too few tokens are tried below to fill a window.
        if (adapter := sequence.cache.adapter) not in self._chunks_alike:
            self._provisional.confirm()
            ids = mx.array([(sequence.words * 4)[-4:]])
            together, apart = kvcache.make(self._model), kvcache.make(self._model)
            singles = [self._run([sequence], ids[:, i : i + 1], [apart]) for i in range(4)]
            whole = self._run([sequence], ids, [together])
            self._chunks_alike[adapter] = mx.array_equal(whole, mx.concatenate(singles, 1)).item()
        return self._chunks_alike[adapter]

    def may_batch(self, sequences: list[Sequence]) -> bool:
        """Whether they can be decoded in one step. The first time, one is tried and taken back."""
        if (adapter := sequences[0].cache.adapter) not in self._rows_alike:
            self._provisional.confirm()
            problem = self._problem_with(sequences)
            self._rows_alike[adapter] = problem is None
            if problem:
                report.inform(f"Replies take turns, and are not decoded together: {problem}.")
        return self._rows_alike[adapter]

    def _problem_with(self, sequences: list[Sequence]) -> str | None:
        try:
            together = self._try(sequences)
        except PagerError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError):
            return "this model's cache can't be batched"
        apart = mx.concatenate([self._try([sequence]) for sequence in sequences])
        if self._runtime.backend.parallel_rows:
            sound = _distances(together, apart).max().item() < MOST_DISTANCE
            return None if sound else "MLX computes this model's batches wrongly on this GPU"
        same = mx.array_equal(together, apart).item()
        return None if same else "on the CPU a batch would change this model's rounding"

    def _try(self, sequences: list[Sequence]) -> mx.array:
        caches = [sequence.cache for sequence in sequences]
        before = [(cache.snapshot(), len(cache.tokens)) for cache in caches]
        try:
            ids = mx.array([sequence.history[-1:] for sequence in sequences])
            return self._run(sequences, ids, [cache.layers for cache in caches])
        finally:
            self._runtime.runner.separate(caches[0].layers)
            for cache, (snapshot, length) in zip(caches, before):
                cache.restore(snapshot, length)

    def _run(self, sequences: list[Sequence], ids: mx.array, caches: list[Cache]) -> mx.array:
        step = step_for(sequences, Phase.DECODE, ids, caches=caches, learns=False, biased=False)
        mx.eval(logits := self._runtime.runner.run(step))
        return logits


def _distances(got: mx.array, wanted: mx.array) -> mx.array:
    """For each token, as a share of the spread of its logits."""
    got, wanted = got.astype(mx.float32), wanted.astype(mx.float32)
    return (got - wanted).std(-1) / wanted.std(-1)
