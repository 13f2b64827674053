"""mlx-lm's own expert module, computing with a pool's slots in place of its weights."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.formats.catalog import Layout
from shard_tools.mlxlm import Weights, switch_layers

from ..backends import Backend
from .tiles import in_tiles, tiled

# Takes a projection's name, input and output, the router's ids and whether they are sorted, and
# gives the output to use instead.
Adapt = Callable[[str, mx.array, mx.array, mx.array, bool], mx.array]


class Experts:
    """One layer's module on one pool's arrays. It keeps them alive, so a resize drops it."""

    def __init__(
        self,
        backend: Backend,
        module: nn.Module,
        layout: Layout,
        arrays: Weights,
        places: np.ndarray | None = None,
    ):
        """`places` gives each expert's row, for a layer that has all its experts in `arrays`."""
        self._backend, self._module, self._layout, self._arrays = backend, module, layout, arrays
        quantized = _Quantized if backend.compiles_experts else switch_layers.QuantizedSwitchLinear
        self._bound = _bind(module, layout, arrays, quantized)
        compiles = backend.compiles_experts and _is_plain(module, layout)
        self._compiled = _compiled_glu(layout) if compiles else None
        self._tensors = [arrays[spec.name] for spec in layout.tensors]
        self._slots = len(self._tensors[0])
        self._places = None
        self._adapter: tuple[Adapt, mx.array] | None = None  # With the expert in each slot.
        if places is not None and not np.array_equal(places, np.arange(len(places))):
            self._places = mx.array(np.minimum(places, self._slots - 1).astype(np.uint32))
        self._dtypes = {
            array.dtype
            for name, array in arrays.items()
            if name.endswith((".weight", ".scales")) and mx.issubdtype(array.dtype, mx.floating)
        }
        self._widen = backend.widens(layout)
        self._casts = backend.casts_weights and bool(self._dtypes - {mx.float32})
        # A bias of another type widens the next projection's input.
        self._met = self._dtypes | {a.dtype for name, a in arrays.items() if name.endswith(".bias")}

    def converts(self, x: mx.array) -> bool:
        """Whether the weights must change type, which MLX would do to the whole pool, and maybe
        before a gate has filled it. Any two types meet in float32."""
        return self._widen or (self._casts and self._met != {x.dtype})

    def adapted(self, adapt: Adapt, ids: mx.array, slots: mx.array | None = None) -> "Experts":
        """For one call, in which the experts `ids` have these slots, or else their own."""
        twin, slots = copy.copy(self), self._own_slots(ids) if slots is None else slots
        expert_in = mx.zeros(self._slots, mx.uint32)
        expert_in[slots.flatten()] = ids.flatten()
        twin._adapter, twin._compiled = (adapt, expert_in), None
        twin._bound = _adapted(copy.copy(self._bound), adapt, expert_in)
        return twin

    def by_expert(self, x: mx.array, ids: mx.array) -> mx.array:
        return self._run(x, self._own_slots(ids))

    def by_gate(self, x: mx.array, slots: mx.array) -> mx.array:
        """For slots that the host doesn't know, where nothing `converts`."""
        return self._run(x, slots)

    def by_slot(self, x: mx.array, slots: np.ndarray) -> mx.array:
        if not self.converts(x):
            return self._run(x, mx.array(slots))
        bound, renumbered = self._copied(slots)
        return self._widened(bound, x, mx.array(renumbered))

    def by_row(
        self, tokens: mx.array, token_of: np.ndarray, slots: np.ndarray, tile: int
    ) -> mx.array:
        """A row is one use of an expert by one of `tokens`. Each slot's rows come together."""
        if tile == 1:
            return self.by_slot(tokens[mx.array(token_of.astype(np.uint32))], slots[:, None])
        bound, slots = self._copied(slots) if self.converts(tokens) else (self._bound, slots)
        rows, places = in_tiles(slots, tile)
        # As one array, since each gets to a GPU by a page fault.
        numbers = np.concatenate([token_of[rows], slots[rows[::tile]], places]).astype(np.uint32)
        inputs, tiles, real = mx.split(mx.array(numbers), [len(rows), len(numbers) - len(places)])
        experts = functools.partial(tiled, bound, mlxlm.projections(self._module))
        return self._widened(experts, tokens[inputs], tiles)[real]

    def _copied(self, slots: np.ndarray) -> tuple[nn.Module, np.ndarray]:
        """The module on a copy of just these experts, and their places in it."""
        used, renumbered = np.unique(slots, return_inverse=True)
        rows = mx.array(used.astype(np.uint32))
        arrays = {name: array[rows] for name, array in self._arrays.items()}
        if self._widen:
            arrays = {
                name: array.astype(mx.float32) if array.dtype in self._dtypes else array
                for name, array in arrays.items()
            }
        bound = _bind(self._module, self._layout, arrays, _Quantized)
        if self._adapter:
            adapt, expert_in = self._adapter
            bound = _adapted(bound, adapt, expert_in[rows])
        return bound, renumbered.astype(np.uint32).reshape(slots.shape)

    def _widened(self, experts: Callable[..., mx.array], x: mx.array, slots: mx.array) -> mx.array:
        if self._widen:
            return experts(x.astype(mx.float32), slots).astype(x.dtype)
        return experts(x, slots)

    def _own_slots(self, ids: mx.array) -> mx.array:
        return ids if self._places is None else self._places[ids]

    def _run(self, x: mx.array, indices: mx.array) -> mx.array:
        # One token only: each shape is traced anew.
        if self._compiled and x.size == x.shape[-1]:
            return self._compiled(x, indices, *self._tensors)
        return self._backend.run(self._bound, x, indices)


