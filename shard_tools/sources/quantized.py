"""Weights as publishers quantise them, turned into what mlx-lm builds a model from.

Integers in groups that MLX has keep their values and stay packed. Everything else is expanded to
the model's float type, lazily, and `--bits` may then quantise it. Activations are never quantised.
"""

import re

import mlx.core as mx

from ..errors import ShardError
from ..mlxlm import Config, Weights, text_of

MLX_GROUPS = (128, 64, 32)
_LEFT_TO_MLX_LM = ("mxfp4", "mxfp8", "modelopt", "awq", "gptq", "bitnet")
_DECODED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_FLOAT4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")  # Also left to it.
# What a scheme for activations or the KV cache stores, and what only says how to unpack.
_UNUSED = re.compile(
    r".*\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|weight_shape)"
)
_WAY_OUT = "Use the model's unquantised or MLX version, with --bits if you like."


def settings_of(config: Config) -> Config | None:
    """The publisher's settings, if `decode` is needed. An unknown method is refused."""
    settings = _declared(config)
    if config.get("quantization") or not settings:
        return None
    method = settings.get("quant_method")
    if method in _LEFT_TO_MLX_LM:
        _check_left_to_mlx_lm(method, settings)
        return None
    if method == "fp8":
        # Scales that are powers of two over 32 × 32 blocks are MLX's own mxfp8.
        blocks = settings.get("weight_block_size")
        is_mxfp8 = settings.get("scale_fmt") == "ue8m0" and blocks == [32, 32]
        # MiMo's scales have spare rows, which its own `sanitize` knows about.
        return None if is_mxfp8 or config.get("model_type") == "mimo_v2_flash" else settings
    if method != "compressed-tensors":
        raise _refusal(method or "a method with no name")
    if settings.get("format") in _FLOAT4_FORMATS:
        return None
    if (
        settings.get("transform_config")
        or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise _refusal("compressed-tensors with transforms or sparse storage")
    for group in (settings.get("config_groups") or {}).values():
        scheme, form = group.get("weights") or {}, group.get("format") or settings.get("format")
        widths = {"int": (2, 4, 8), "float": (8,)}.get(scheme.get("type", "int"), ())
        if form not in _DECODED_FORMATS or scheme.get("num_bits", 8) not in widths:
            raise _refusal(f"compressed-tensors as {form}, at {scheme.get('num_bits')} bits")
    return settings


def method_of(config: Config) -> str | None:
    """The publisher's name for its quantisation. MLX's own has none."""
    settings = _declared(config)
    return " as ".join(filter(None, (settings.get("quant_method"), settings.get("format")))) or None


def _declared(config: Config) -> Config:
    return config.get("quantization_config") or text_of(config).get("quantization_config") or {}


def _check_left_to_mlx_lm(method: str, settings: Config) -> None:
    """mlx-lm reads one variant of each of these, and would take another for it."""
    if method == "gptq":  # It unpacks these as if they were AWQ's, whose axes and order differ.
        raise _refusal("gptq")
    if method == "awq" and (
        settings.get("bits", 4) != 4 or str(settings.get("version", "gemm")).lower() != "gemm"
    ):
        raise _refusal(f"awq as {settings.get('version')}, at {settings.get('bits')} bits")
    if (
        method == "modelopt"
        and (algorithm := settings.get("quantization", settings).get("quant_algo")) != "NVFP4"
    ):
        raise _refusal(f"modelopt's {algorithm}")


def _refusal(method: str) -> ShardError:
    return ShardError(f"This model is quantised with {method}, which mep can't read. {_WAY_OUT}")


def decode(config: Config, weights: Weights) -> tuple[Config, Weights]:
    """The same model in mlx-lm's terms, ready for its `sanitize`."""
    settings, nested = settings_of(config) or {}, config.get("text_config") or {}
    name = config.get("torch_dtype") or config.get("dtype") or nested.get("dtype")
    dtype = getattr(mx, name if name in ("float16", "float32") else "bfloat16")
    weights = {k: v for k, v in weights.items() if not _UNUSED.fullmatch(k)}
    packed = None
    for key in [key for key in weights if key.endswith(("_scale_inv", ".weight_scale"))]:
        base, scales = key.removesuffix("_inv").removesuffix("_scale"), weights.pop(key)
        if scales.dtype == mx.uint8:  # Exponents alone.
            scales = 2.0 ** (scales.astype(mx.float32) - 127)
        zeros, order = weights.pop(f"{base}_zero_point", None), weights.pop(f"{base}_g_idx", None)
        if f"{base}_packed" in weights:
            scheme = _scheme(settings, base.removesuffix(".weight"))
            found = _unpack(weights, base, scales, zeros, order, scheme, dtype)
            packed = found or packed
        else:
            stored = weights[base]
            if stored.dtype not in (mx.uint8, mx.int8):
                raise ShardError(f"{base} has scales, but is not quantised. {_WAY_OUT}")
            values = (
                mx.from_fp8(stored, mx.float32)
                if stored.dtype == mx.uint8
                else stored.astype(mx.float32)
            )
            block = settings.get("weight_block_size") or _scheme(
                settings, base.removesuffix(".weight")
            ).get("block_structure")
            if zeros is not None and stored.dtype != mx.uint8:
                values -= _spread(zeros, values.shape, block, order)
            weights[base] = (values * _spread(scales, values.shape, block, order)).astype(dtype)
    if bare := next(
        (k for k, v in weights.items() if k.endswith("weight") and v.dtype in (mx.uint8, mx.int8)),
        None,
    ):
        raise ShardError(f"{bare} is quantised, and has no scales that mep knows of. {_WAY_OUT}")
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if nested:
        config["text_config"] = {k: v for k, v in nested.items() if k != "quantization_config"}
    # mlx-lm works out each module's own bits and groups from the shapes of its tensors.
    return config | ({"quantization": packed} if packed else {}), weights


def _scheme(settings: Config, module: str) -> Config:
    """That of the group that names `module`, or matches it, or else has all linear maps."""
    groups = (settings.get("config_groups") or {}).values()
    schemes = {t: g.get("weights") or {} for g in groups for t in g.get("targets") or ["Linear"]}
    patterns = [t for t in sorted(schemes) if t.startswith("re:") and re.match(t[3:], module)]
    return next((schemes[t] for t in (module, *patterns, "Linear") if t in schemes), {})


def _spread(
    values: mx.array, shape: tuple[int, ...], block: list[int] | None, order: mx.array | None
) -> mx.array:
    """Values that stand for a tensor, a row, a group or a block, as one for each weight."""
    values = values.astype(mx.float32)
    if values.size == 1:
        return values.reshape(())
    values = values[:, None] if values.ndim == 1 else values
    if order is not None:
        # An order that was never set is all -1.
        usual = mx.arange(shape[-1]) // (shape[-1] // values.shape[-1])
        return values[..., mx.where(order < 0, usual, order)]
    for axis in (-2, -1):
        count, size = values.shape[axis], shape[axis]
        span = block[axis] if block else size // count
        if count not in (1, size) and -(-size // span) != count:
            raise ShardError(
                f"Scales of the shape {values.shape} don't fit weights of {shape}. {_WAY_OUT}"
            )
        if count not in (1, size):
            values = mx.take(values, mx.arange(size) // span, axis=axis)
    return values


def _integers(packed: mx.array, bits: int, count: int) -> mx.array:
    """The first `count` of each row's unsigned values, which lie from the lowest bit up."""
    shifts = mx.arange(0, 32, bits, dtype=mx.uint32)
    return ((packed.view(mx.uint32)[..., None] >> shifts) & (2**bits - 1)).flatten(-2)[..., :count]


def _unpack(
    weights: Weights,
    base: str,
    scales: mx.array,
    zeros: mx.array | None,
    order: mx.array | None,
    scheme: Config,
    dtype: mx.Dtype,
) -> Config | None:
    """Replace one packed matrix in `weights`. Returns its settings if it stays packed."""
    packed, module, bits = (
        weights.pop(f"{base}_packed"),
        base.removesuffix(".weight"),
        scheme.get("num_bits"),
    )
    if bits is None:
        raise ShardError(f"The config doesn't say how {module} is quantised. {_WAY_OUT}")
    rows, width = packed.shape[0], packed.shape[1] * 32 // bits
    scales = mx.broadcast_to(scales.reshape(len(scales), -1), (rows, scales.size // len(scales)))
    group = scheme.get("group_size") if scales.shape[1] > 1 else width
    if not group or group * scales.shape[1] != width:
        raise ShardError(f"{module} is not packed as the config says it is. {_WAY_OUT}")
    # Weights and zero points are both stored with half their range added.
    offset = mx.array(2.0 ** (bits - 1))
    if zeros is not None:
        offset = _integers(zeros.T, bits, rows).T if zeros.dtype == mx.int32 else zeros + offset
    size = next((size for size in MLX_GROUPS if group % size == 0), None)
    # mlx-lm cuts latent attention's matrix in two, and would quantise the halves again.
    if size is None or order is not None or module.endswith("kv_b_proj"):
        values = _integers(packed, bits, width).astype(mx.float32) - _spread(
            offset, (rows, width), None, order
        )
        weights[base] = (values * _spread(scales, (rows, width), None, order)).astype(dtype)
        return None
    weights[base] = packed.view(mx.uint32)
    for kind, values in (("scales", scales), ("biases", -offset.astype(mx.float32) * scales)):
        weights[f"{module}.{kind}"] = mx.repeat(values, group // size, axis=1).astype(dtype)
    return {"group_size": size, "bits": bits, "mode": "affine"}
