"""The figures that a budget needs, from forward passes that are traced and never evaluated."""

import io
import sys
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from shard_tools import mlxlm
from shard_tools.routers import replace_module

from ..backends import stand_ins
from ..backends.base import Product
from ..errors import PagerError, UsageError
from ..memory.costs import Shape
from . import kvcache
from .kvcache.attention import with_our_caches


class _Spy(nn.Module):
    def __init__(self, original: nn.Module, seen: list[tuple[mx.array, mx.array]]):
        super().__init__()
        dict.update(self, original)
        self.compute, self.record = original.__call__, seen.append

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        self.record((x, indices))
        return self.compute(x, indices)


def measure(
    model: nn.Module, config: dict[str, Any], kv_bits: int | None, context: int | None = None
) -> Shape:
    modules = mlxlm.expert_modules(model)
    seen: list[tuple[mx.array, mx.array]] = []
    for path, module in modules:
        replace_module(model, path, _Spy(module, seen))
    head_dims, sinks = set[int](), list[bool]()

    def attention(queries: mx.array, keys: mx.array, values: mx.array, **rest: Any) -> None:
        sinks.append(rest.get("sinks") is not None)
        head_dims.add(queries.shape[-1] if queries.shape[-1] == values.shape[-1] else 0)

    try:
        logits, cache, quantized = stand_ins.run(
            SimpleNamespace(attention=attention), _trace, model, config["model_type"], kv_bits
        )
    finally:
        for path, module in modules:
            replace_module(model, path, module)
    merged = config | (config.get("text_config") or {})

    def largest(*keys: str) -> int:
        values = [merged.get(key) for key in keys]
        flat = [
            n for v in values for n in (v if isinstance(v, list) else [v]) if isinstance(n, int)
        ]
        return max(flat, default=0)

    projections = [p for _, module in modules for p in mlxlm.projections(module).values()]
    hidden = max(largest("hidden_size"), *(x.shape[-1] for x, _ in seen))
    layers, gated_delta = kvcache.describe(cache), _imports(model, "gated_delta_update")
    recurrent = any(layer.window == 1 for layer in layers)
    expands = _imports(model, "MultiLinear")
    return Shape(
        top_k=max(indices.shape[-1] for _, indices in seen),
        hidden=hidden,
        expert_width=max(min(p.input_dims, p.output_dims) for p in projections)
        if all(p.output_dims <= hidden for p in projections)
        else max(p.output_dims for p in projections),
        dense_width=largest("intermediate_size", "intermediate_size_mlp", "ffn_hidden_size"),
        heads=largest("num_attention_heads", "num_attention_heads_per_layer") or hidden // 64,
        vocabulary=logits.shape[-1],
        itemsize=max(x.itemsize for x, _ in seen),
        max_context=mlxlm.longest_context(config, context),
        cache=layers,
        kv_quantization=quantized,
        # Latent attention passes a part of its scores as a mask, which is then as large as they.
        plain_attention=not merged.get("kv_lora_rank")
        and _imports(model, "scaled_dot_product_attention"),
        head_dims=frozenset(head_dims),
        sinks=any(sinks),
        gated_delta=gated_delta,
        loops=recurrent and not gated_delta and _graph_lines(model, 4) > _graph_lines(model, 3),
        latent_width=expands * largest("kv_lora_rank"),
        expanded_width=expands * (largest("qk_nope_head_dim") + largest("v_head_dim")),
        products=frozenset(
            _product(m, seen[0][0]) for m in model.modules() if hasattr(m, "mode") and "scales" in m
        ),
    )


def _product(module: nn.Module, x: mx.array) -> Product:
    """Of a matrix's size, MLX's choice of kernel depends only on how it fills tiles of 128."""
    outputs, packed = module["weight"].shape[-2:]
    dtype, inputs = str(x.dtype).rpartition(".")[2], packed * 32 // module.bits
    sizes = 512 + outputs % 128, 512 + inputs % 128
    return Product(dtype, *sizes, module.group_size, module.bits, module.mode)


def _graph_lines(model: nn.Module, tokens: int) -> int:
    """A measure of a forward pass's nodes, which MLX offers no other way to count."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, model(mx.zeros((1, tokens), mx.int32), cache=kvcache.make(model)))
    return drawing.getvalue().count("\n")


def _imports(model: nn.Module, function: str) -> bool:
    """Whether the model's code uses this function or class of mlx-lm's."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    return any(hasattr(file, function) for file in files if file and "mlx_lm" in file.__name__)


def _trace(
    model: nn.Module, family: str, kv_bits: int | None
) -> tuple[mx.array, list[Any], tuple[int, int] | None]:
    token, cache = mx.zeros((1, 1), mx.int32), kvcache.make(model)
    try:
        logits = model(token, cache=cache)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise PagerError(
            f"mlx-lm can't run this {family} model here ({error}). Check its config.json; "
            "some families need a Mac."
        ) from error
    if not kv_bits:
        return logits, cache, None
    if not kvcache.device_can_quantize():
        raise UsageError("MLX can't use a quantised KV cache on this device. Drop --kv-bits.")
    for group_size in (64, 32):
        quantized = (group_size, kv_bits)
        cache = kvcache.quantize(kvcache.make(model), quantized)
        if any(isinstance(layer, mlxlm.cache.QuantizedKVCache) for layer in cache):
            try:
                return with_our_caches(model, token, cache=cache), cache, quantized
            except Exception:  # Each family fails in its own way.
                continue
    raise UsageError(f"The attention of {family} can't use a quantised KV cache. Drop --kv-bits.")
