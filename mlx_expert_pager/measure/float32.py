"""Running a paged model in float32 with ordinary matrix products, to measure quality on the CPU.

The CPU build's quantised kernels accumulate in 16 bits, which blurs small differences, and BLAS
is far faster than they are. Weights are widened as they are used, and not kept.
"""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.routers import replace_module

from ..runtime.kernel import Kernel
from ..runtime.layer import WAVE
from ..runtime.loading import runtime_of


def _wide(parts: dict[str, Any], settings: tuple[int, int, str] | None) -> mx.array:
    if settings is None:
        return parts["weight"].astype(mx.float32)
    scales, biases = parts["scales"], parts.get("biases")
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    return mx.dequantize(parts["weight"], scales, biases, *settings).astype(mx.float32)


class _Wide(nn.Module):
    def __init__(self, parts: dict[str, Any], settings: tuple[int, int, str] | None):
        super().__init__()
        dict.update(self, parts)
        object.__setattr__(self, "settings", settings)  # A module would take it for a parameter.

    def as_linear(self, x: mx.array, *_: Any, **__: Any) -> mx.array:
        y = x.astype(mx.float32) @ _wide(self, self.settings).T
        return y + self.bias if "bias" in self else y

    __call__ = as_linear


class _WideEmbedding(_Wide):
    def __call__(self, x: mx.array, *_: Any, **__: Any) -> mx.array:
        return _wide({name: array[x] for name, array in self.items()}, self.settings)


class _WideKernel(Kernel):
    def converts(self, x: mx.array) -> bool:
        return True

    def __call__(self, x: mx.array, indices: mx.array, slots: list[int]) -> mx.array:
        tokens, flat, settings = (
            x.reshape(-1, x.shape[-1]),
            np.array(slots),
            dict(self._layout.quantization),
        )
        outputs, placed = [], []
        for slot in dict.fromkeys(slots):
            expert = copy.copy(self._module)
            for name in mlxlm.projections(self._module):
                mine = (item for item in self._arrays.items() if item[0].startswith(f"{name}."))
                parts = {key.partition(".")[2]: array[slot] for key, array in mine}
                expert[name] = _Wide(parts, settings.get(name))
            rows = np.flatnonzero(flat == slot)
            inputs = tokens[mx.array(rows // indices.shape[-1])]
            outputs.append(expert(inputs, mx.zeros((len(rows), 1), mx.uint32)))
            placed.append(rows)
        back = mx.array(np.argsort(np.concatenate(placed)))
        return mx.concatenate(outputs)[back].reshape(*indices.shape, -1)


def widen(model: nn.Module) -> int:
    """Returns the bytes that the widened weights take at one time."""
    runtime, largest = runtime_of(model), 0
    for path, module in model.named_modules():
        quantized = isinstance(module, (nn.QuantizedLinear, nn.QuantizedEmbedding))
        if quantized or type(module) in (nn.Linear, nn.Embedding):
            settings = (module.group_size, module.bits, module.mode) if quantized else None
            kind = _WideEmbedding if "Embedding" in type(module).__name__ else _Wide
            replace_module(model, path, kind(mlxlm.parameters(module), settings))
            largest = max(largest, module.weight.size * (32 // module.bits if quantized else 1))
    for layer in runtime.layers:
        layer.kernel_class = _WideKernel
    shape = runtime.plan.shape
    return 4 * (largest + 2 * WAVE * 3 * shape.hidden * shape.expert_width)
