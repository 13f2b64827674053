"""Prefill layer by layer, for a KV cache that stays usable until all of a stretch is computed."""

import copy
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import mlx.core as mx

from ..memory.lending import Loan
from ..paging.stretch import Evaluate, Unsuited
from . import kvcache
from .runtime import Runtime

# Runs the model on so many further tokens, with this cache.
Feed = Callable[[int, list[Any]], object]


class Layerwise:
    """Owns a twin of the cache, which the chunks are fed to, and the loan of memory for them. The
    cache itself keeps its length until `commit`, so this can be dropped at any step. One thread at
    a time may use it, and must `close` it."""

    def __init__(self, runtime: Runtime, loan: Loan, cache: list[Any], feed: Feed):
        self._runtime, self.loan, self._feed = runtime, loan, feed
        self._twin = copy.deepcopy(cache)  # Copies of arrays share their memory.
        self._pairs = list(zip(kvcache.leaves(cache), kvcache.leaves(self._twin)))
        self._seen = [_fingerprint(twin) for _, twin in self._pairs]
        self._stops: list[tuple[int, bool, list[dict[str, Any]]]] = []
        self._stretch = runtime.stretches.begin(self._watch)
        self._steps = self._all_steps()
        self._grown = 0  # Bytes of arrays that its steps have left behind.
        self.done = 0.0  # As a share of its work.

    def step(self, cancelled: threading.Event | None = None) -> bool:
        """Build one chunk, or compute one layer of one. False if the stretch had to be given up:
        the cache is as it was, and the Runtime's next loan allows for the reason."""
        runtime = self._runtime
        if runtime.plan.budget != self.loan.budget:
            return False
        try:
            self.done = runtime.run_step(self._measured_step, cancelled)
        except Unsuited as reason:
            runtime.stretches.refuse(str(reason))
            return False
        return True

    def commit(self) -> Iterator[tuple[int, bool]]:
        """Once it is `done`. Moves the cache to the end of each chunk that `stops`, and of the
        last, and yields how many tokens it has gained by then and whether that chunk stops."""
        self._runtime.stretches.end(self._stretch)
        while self._stops:
            tokens, stops, states = self._stops.pop(0)
            for (layer, _), state in zip(self._pairs, states):
                vars(layer).update(state)
            yield tokens, stops

    def close(self) -> None:
        self._steps.close()
        vars(self).clear()  # Its parts refer to each other, and their memory is being given back.

    def _measured_step(self) -> float:
        before = mx.get_active_memory()
        done = next(self._steps)
        mx.synchronize()
        self._grown += mx.get_active_memory() - before
        if self._grown > self.loan.most_growth:
            raise Unsuited("it keeps more between its layers than the budget allows for")
        return done

    def _all_steps(self) -> Generator[float, None, None]:
        tokens = 0
        for index, chunk in enumerate(self.loan.chunks):
            feed = functools.partial(self._feed, chunk.tokens, self._twin)
            self._runtime.stretches.build(self._stretch, feed)
            tokens += chunk.tokens
            if chunk.stops or index == len(self.loan.chunks) - 1:
                self._stops.append(
                    (tokens, chunk.stops, [_at_stop(twin) for _, twin in self._pairs])
                )
            yield 0.0
        yield from self._stretch.steps(self.loan.together)

    def _watch(self) -> Evaluate:
        """Left lazy, what a layer has cached would keep its chunk's activations alive."""
        changed = []
        for index, (layer, twin) in enumerate(self._pairs):
            if _fingerprint(twin) != self._seen[index]:
                kvcache.compact([twin])
                self._seen[index] = _fingerprint(twin)
                changed.append((layer, copy.deepcopy(vars(twin))))
        return functools.partial(_evaluate, changed)


def _evaluate(changed: list[tuple[Any, dict[str, Any]]], arrays: list[mx.array]) -> None:
    for layer, state in changed:
        if kvcache.rewindable(layer):
            # The new buffers start with the old ones' tokens. Held twice, they would be copied.
            layer.keys, layer.values = state["keys"], state["values"]
    mx.eval(arrays, kvcache.arrays_in([state for _, state in changed]))


def _at_stop(layer: Any) -> dict[str, Any]:
    return {"offset": layer.offset} if kvcache.rewindable(layer) else copy.deepcopy(vars(layer))


def _fingerprint(layer: Any) -> list[int]:
    """It changes when the layer takes in tokens, and not when a model trims all layers ahead."""
    if isinstance(offset := getattr(layer, "offset", None), int):
        return [offset]
    return [id(array) for array in kvcache.arrays_in(vars(layer))]
