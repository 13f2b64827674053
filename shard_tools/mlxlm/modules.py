"""Finding the parts of a model that mlx-lm has built."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..formats.arrays import spec_of
from ..formats.catalog import Layout, Quantization
from ..formats.tensorfile import Spec
from .imports import switch_layers

Weights = dict[str, mx.array]


def parameters(model: nn.Module) -> Weights:
    return dict(tree_flatten(model.parameters()))


def evaluate(model: nn.Module, but: Sequence[nn.Module] = ()) -> None:
    """Leave no lazy array in the model, except in the modules `but`.

    Only the thread that made a lazy array can compute it, and `parameters()` leaves out those
    that a module derives for itself, such as scaled RoPE's frequencies.
    """
    arrays, seen = [], set(map(id, but))
    pending: list[Any] = [model]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, mx.array):
            arrays.append(value)
        elif isinstance(value, (dict, list, tuple)):
            pending += value.values() if isinstance(value, dict) else value
        if isinstance(value, nn.Module) or type(value).__module__.startswith("mlx_lm."):
            pending += getattr(value, "__dict__", {}).values()
    mx.eval(arrays)


def expert_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules to page, found by type, in the order of their layers."""
    kinds = (switch_layers.SwitchGLU, switch_layers.SwitchMLP)
    found = [(path, module) for path, module in model.named_modules() if isinstance(module, kinds)]
    return sorted(found, key=lambda pair: [part.zfill(9) for part in pair[0].split(".")])


def projections(module: nn.Module) -> dict[str, nn.Module]:
    kinds = (switch_layers.SwitchLinear, switch_layers.QuantizedSwitchLinear)
    return {name: child for name, child in module.items() if isinstance(child, kinds)}


def stacks(module: nn.Module) -> Weights:
    """The module's tensors that have one row for each expert."""
    return {
        f"{name}.{kind}": array
        for name, projection in projections(module).items()
        for kind, array in parameters(projection).items()
    }


def layout_of(module: nn.Module) -> Layout:
    specs = [spec_of(name, array) for name, array in stacks(module).items()]
    quantization = {
        name: Quantization(child.group_size, child.bits, child.mode)
        for name, child in projections(module).items()
        if "scales" in child
    }
    return Layout.of([Spec(s.name, s.dtype, s.shape[1:]) for s in specs], quantization)
