"""The module that stands in for a layer's experts, and hands its calls to decode or prefill."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeVar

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
from .prefill import prefill, prefill_together
from .stretch import Evaluate, Routed, Stretch

T = TypeVar("T")
MAX_GATED_ROWS = 16  # Enough for a draft or a batch.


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

    Without gates, one thread builds the graph and waits for routers. A second would overlap the
    two, but breaks whenever a model or a hook evaluates in the middle of a pass.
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
        self._backend = backend
        self._submit_early = submit_early
        self.phase: Phase | None = None
        self._cancelled: threading.Event | None = None
        self._observers: list[Observer] = []
        self._timings = Timings()
        self._adapters: dict[int, Adapt] = {}
        self._gated = False
        self._stretch: Stretch | None = None  # While one of its chunks is being built.
        self._unheard: list[tuple[int, mx.array]] = []  # Choices that went through a gate.
        self._blocked = 0.0  # Seconds that this pass has waited for what is behind its gates.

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
        self, phase: Phase, cancelled: threading.Event | None, gated: bool, call: Callable[[], T]
    ) -> T:
        """If `gated`, layers don't wait for their routers where a gate can. All gates have been
        passed when this returns, and it raises GateGaveUp if one was not."""
        try:
            self.phase, self._cancelled, self._unheard, self._blocked = phase, cancelled, [], 0.0
            gates = self._pager.gates() if gated else None
            self._gated, waited = (
                bool(gates and gates.take_turn()),
                self._pager.counters.read_seconds,
            )
            logits = call()
            if gates and gates.running:
                self._pass_gates(logits, waited)
            if gates:
                gates.check()
        finally:
            self.phase, self._cancelled, self._gated = None, None, False
            self._pager.end_pass()
        return logits

    def pass_ended(self, routing: dict[int, np.ndarray] | None = None) -> None:
        """Tell the observers, with the choices that they have not heard: by default the gates',
        which cost a copy from the device each, and so go only to those that need them."""
        for observer in self._observers:
            wanted = self._unheard if observer.needs_routing else []
            unheard = {n: np.asarray(ids).reshape(-1, ids.shape[-1]) for n, ids in wanted}
            for layer, ids in (routing or unheard).items():
                observer.routed(layer, ids)
            observer.pass_ended()

    def new_stretch(self, watch: Callable[[], Evaluate]) -> Stretch:
        return Stretch(self._pager, self._backend, self._in_stretch, watch)

    @contextmanager
    def deferring(self, stretch: Stretch) -> Iterator[None]:
        try:
            self._stretch = stretch
            yield
        finally:
            self._stretch = None

    def is_heard(self, layer: int) -> bool:
        """Whether its choices come back to the host in an ordinary pass."""
        return self._pager.is_paged(layer) or any(o.needs_routing for o in self._observers)

    def rows(self, ids: mx.array, sizes: dict[str, int]) -> list[mx.array] | None:
        """See `Gates.rows`."""
        with self._lock:
            gates = self._pager.gates() if self._gated and ids.size <= MAX_GATED_ROWS else None
            return gates.rows(ids, sizes) if gates else None

    def compute(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        with self._lock:
            if self._cancelled and self._cancelled.is_set():
                raise Cancelled("The request was cancelled.")
            for observer in self._observers:
                indices = observer.choose(layer, indices)
            if self._stretch:
                return self._stretch.defer(layer, x, indices)
            y = self._whole(layer, x, indices)
            if y is None:
                began = time.perf_counter()
                y = self._behind_gate(layer, x, indices) if self._gated else None
                y = self._paged(layer, x, indices) if y is None else y
                self._timings.layer_seconds += time.perf_counter() - began
            for observer in self._observers:
                observer.computed(layer, indices, y)
        return y

    def _in_stretch(self, layer: int, chunks: list[Routed]) -> Iterator[mx.array]:
        """Each chunk's output. Those of several chunks need no slot any more."""
        began, (x, indices, ids) = time.perf_counter(), chunks[0]
        outputs: Iterable[mx.array]
        if len(chunks) > 1:
            xs, _, each = map(list, zip(*chunks))
            waves = self._waves(layer, x, np.concatenate(each), [], False)
            outputs = prefill_together(self._pager, waves, xs, each)
        elif (y := self._whole(layer, x, indices)) is not None:
            outputs = [y]
        else:
            waves = self._waves(layer, x, ids, [], False)
            outputs = [prefill(self._pager, waves, x, ids, ids.shape)]
        self._timings.layer_seconds += time.perf_counter() - began
        return map(self._told, itertools.repeat(layer), [c.indices for c in chunks], outputs)

    def _told(self, layer: int, indices: mx.array, y: mx.array) -> mx.array:
        y = y.reshape(*indices.shape, -1)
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
        elif self._submit_early and self.phase is Phase.DECODE:
            mx.async_eval(y)
        return y

    def _behind_gate(self, layer: int, x: mx.array, indices: mx.array) -> mx.array | None:
        top_k, gates = indices.shape[-1], self._pager.gates()
        experts, adapt = self._pager.behind_gate(layer, indices.size), self._adapters.get(layer)
        if not (gates and experts) or experts.converts(x) or indices.size > MAX_GATED_ROWS * top_k:
            return None
        guess = self._lookahead.guess(layer, x, top_k, decoding=True)
        named = None if guess is None else self._stand_in(layer + 1)

        def compute(slots: mx.array) -> mx.array:
            return (experts.adapted(adapt, indices, slots) if adapt else experts).by_gate(x, slots)

        y = gates.experts(layer, indices, guess, named, compute)
        self._unheard.append((layer, indices))
        # The device starts on these while the next are built. MLX keeps Python a little ahead.
        if (len(self._unheard) - 1) % self._backend.layers_per_submit == 0:
            began = time.perf_counter()
            mx.async_eval(y)
            self._blocked += time.perf_counter() - began
        return y

    def _pass_gates(self, logits: Any, waited_before: float) -> None:
        """The output head is left running, and hides the work between two passes."""
        began = time.perf_counter()
        mx.async_eval(logits)
        self._pager.reclaim()
        seconds, reads = (
            time.perf_counter() - began,
            self._pager.counters.read_seconds - waited_before,
        )
        self._timings.layer_seconds += seconds
        self._timings.router_seconds += max(0, self._blocked + seconds - reads)

    def _stand_in(self, layer: int) -> list[int] | None:
        guesses = (observer.guess(layer) for observer in self._observers)
        return next((guess for guess in guesses if guess is not None), None)

    def _paged(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        decoding = self.phase is Phase.DECODE
        ids, ahead = self._route(layer, x, indices, decoding)
        waves = self._waves(layer, x, ids, ahead, decoding)
        if decoding:
            return decode(self._pager, waves, x, ids, indices.shape, self._submit_early)
        # Also a layer that is called outside any pass: prefill suits every size, and submits all.
        return prefill(self._pager, waves, x, ids, indices.shape)

    def _waves(
        self, layer: int, x: mx.array, ids: np.ndarray, ahead: list[int], at_once: bool
    ) -> Iterator[Wave]:
        waves, adapt = self._pager.acquire(layer, ids, ahead, at_once, x), self._adapters.get(layer)
        return (_adapted(wave, adapt) for wave in waves) if adapt else waves

    def _route(
        self, layer: int, x: mx.array, indices: mx.array, decoding: bool
    ) -> tuple[np.ndarray, list[int]]:
        """The router's ids and the next layer's likely experts. The same wait computes the last
        layer's output, after which no kernel reads any slot."""
        top_k = indices.shape[-1]
        guess = self._lookahead.guess(layer, x, top_k, decoding)
        if guess is not None and guess.dtype == mx.bfloat16:
            guess = guess.astype(mx.float32)  # numpy has no such type.
        began = time.perf_counter()
        self._pager.reclaim(indices, guess)
        self._timings.router_seconds += time.perf_counter() - began
        ids = np.asarray(indices).reshape(-1, top_k)
        ahead = [] if guess is None else self._lookahead.experts(np.asarray(guess), top_k)
        for observer in self._observers:
            observer.routed(layer, ids)
        if ahead and (given := self._stand_in(layer + 1)) is not None:
            ahead = given
        return ids, ahead


def _adapted(wave: Wave, adapt: Adapt) -> Wave:
    ids, slots = mx.array(list(wave.slot_of.items()), mx.uint32).T
    return replace(wave, experts=wave.experts.adapted(adapt, ids, slots))
