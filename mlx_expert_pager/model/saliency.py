"""How much each expert adds to the model's work: its router weight × the norm of its output,
squared and summed over tokens. `--bake` keeps the experts that add most."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools.formats.catalog import Catalog
from shard_tools.routers import find_scorer, module_at, replace_module

from ..paging.observer import Observer


class Saliency(Observer):
    """Owns the sums. It wraps the model's routers for good, and is used by the thread that runs the
    model. A layer whose router can't be masked, and so can't be baked, stays at zero."""

    def __init__(self, model: nn.Module, catalog: Catalog):
        self._shape = catalog.shape
        self._logits: dict[int, mx.array] = {}
        # By layer, the choices and their weights until the experts have run. A layer-wise prefill
        # routes all of its chunks first.
        self._waiting: dict[int, list[tuple[mx.array, mx.array]]] = defaultdict(list)
        self._sums: dict[int, mx.array] = {}
        for index, layer in enumerate(catalog.layers):
            if path := find_scorer(model, layer.path, layer.num_experts):
                keep = partial(self._logits.__setitem__, index)
                replace_module(model, path, _Watched(module_at(model, path), keep))

    def choose(self, layer: int, indices: mx.array) -> mx.array:
        if (logits := self._logits.pop(layer, None)) is not None:
            chosen = mx.take_along_axis(logits.reshape(*indices.shape[:-1], -1), indices, axis=-1)
            self._waiting[layer].append((indices, mx.softmax(chosen.astype(mx.float32), axis=-1)))
        return indices

    def computed(self, layer: int, indices: mx.array, output: mx.array) -> None:
        if not (waiting := self._waiting[layer]):
            return
        if waiting[-1][0] is indices:
            del waiting[:-1]  # Left by a layer-wise prefill that broke off.
        added = waiting.pop(0)[1] * mx.linalg.norm(output.astype(mx.float32), axis=-1)
        added = mx.where(added < 1e15, added**2, 0)  # A gate that gives up leaves any values.
        self._sums[layer] = self._sums.get(layer, mx.zeros(self._shape[1])).at[indices].add(added)
        mx.async_eval(self._sums[layer])  # Or it would keep every output in memory.

    def take(self) -> np.ndarray:
        """`[layers, experts]`, since the last call."""
        sums, self._sums = self._sums, {}
        return np.array([sums.get(n, mx.zeros(self._shape[1])) for n in range(self._shape[0])])


class _Watched(nn.Module):
    def __init__(self, scorer: nn.Module, keep: Callable[[mx.array], None]):
        super().__init__()
        self.scorer, self._keep = scorer, keep

    def __call__(self, x: mx.array) -> mx.array:
        self._keep(logits := self.scorer(x))
        return logits
