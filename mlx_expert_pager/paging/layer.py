"""The module that stands in for a layer's experts, and hands its calls to decode or prefill."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm

from ..backends import Backend
from ..errors import Cancelled
from .decode import decode
from .deferred import DeferredLayers
from .experts import Adapt
from .lookahead import Lookahead
from .observer import Observer
from .pager import Counters, Pager, Wave
from .prefill import prefill
from .shared import SharedExpert
from .trial import Trial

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
    decoded_tokens: int = 0
    decode_seconds: float = 0.0
    decode_read_seconds: float = 0.0  # The part of them spent waiting for reads.


@dataclass
class Pass:
    """One call of the model, from when it is built until its routing is reported."""

    phase: Phase
    rows: int
    tokens: int  # Of all its rows.
    cancelled: Callable[[], bool]
    gated: bool  # Its layers go behind gates where they can.
    began: float
    counted: Counters  # When it began.
    behind_gates: list[tuple[int, mx.array]] = field(default_factory=list)  # Layers and choices.
    inputs: list[mx.array] = field(default_factory=list)  # Each layer's, in a decode step.
    synchronous: bool = False  # A layer has waited for its router.

    @property
    def only_gates(self) -> bool:
        return bool(self.behind_gates) and not self.synchronous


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
        gating: Trial,
        backend: Backend,
        lock: "threading.RLock",
        submit_early: bool,
    ):
        """`gating` says whether decode steps use gates."""
        self._pager, self._lookahead, self._gating, self._lock = pager, lookahead, gating, lock
        self._backend, self._submit_early = backend, submit_early
        self._pass: Pass | None = None
        self._observers: list[Observer] = []
        self._timings = Timings()
        self._adapters: dict[int, Adapt] = {}
        self.shared: dict[int, SharedExpert] = {}  # Those that run while their layer's gate waits.
        self._deferred: DeferredLayers | None = None  # While one of its chunks is being built.
        self._reported = 0.0, Counters()  # When the last pass was, and the counters then.
        self._usual_misses = 0.0  # Of a decoded token.

    @property
    def phase(self) -> Phase | None:
        """Of the pass that is being built."""
        return self._pass.phase if self._pass else None

    @property
    def builds_ahead(self) -> bool:
        """Whether a decode step can be built before its token is known."""
        return self._pager.all_resident or self._gating.on

    @property
    def timings(self) -> Timings:
        """A copy, which any thread may ask for."""
        return replace(self._timings)

    def resident(self) -> np.ndarray:
        """See `Pager.resident`."""
        return self._pager.resident()

    def add_observer(self, observer: Observer) -> None:
        with self._lock:
            self._observers.append(observer)

    def remove_observer(self, observer: Observer) -> None:
        with self._lock:
            self._observers.remove(observer)

    def adapt(self, adapters: dict[int, Adapt]) -> None:
        with self._lock:
            self._adapters = adapters

    # A pass: `running`, `submit`, and later `report` or `abandon`.

    @contextmanager
    def running(
        self, phase: Phase, rows: int, tokens: int, cancelled: Callable[[], bool]
    ) -> Iterator[Pass]:
        """The model is called in here, on so many tokens in each row."""
        pager = self._pager
        wanted = phase is Phase.DECODE and self._gating.on and not pager.all_resident
        gated = bool(wanted and (gates := pager.gates()) and gates.take_turn())
        start = time.perf_counter(), pager.counters
        try:
            self._pass = Pass(phase, rows, rows * tokens, cancelled, gated, *start)
            pager.begin_pass(rows)
            yield self._pass
        finally:
            self._pass = None
            pager.end_pass()

    def submit(self, logits: mx.array) -> None:
        """Gates may not stay lazy past their pass: another thread couldn't wait for them."""
        if self._pass and self._pass.gated:
            with self._waiting():
                mx.async_eval(logits)

    def wait(self, results: list[mx.array]) -> None:
        with self._waiting():
            mx.eval(results)

    def report(self, done: Pass, last: bool) -> None:
        """Tell the policy, the trials and the observers. Raises GateGaveUp if one of its gates did.
        Unless it is the `last` that was built, its gates must have been waited for."""
        if done.gated and (gates := self._pager.gates()):
            if last:
                with self._waiting():
                    gates.settle()
            gates.report([indices.shape[-1] for _, indices in done.behind_gates])
        self._pager.begin_pass(done.rows)
        if done.phase is Phase.DECODE:
            self._time(done)
            self._lookahead.learn(done.inputs)
        # Choices cost a copy from the device each, and so go only to those that need them.
        wanted = done.behind_gates if self._routing_needed else []
        self._notify({n: np.asarray(ids).reshape(-1, ids.shape[-1]) for n, ids in wanted})

    def abandon(self, gave_up: bool) -> None:
        """All passes that are not reported have been undone, maybe because a gate `gave_up`."""
        self._lookahead.forget_map()  # If the GPU has failed, its arrays hold nonsense.
        self._pager.abandon_passes(gave_up)

    def _time(self, done: Pass) -> None:
        """For the trials. If it mostly waited for reads, that is scaled to the usual number of
        misses. Fewer reads than that may have cost nothing, while the next step was built."""
        # One that was built ahead is timed from the end of the one before.
        began, before = max((done.began, done.counted), self._reported, key=lambda at: at[0])
        now, after = self._reported = time.perf_counter(), self._pager.counters
        waited, misses = after.read_seconds - before.read_seconds, after.misses - before.misses
        self._timings.decoded_tokens += done.tokens
        self._timings.decode_seconds += now - began
        self._timings.decode_read_seconds += waited
        usual = self._usual_misses
        self._usual_misses = usual = usual + (misses / done.tokens - usual) / (16 if usual else 1)
        seconds = now - began
        if misses and waited > seconds / 2:
            seconds += waited * (usual * done.tokens / misses - 1)
        self._lookahead.record(seconds, done.tokens)
        self._gating.record(seconds, done.tokens)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """For the device, or for the reads behind its gates."""
        began, before = time.perf_counter(), self._pager.counters.read_seconds
        yield
        seconds, reads = time.perf_counter() - began, self._pager.counters.read_seconds - before
        self._timings.layer_seconds += seconds
        self._timings.router_seconds += max(0, seconds - reads)

    def _notify(self, routing: dict[int, np.ndarray]) -> None:
        for observer in self._observers:
            for layer, ids in routing.items():
                observer.routed(layer, ids)
            observer.pass_ended()

    @property
    def _routing_needed(self) -> bool:
        return any(observer.needs_routing for observer in self._observers)

    # Layer-wise prefill.

    def new_deferred(self, watch: Callable[[], Callable[[list[mx.array]], None]]) -> DeferredLayers:
        return DeferredLayers(self._pager, self._backend, self._waves, self._computed, watch)

    @contextmanager
    def deferring(self, deferred: DeferredLayers) -> Iterator[None]:
        try:
            self._deferred = deferred
            yield
        finally:
            self._deferred = None

    def report_chunk(self, routing: dict[int, np.ndarray]) -> None:
        """Tell the policy and the observers of its choices, as of an ordinary pass."""
        paged = self._pager.is_paged
        known = {n: ids for n, ids in routing.items() if paged(n) or self._routing_needed}
        for layer, ids in known.items():
            self._pager.note(layer, ids)
        self._notify(known)

    # What the model calls.

    def rows(self, ids: mx.array, sizes: dict[str, int]) -> list[mx.array] | None:
        """See `Gates.rows`."""
        with self._lock:
            gated = self._pass and self._pass.gated and ids.size <= MAX_GATED_ROWS
            return gates.rows(ids, sizes) if gated and (gates := self._pager.gates()) else None

    def compute(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        with self._lock:
            if self._pass and self._pass.cancelled():
                raise Cancelled("The request was cancelled.")
            for observer in self._observers:
                indices = observer.choose(layer, indices)
            if self._deferred:
                return self._deferred.defer(layer, x, indices)
            if self._pass and self._pass.phase is Phase.DECODE:
                self._pass.inputs.append(x)
            y = self._whole(layer, x, indices)
            if y is None:
                y = self._behind_gate(layer, x, indices)
            if y is None:
                y = self._synchronous(layer, x, indices)
            self._computed(layer, indices, y)
        return y

    def _computed(self, layer: int, indices: mx.array, y: mx.array) -> None:
        for observer in self._observers:
            observer.computed(layer, indices, y)

    def _whole(self, layer: int, x: mx.array, indices: mx.array) -> mx.array | None:
        """With every expert in a slot of its own, the host need not know which were chosen."""
        # Tiles round differently, and which layers are whole changes with the room for slots.
        tiled = self.phase is Phase.PREFILL and self._backend.tile_rows > 1
        if self._routing_needed or (tiled and not self._pager.all_whole):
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
        if not (self._pass and self._pass.gated):
            return None
        top_k, gates, built = indices.shape[-1], self._pager.gates(), self._pass.behind_gates
        experts, adapt = self._pager.behind_gate(layer, indices.size), self._adapters.get(layer)
        if not (gates and experts) or experts.converts(x) or indices.size > MAX_GATED_ROWS * top_k:
            return None
        guess = self._lookahead.guess(layer, x, top_k, decoding=True)
        shared = self.shared.get(layer)
        named = None if guess is None else self._stand_in(layer + 1)

        def compute(slots: mx.array) -> mx.array:
            ours = experts.adapted(adapt, indices, slots) if adapt else experts
            return ours.by_gate(shared.meanwhile(x, slots) if shared else x, slots)

        y = gates.experts(layer, indices, guess, named, compute)
        built.append((layer, indices))
        # The device starts on these while the next are built. MLX keeps Python a little ahead.
        if (len(built) - 1) % self._backend.layers_per_submit == 0:
            with self._waiting():
                mx.async_eval(y)
        return y

    def _stand_in(self, layer: int) -> list[int] | None:
        guesses = (observer.guess(layer) for observer in self._observers)
        return next((guess for guess in guesses if guess is not None), None)

    def _synchronous(self, layer: int, x: mx.array, indices: mx.array) -> mx.array:
        """The host waits for the router, and then fetches the experts that it chose."""
        began, decoding = time.perf_counter(), self.phase is Phase.DECODE
        if self._pass:
            self._pass.synchronous = True
        ids, ahead = self._route(layer, x, indices, decoding)
        waves = self._waves(layer, x, ids, ahead, decoding)
        if decoding:
            y = decode(self._pager, waves, x, ids, indices.shape, self._submit_early)
        else:  # Also a layer that is called outside any pass: prefill suits every size.
            y = prefill(self._pager, waves, x, ids, indices.shape, self._backend.tile_rows)
        self._timings.layer_seconds += time.perf_counter() - began
        return y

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
