"""The one place where sequences' tokens go through the model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from shard_tools import report

from ..errors import PagerError
from ..model import kvcache
from ..model.adapters import adapters_of
from ..model.forward import plain_call
from ..model.kvcache import rows
from ..model.runtime import Runtime
from ..paging.layer import Phase
from .sequence import Sequence


class Passes:
    """Owns the last batch's joined cache, and what probes have shown of this model's rounding. Only
    the engine's thread uses it."""

    def __init__(self, model: nn.Module, runtime: Runtime):
        self._model, self._call, self._runtime = model, plain_call(model), runtime
        self._adapters = adapters_of(model)
        self._batch: list[Sequence] = []
        self._joined: rows.JoinedCache | None = None
        self._last: tuple[Phase, list[Sequence]] | None = None
        # By adapter.
        self._chunks_alike: dict[str | None, bool] = {}
        self._rows_alike: dict[str | None, bool] = {}

    def feed(self, sequence: Sequence, tokens: list[int], phase: Phase) -> mx.array:
        """The logits of tokens that its cache then holds."""
        logits = self.run([sequence], mx.array([tokens]), phase)
        sequence.cache.extend(tokens)
        if len(tokens) > 1:
            kvcache.compact(sequence.cache.layers)
        return logits

    def run(self, sequences: list[Sequence], ids: mx.array, phase: Phase) -> mx.array:
        """`ids` has a row for each sequence, and only one token in each if there are several. The
        caller tells their caches which tokens those were."""
        if len(sequences) == 1:
            self.leave(sequences[0])
            layers = written = sequences[0].cache.layers
            cancelled = sequences[0].cancelled
        else:
            joined = self._join(sequences)
            layers, written, cancelled = joined.layers, joined.written, None
        with self.serving(sequences, phase):
            logits = self._runtime.run_pass(
                phase,
                ids.size,
                lambda: self._call(ids, cache=layers),
                cancelled,
                cache=written,
                replies=len(ids),
            )
        if len(sequences) > 1:
            joined.hand_back()
        return logits

    def build(self, ids: mx.array, layers: list[Any]) -> mx.array:
        """The model's own call, within a step of a stretch that the Runtime is running."""
        return self._call(ids, cache=layers)

    def leave(self, sequence: Sequence) -> None:
        """Its cache is about to be used on its own."""
        if self._joined and sequence in self._batch:
            joined, self._joined, self._batch = self._joined, None, []
            joined.split()

    def probe(self, tokens: list[int]) -> None:
        self._adapters.use(None)
        self._model(mx.array([tokens]))

    def adapter_of(self, sequence: Sequence) -> str | None:
        """Its identity. Only sequences with the same one may share a pass or a cache."""
        return self._adapters.identity(self._adapter_name(sequence))

    def may_regroup(self, sequence: Sequence) -> bool:
        """Whether its tokens may be taken more or fewer to a pass. A GPU is allowed to round them
        differently then, and the CPU is not. Float32 BLAS, latent attention and Mamba scans do."""
        backend, layers = self._runtime.backend, self._runtime.plan.shape.cache
        if backend.parallel_rows:
            return True
        if not backend.orders_windows and any((layer.window or 0) > 1 for layer in layers):
            return False  # Too few tokens are tried below to fill a window.
        if (adapter := sequence.cache.adapter) not in self._chunks_alike:
            ids = mx.array([(sequence.history * 4)[-4:]])
            together, apart = kvcache.make(self._model), kvcache.make(self._model)
            with self.serving([sequence], Phase.DECODE):
                singles = [self._model(ids[:, i : i + 1], cache=apart) for i in range(4)]
                whole = self._model(ids, cache=together)
            self._chunks_alike[adapter] = mx.array_equal(whole, mx.concatenate(singles, 1)).item()
        return self._chunks_alike[adapter]

    def may_share(self, sequences: list[Sequence]) -> bool:
        """Whether they can be decoded in one pass. The first time, one is tried and taken back."""
        if (adapter := sequences[0].cache.adapter) not in self._rows_alike:
            problem = self._problem_with(sequences)
            self._rows_alike[adapter] = problem is None
            if problem:
                report.inform(f"Replies take turns, and are not decoded together: {problem}.")
        return self._rows_alike[adapter]

    def _adapter_name(self, sequence: Sequence) -> str | None:
        return self._adapters.choose(sequence.request.adapter, sequence.prompt.task)

    def _problem_with(self, sequences: list[Sequence]) -> str | None:
        try:
            together = self._trial_step(sequences)
        except PagerError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError):
            return "this model's cache can't be batched"
        if self._runtime.backend.parallel_rows:
            return None
        apart = mx.concatenate([self._trial_step([sequence]) for sequence in sequences])
        same = mx.array_equal(together, apart).item()
        return None if same else "on the CPU a batch would change this model's rounding"

    def _trial_step(self, sequences: list[Sequence]) -> mx.array:
        before = [(s.cache.snapshot(), len(s.cache.tokens)) for s in sequences]
        try:
            logits = self.run(
                sequences, mx.array([s.history[-1:] for s in sequences]), Phase.DECODE
            )
            mx.eval(logits)
            return logits
        finally:
            self.leave(sequences[0])
            for sequence, (snapshot, length) in zip(sequences, before):
                sequence.cache.restore(snapshot, length)

    def _join(self, sequences: list[Sequence]) -> rows.JoinedCache:
        if self._joined and self._batch != sequences:
            self.leave(self._batch[0])
        if not self._joined:
            self._joined = rows.JoinedCache([sequence.cache.layers for sequence in sequences])
            self._batch = list(sequences)
        return self._joined

    @contextmanager
    def serving(self, sequences: list[Sequence], phase: Phase) -> Iterator[None]:
        """Tell the runtime whom a pass is for, and let them end its wait for the hub."""
        runtime, tasks = self._runtime, {sequence.prompt.task for sequence in sequences}
        self._adapters.use(self._adapter_name(sequences[0]))
        # The policy infers the task from routing, and a template's tokens route like no task. So it
        # is told again when the reply starts.
        if self._last != (phase, sequences):
            self._last = phase, list(sequences)
            task = sequences[0].prompt.task if len(tasks) == 1 else None
            runtime.expect(task)

        def abandoned() -> bool:
            return all(sequence.cancelled.is_set() for sequence in sequences)

        def interrupt() -> None:
            if abandoned():
                runtime.interrupt()

        try:
            for sequence in sequences:
                sequence.interrupt_with(interrupt)
            interrupt()
            with runtime.learner.paused() if len(tasks) > 1 else nullcontext():
                yield
        finally:
            for sequence in sequences:
                sequence.interrupt_with(None)
            if abandoned():
                runtime.quiesce()
