"""mlx-lm's own expert module, computing with a pool's slots in place of its weights."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.catalog import Layout

from . import machine
from .kernels import Kernels


class Kernel:
    def __init__(
        self, module: nn.Module, layout: Layout, arrays: mlxlm.Weights, places: np.ndarray | None
    ):
        self._module, self._layout, self._arrays = module, layout, arrays
        self._bound = mlxlm.bind(module, layout, arrays)
        self._step = mlxlm.compiled(module, layout)
        self._tensors = [arrays[spec.name] for spec in layout.tensors]
        self._slots = len(next(iter(arrays.values())))
        self._places = None
        if places is not None and not np.array_equal(places, np.arange(len(places))):
            self._places = mx.array(np.minimum(places, self._slots - 1).astype(np.uint32))
        floats = (mx.float16, mx.bfloat16, mx.float32)
        self._dtypes = {
            array.dtype
            for name, array in arrays.items()
            if name.endswith((".weight", ".scales")) and array.dtype in floats
        }
        self._backend = machine.backend()
        self._widen = self._backend == "cpu" and needs_float32(layout)

    def converts(self, x: mx.array) -> bool:
        """Whether the weights must change type, which MLX would do to the whole pool."""
        return self._widen or (x.dtype == mx.float32 and bool(self._dtypes - {x.dtype}))

    def by_expert(self, x: mx.array, ids: mx.array) -> mx.array:
        return self._run(x, ids if self._places is None else self._places[ids])

    def __call__(self, x: mx.array, indices: mx.array, slots: list[int]) -> mx.array:
        """`slots` holds the same numbers as `indices`, flat."""
        # Metal picks its tiled kernel only with four rows or more for each matrix of the array.
        tiled = self._backend == "metal" and 64 <= len(slots) < 4 * self._slots
        if not (self.converts(x) or (tiled and len(slots) >= 4 * len(set(slots)))):
            return self._run(x, indices)
        used, renumbered = np.unique(slots, return_inverse=True)
        rows = mx.array(used.astype(np.uint32))
        arrays = {name: array[rows] for name, array in self._arrays.items()}
        indices = mx.array(renumbered.astype(np.uint32).reshape(indices.shape))
        if not self._widen:
            return mlxlm.bind(self._module, self._layout, arrays)(x, indices)
        wide = {
            name: array.astype(mx.float32) if array.dtype in self._dtypes else array
            for name, array in arrays.items()
        }
        y = mlxlm.bind(self._module, self._layout, wide)(x.astype(mx.float32), indices)
        return y.astype(x.dtype)

    def _run(self, x: mx.array, indices: mx.array) -> mx.array:
        # One token only: each shape is traced anew.
        if self._step and x.size == x.shape[-1]:
            return self._step(x, indices, *self._tensors)
        return self._bound(x, indices)


class FastKernel(Kernel):
    """The fast CPU kernels read weights of any type where they lie, and need no compiling."""

    def __init__(self, kernels: Kernels, *args: Any):
        super().__init__(*args)
        self._kernels = kernels
        self._bound = mlxlm.bind(self._module, self._layout, self._arrays, numbered=False)

    def converts(self, x: mx.array) -> bool:
        return False

    def _run(self, x: mx.array, indices: mx.array) -> mx.array:
        return self._kernels.run(self._bound, x, indices)


def needs_float32(layout: Layout) -> bool:
    """The CPU build multiplies unquantised experts in float32 only."""
    return any(s.name.endswith(".weight") and s.dtype in ("F16", "BF16") for s in layout.tensors)
