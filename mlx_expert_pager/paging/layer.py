"""The module that stands in for a layer's experts, and hands its calls to decode or prefill."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm

from ..backends import Backend
from ..errors import Cancelled
from .decode import decode
from .experts import Adapt
from .lookahead import Lookahead
from .observer import Observer
from .pager import Pager, Wave
from .prefill import prefill


class Phase(Enum):
    PREFILL = "prefill"
    DECODE = "decode"  # One token of each sequence, or a few that check a draft.


@dataclass
class Timings:
    """Since the load."""

    whole_hits: int = 0  # Uses of experts in whole layers, which the Pager never hears of.
    router_seconds: float = 0.0
    layer_seconds: float = 0.0  # All time in paged layers, with the waits for routers and reads.


class PagedExperts(nn.Module):
    def __init__(self, original: nn.Module, layers: "PagedLayers", index: int):
        super().__init__()
        # Models hang other things on their expert module, such as a norm.
        projections = mlxlm.projections(original)
        dict.update(self, {name: v for name, v in original.items() if name not in projections})
        self.layers, self.index = layers, index

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        return self.layers.compute(self.index, x, indices)


class PagedLayers:
    """What a model's MoE layers share. It owns the pass that is running and the observers, and is
    used under `lock`, which also decides which thread has the Pager.

    One thread builds the graph and waits for routers. A second would overlap the two, but breaks
    whenever a model or a hook evaluates in the middle of a pass.
    """

    def __init__(
        self,
        pager: Pager,
        lookahead: Lookahead,
        backend: Backend,
        lock: "threading.RLock",
        submit_early: bool,
    ):
        self._pager, self._lookahead, self._lock = pager, lookahead, lock
        self._transfer, self._submit_early = backend.new_transfer(), submit_early
        self.phase: Phase | None = None
        self._cancelled: threading.Event | None = None
        self._observers: list[Observer] = []
        self._timings = Timings()
        self._adapters: dict[int, Adapt] = {}

    @property
    def timings(self) -> Timings:
        """A copy, which any thread may ask for."""
        return replace(self._timings)

    def add_observer(self, observer: Observer) -> None:
        with self._lock:
            self._observers.append(observer)

    def remove_observer(self, observer: Observer) -> None:
        with self._lock:
            self._observers.remove(observer)

    def adapt(self, adapters: dict[int, Adapt]) -> None:
        with self._lock:
            self._adapters = adapters

    def run_pass(
        self, phase: Phase, cancelled: threading.Event | None, call: Callable[[], mx.array]
    ) -> mx.array:
        try:
            self.phase, self._cancelled = phase, cancelled
            logits = call()
        finally:
            self.phase = self._cancelled = None
            self._pager.submit_all()
        for observer in self._observers:
            observer.pass_ended()
        return logits

    def compute(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        with self._lock:
            if self._cancelled and self._cancelled.is_set():
                raise Cancelled("The request was cancelled.")
            for observer in self._observers:
                indices = observer.choose(layer, indices)
            y = self._whole(layer, x, indices)
            if y is None:
                began = time.perf_counter()
                y = self._paged(layer, x, indices)
                self._timings.layer_seconds += time.perf_counter() - began
            for observer in self._observers:
                observer.computed(layer, indices, y)
        return y

    def _whole(self, layer: int, x: mx.array, indices: mx.array) -> mx.array | None:
        """With every expert in a slot of its own, the host need not know which were chosen."""
        if any(observer.needs_routing for observer in self._observers):
            return None
        wave = self._pager.whole(layer)
        if wave is None or wave.experts.converts(x):
            return None
        self._timings.whole_hits += indices.size
        adapt, experts = self._adapters.get(layer), wave.experts
        y = (experts.adapted(adapt, indices) if adapt else experts).by_expert(x, indices)
        if self.phase is Phase.PREFILL:
            # The workspace is sized for one layer at a time, so they may not queue up.
            self._pager.reclaim()
            self._pager.release(wave, y, submit=True)
        return y

    def _paged(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        decoding = self.phase is Phase.DECODE
        ids, ahead = self._route(layer, x, indices, decoding)
        waves = self._pager.acquire(layer, ids, ahead, at_once=decoding)
        if adapt := self._adapters.get(layer):
            waves = (_adapted(wave, adapt) for wave in waves)
        if decoding:
            return decode(
                self._pager, waves, x, ids, indices.shape, self._transfer, self._submit_early
            )
        # Also a layer that is called outside any pass: prefill suits every size, and submits all.
        return prefill(self._pager, waves, x, ids, indices.shape)

    def _route(
        self, layer: int, x: mx.array, indices: mx.array, decoding: bool
    ) -> tuple[np.ndarray, list[int]]:
        """The router's ids and the next layer's likely experts. The same wait computes the last
        layer's output, after which no kernel reads any slot."""
        top_k = indices.shape[-1]
        guess = self._lookahead.guess(layer, x, top_k, decoding)
        began = time.perf_counter()
        ids, guessed = self._pager.reclaim(
            lambda outputs: self._transfer.receive(indices, guess, outputs)
        )
        self._timings.router_seconds += time.perf_counter() - began
        ids = ids.reshape(-1, top_k)
        ahead = [] if guessed is None else self._lookahead.experts(guessed, top_k)
        for observer in self._observers:
            observer.routed(layer, ids)
            ahead = ahead and observer.guess(layer + 1, ahead)
        return ids, ahead


def _adapted(wave: Wave, adapt: Adapt) -> Wave:
    ids, slots = mx.array(list(wave.slot_of.items()), mx.uint32).T
    return replace(wave, experts=wave.experts.adapted(adapt, ids, slots))
