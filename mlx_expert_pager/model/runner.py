"""The only caller of the model. It runs a Step, and takes it back if a gate or the GPU gives up."""

import inspect
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from shard_tools.power import stay_awake

from ..errors import GateGaveUp, GpuLost, GpuTimeout, PagerError, translated
from ..memory.costs import Costs
from ..paging.bias import Choices, RouterBias
from ..paging.layer import PagedLayers, Pass, Phase
from . import kvcache
from .kvcache.attention import with_our_caches
from .kvcache.rows import JoinedCache
from .kvcache.undo import undo_for
from .layerwise import LayerwisePrefill
from .learner import Learner
from .step import Cache, Step

MOST_TIMEOUTS = 2  # In a row. After about three, macOS ignores the process's GPU work.


class _Unreported(NamedTuple):
    step: Step
    layers: Pass
    choices: Choices | None


class Runner:
    """Owns the steps that are not confirmed yet, and the joined cache of the last batch. One thread
    at a time may call it. It holds the model weakly, so that dropping the model can close it."""

    def __init__(
        self,
        layers: PagedLayers,
        learner: Learner,
        bias: RouterBias,
        costs: Costs,
        lock: "threading.RLock",
        prepare: Callable[[Phase], None],
    ):
        """`prepare` makes the slots ready for a step. `lock` gives this thread the Pager."""
        self._layers, self._learner, self._backend = layers, learner, costs.backend
        self._bias, self._lock, self._prepare = bias, lock, prepare
        self._window = max((layer.window or 0 for layer in costs.shape.cache), default=0)
        # In a sliding window, the second step overwrites a key that the first one reads.
        self._undoes_two = self._window <= 1
        self._joined: JoinedCache | None = None
        self._rows: list[Cache] = []  # The caches that are joined.
        self._undos: list[Callable[[], None]] = []  # Of each step that is not confirmed.
        self._unreported: list[_Unreported] = []  # Those whose routing is still with the gates.
        self._undone = False  # Provisional steps were taken back since the last `confirm`.
        self._timeouts = 0
        self.last_step = 0.0  # When one last ran, by `time.perf_counter`.
        self.lost: str | None = None  # Why no step can run any more.

    def attach(self, model: nn.Module) -> None:
        self._model: Callable[[], Any] = weakref.ref(model)
        self._forward = inspect.unwrap(type(model).__call__)

    def run(self, step: Step) -> mx.array | None:
        """The step's logits, which may be lazy. A step that fails leaves its caches as they were.

        If a gate or the GPU gives up, the step is taken again. A provisional one gives None
        instead, and may have taken the one before with it. A layer-wise step always gives None.
        """
        stay_awake()
        with self._lock:
            while True:
                past_gates = 0 if self._unreported else len(self._undos)
                with suppress(GateGaveUp, GpuTimeout), self._undoing(past_gates):
                    self._model()._mep_adapters.use(step.adapter)
                    self._prepare(step.phase)
                    if step.layerwise:
                        self._advance(step, step.layerwise)
                        return None
                    return self._attempt(step)
                if step.provisional or step.layerwise:
                    return None

    def confirm(self, results: list[mx.array], keep: int = 0) -> bool:
        """Wait for the provisional steps but the last `keep`, and for `results` that come of them.
        If it returns False, all have been undone, and the results are void."""
        with self._lock:
            if len(self._undos) > keep:
                with suppress(GateGaveUp, GpuTimeout), self._undoing():
                    self._layers.wait(results)
                    self._report(keep)
                    self._confirmed(keep)
            undone, self._undone = self._undone, False
        return not undone

    def separate(self, cache: Cache) -> None:
        """It is about to be used without the rest of its batch."""
        if self._joined and any(cache is row for row in self._rows):
            joined, self._joined, self._rows = self._joined, None, []
            joined.split()

    def _attempt(self, step: Step) -> mx.array:
        cache, written = self._cache_for(step)
        if step.shape[1] > 1 and kvcache.widest_window(written) > self._window:
            # An undo would hold the caller's own window twice, and the plan has no room for that.
            # So this step is not taken again after a timeout.
            self._timeouts = MOST_TIMEOUTS
        else:
            self._undos.append(undo_for(written))
        with self._layers.running(step.phase, *step.shape, step.cancelled) as layers:
            with self._biasing(step) as choices:
                logits = self._backend.run(self._call, step, cache)
            self._layers.submit(logits)
        self._unreported.append(_Unreported(step, layers, choices))
        if not (step.provisional and layers.only_gates and self._undoes_two):
            self._report(keep=0)
        if self._joined and len(step.caches) > 1:
            self._joined.hand_back()
        if step.shape[1] > 1:
            kvcache.compact(written)
            mx.eval(kvcache.arrays(written))
        if not step.provisional:
            self._confirmed(keep=0)
        return logits

    def _biasing(self, step: Step) -> AbstractContextManager[Choices | None]:
        if not (step.biased and self._bias.strength):
            return nullcontext()
        running = self._unreported[-1].choices if self._unreported else None
        return self._bias.applied(self._layers.resident(), running)

    def _advance(self, step: Step, prefill: LayerwisePrefill) -> None:
        with self._layers.running(step.phase, *step.shape, step.cancelled):
            chunks = self._backend.run(prefill.advance, self._call)
        for routing in chunks:
            self._layers.report_chunk(routing)
            self._learn(step, len(next(iter(routing.values()))))
            self._timeouts = 0

    def _call(self, step: Step, cache: Cache | None) -> mx.array:
        if step.forward:
            return step.forward()
        if step.pictures and cache:
            forward = partial(with_our_caches, self._forward)
            return step.pictures.call(forward, self._model(), step.ids, cache)
        given = {"cache": cache, "input_embeddings": step.embeddings}
        arguments = {name: value for name, value in given.items() if value is not None}
        return with_our_caches(
            self._forward, self._model(), step.ids, **arguments, **step.arguments
        )

    def _cache_for(self, step: Step) -> tuple[Cache | None, list[Any]]:
        """The cache to give the model, and mlx-lm's own layers behind it."""
        if len(step.caches) < 2:
            cache = next(iter(step.caches), None)
            self.separate(cache or [])
            return cache, cache or []
        if self._rows and list(map(id, self._rows)) != list(map(id, step.caches)):
            self.separate(self._rows[0])
        if not self._joined:
            self._joined, self._rows = JoinedCache(step.caches), step.caches
        return self._joined.layers, self._joined.written

    def _report(self, keep: int) -> None:
        """Check the gates of all steps but the last `keep`, and learn from their routing."""
        while len(self._unreported) > keep:
            step, layers, choices = self._unreported.pop(0)
            self._layers.report(layers, last=not self._unreported)
            self._learn(step, layers.tokens)
            if choices:
                self._bias.count(choices, layers.tokens)

    def _learn(self, step: Step, tokens: int) -> None:
        with nullcontext() if step.learns else self._learner.paused():
            self._learner.pass_ended(tokens)

    def _confirmed(self, keep: int) -> None:
        self._undos, self._timeouts = self._undos[len(self._undos) - keep :], 0

    @contextmanager
    def _undoing(self, sound: int = 0) -> Iterator[None]:
        """An error in here takes back the steps that are not confirmed. The first few, which are
        `sound` unless the GPU has failed, stay."""
        provisional = len(self._undos)
        try:
            with translated():
                yield
        except BaseException as error:
            sound = 0 if isinstance(error, GpuTimeout) else sound
            undos, self._undos, self._unreported = self._undos[sound:], self._undos[:sound], []
            self._undone |= sound < provisional
            for undo in reversed(undos):
                undo()
            if undos and self._joined:
                self._joined.hand_back()
            self._layers.abandon(gave_up=isinstance(error, GateGaveUp))
            if isinstance(error, GpuLost):
                self.lost = str(error)
            if isinstance(error, GpuTimeout):
                self._timeouts += 1
                if self._timeouts > MOST_TIMEOUTS or not (len(undos) < 2 or self._undoes_two):
                    self._timeouts = 0
                    raise PagerError(str(error)) from error
            raise
        finally:
            self.last_step = time.perf_counter()
