"""Making any model route as a trace did, so that random weights page like real ones."""

import itertools

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools.routers import module_at, replace_module

from ..errors import UsageError
from ..model.runtime import Runtime
from ..paging.observer import Observer
from ..placement.simulation import Trace

# What the next layer's router gives on real Granite at 50% residency.
NAMED, WASTED = 0.8, 0.2
STAND_IN = f"a stand-in: {NAMED:.0%} of misses named a layer early, {WASTED} wasted reads a miss"


class Replay(Observer):
    """The router still runs and is still waited for; only its choices are replaced."""

    def __init__(self, trace: Trace, shape: tuple[int, int, int]):
        """`shape` is the model's layers, experts and top-k."""
        layers, experts, top_k = shape
        if len(trace.experts) < layers or (trace.num_experts, trace.experts.shape[2]) != (
            experts,
            top_k,
        ):
            raise UsageError(
                f"The trace has {len(trace.experts)} layers that choose {trace.experts.shape[2]} "
                f"of {trace.num_experts} experts; the model has {layers} that choose "
                f"{top_k} of {experts}. Record one from this model with --trace."
            )
        self.trace, self.cursors = trace, [0] * layers
        # Adding zero moves them to the device.
        self._ids = [mx.array(layer.astype(np.uint32)) + 0 for layer in trace.experts[:layers]]
        # A slice, because MLX keeps the smallest arrays in memory that it shares with the host.
        self._always = (mx.arange(4096) >= 0)[:top_k]
        mx.eval(self._ids, self._always)

    def seek(self, token: int) -> None:
        self.cursors[:] = [token] * len(self.cursors)

    def choose(self, layer: int, indices: mx.array) -> mx.array:
        start = self.cursors[layer]
        self.cursors[layer] = end = start + indices.size // indices.shape[-1]
        return self.instead(self._ids[layer][start:end], indices)

    def instead(self, ids: mx.array, indices: mx.array) -> mx.array:
        """`ids`, known no sooner than `indices`. Within a CUDA graph `mx.depends` orders nothing,
        and a layer's reads would start before its attention."""
        return mx.where(self._always, ids.reshape(indices.shape), indices)

    def coming(self, layer: int) -> list[int]:
        """The experts of `layer` for the tokens that the layer before has just taken."""
        return (
            self.trace.experts[layer, self.cursors[layer] : self.cursors[layer - 1]]
            .ravel()
            .tolist()
        )

    def wrap(self, model: nn.Module, paths: list[str]) -> None:
        """For a model that mep doesn't run, and that therefore takes no observers."""
        for layer, path in enumerate(paths):
            replace_module(model, path, _Replayed(module_at(model, path), self, layer))


class LookaheadStandIn(Observer):
    """The real guess has nothing to predict in a replay. It is still computed, and paid for."""

    def __init__(self, replay: Replay, runtime: Runtime):
        self._replay, self._is_resident = replay, runtime.is_resident
        random = np.random.default_rng(0)
        # Drawn ahead, so that the stand-in costs the timed run next to nothing.
        self._dice = itertools.cycle(random.random(65521).tolist())
        self._decoys = itertools.cycle(
            random.integers(replay.trace.num_experts, size=65521).tolist()
        )

    def guess(self, layer: int) -> list[int]:
        coming, named = dict.fromkeys(self._replay.coming(layer)), []
        for expert in coming:
            if next(self._dice) < NAMED:
                named.append(expert)
            if next(self._dice) < WASTED and not self._is_resident(layer, expert):
                wrong = (
                    e
                    for e in itertools.islice(self._decoys, 16)
                    if e not in coming and e not in named
                )
                named += itertools.islice((e for e in wrong if not self._is_resident(layer, e)), 1)
        return named


class _Replayed(nn.Module):
    def __init__(self, experts: nn.Module, replay: Replay, layer: int):
        super().__init__()
        dict.update(self, experts)
        self.inner, self.replay, self.layer = experts.__call__, replay, layer

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        return self.inner(x, self.replay.choose(self.layer, indices))