class _Quantized(switch_layers.QuantizedSwitchLinear):
    """The same product. Left to itself, MLX numbers the input's rows anew for each call, and
    in decoding that takes more kernels than the products do."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if sorted_indices or "bias" in self or "global_scale" in self:
            return super().__call__(x, indices, sorted_indices)
        weights = self["weight"], self["scales"], self.get("biases")
        rows = _row_numbers(x.shape[:-2], indices.shape)
        return mx.gather_qmm(
            x, *weights, rows, indices, True, self.group_size, self.bits, self.mode
        )


@functools.cache
def _row_numbers(inputs: tuple[int, ...], indices: tuple[int, ...]) -> mx.array:
    rows = mx.arange(math.prod(inputs), dtype=mx.uint32).reshape(inputs)
    rows = mx.contiguous(mx.broadcast_to(rows, mx.broadcast_shapes(inputs, indices)))
    mx.eval(rows)
    return rows


def _bind(module: nn.Module, layout: Layout, arrays: Weights, quantized: type) -> nn.Module:
    """A copy of an expert module that computes with `arrays`, stacked in `layout`."""
    bound, settings = copy.copy(module), dict(layout.quantization)
    for name in mlxlm.projections(module):
        child = _blank(quantized if name in settings else switch_layers.SwitchLinear)
        if name in settings:
            child.group_size, child.bits, child.mode = settings[name]
            child.global_scale = None
        for key, array in arrays.items():
            if key.startswith(f"{name}."):
                setattr(child, key[len(name) + 1 :], array)
        bound[name] = child
    return bound


def _adapted(bound: nn.Module, adapt: Adapt, expert_in: mx.array) -> nn.Module:
    def project(
        name: str, plain: nn.Module, x: mx.array, slots: mx.array, sorted_indices: bool = False
    ) -> mx.array:
        # Sorted slots are not sorted experts.
        return adapt(name, x, plain(x, slots, sorted_indices), expert_in[slots], False)

    for name, plain in mlxlm.projections(bound).items():
        bound[name] = functools.partial(project, name, plain)
    return bound


def _is_plain(module: nn.Module, layout: Layout) -> bool:
    """The block whose activation mlx-lm fuses too. Compiling another could change its rounding."""
    return (
        type(module) is switch_layers.SwitchGLU
        and type(module.activation) is switch_layers.SwiGLU
        and not any(spec.name.endswith(".bias") for spec in layout.tensors)
    )


@functools.cache
def _compiled_glu(layout: Layout) -> Callable[..., mx.array]:
    """The block as one call, which spares Python's time. The tensors are arguments, because MLX's
    cache would keep captured ones alive."""
    module = _blank(switch_layers.SwitchGLU)
    module.activation = switch_layers.SwiGLU()
    module.gate_proj = module.up_proj = module.down_proj = _blank(switch_layers.SwitchLinear)
    names = [spec.name for spec in layout.tensors]

    def block(x: mx.array, ids: mx.array, *tensors: mx.array) -> mx.array:
        return _bind(module, layout, dict(zip(names, tensors)), _Quantized)(x, ids)

    return mx.compile(block)


def _blank(kind: Any) -> nn.Module:
    module = kind.__new__(kind)  # Its constructor would draw and quantise random weights.
    nn.Module.__init__(module)
    return module
