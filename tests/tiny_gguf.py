"""Tiny models as GGUF files, laid out as llama.cpp's converter and Ollama's lay them out.

tests/shard_tools/test_llama_cpp.py holds mep against the real converter.
"""

import re

import gguf
import mlx.core as mx
import numpy as np
import tiny
from gguf import GGMLQuantizationType as Kind
from tokenizers.pre_tokenizers import ByteLevel

from mlx_expert_pager.measure.synthetic import TEMPLATE
from shard_tools import mlxlm

ARCHITECTURES = {
    "qwen3moe": "qwen3_moe",
    "qwen35moe": "qwen3_5_moe",
    "gpt-oss": "gpt_oss",
    "granitemoe": "granitemoe",
    "olmoe": "olmoe",
}
# With as many value heads as key heads, or twice as many of both, a wrong order would not show.
SIZES = {"num_hidden_layers": 2, "linear_num_value_heads": 6, "num_key_value_heads": 1}
FILLER = [f"#{n}" for n in range(tiny.VOCABULARY - 258)]
TOKENS = [*sorted(ByteLevel.alphabet()), *FILLER, "<|im_start|>", "<|im_end|>"]
_SCALES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "Q4_K": (0, 2), "Q5_K": (0, 2)}


def build(architecture, **changes):
    layers = {"layer_types": tiny.WINDOWS[:2]} if architecture == "gpt-oss" else {}
    model, config = tiny.build(ARCHITECTURES[architecture], mx.float32, **SIZES | layers | changes)
    model.eval()
    return model, config.get("text_config", config)


def as_floats(model):
    """Turns every parameter of the model into float32, in place, and returns them."""
    model.set_dtype(mx.float32)
    for module in model.modules():
        if "scales" in module:
            parts = module.weight, module.pop("scales"), module.pop("biases", None)
            settings = module.group_size, module.bits, module.mode
            module.weight = mx.dequantize(*parts, *settings, dtype=mx.float32)
    return mlxlm.parameters(model)


def blocks(values, kind):
    """`values` as `kind`. The package can't quantise to every type, and those get random blocks."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
    data = np.random.default_rng(values.size).integers(0, 256, shape, np.uint8)
    each = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    for at in _SCALES.get(kind.name, (0,)):
        each[:, at : at + 2] = np.float16([1.3e-4]).view(np.uint8)
    return data


def metadata_of(architecture, c):
    own = {
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": c["head_dim"],
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "rope.freq_base": float(c["rope_theta"]),
        "expert_count": c["num_experts"],
        "expert_used_count": c["num_experts_per_tok"],
    }
    if scaling := c["rope_scaling"]:
        own |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(scaling["factor"]),
            "rope.scaling.original_context_length": scaling["original_max_position_embeddings"],
        }
    own |= {
        "gpt-oss": {"attention.sliding_window": c["sliding_window"]},
        "granitemoe": {
            "attention.scale": c["attention_multiplier"],
            "embedding_scale": c["embedding_multiplier"],
            "residual_scale": c["residual_multiplier"],
            "logit_scale": c["logits_scaling"],
        },
        "qwen35moe": {
            "ssm.conv_kernel": c["linear_conv_kernel_dim"],
            "ssm.state_size": c["linear_key_head_dim"],
            "ssm.group_count": c["linear_num_key_heads"],
            "ssm.time_step_rank": c["linear_num_value_heads"],
            "ssm.inner_size": c["linear_num_value_heads"] * c["linear_value_head_dim"],
            "full_attention_interval": 4,  # The converter's default, and not these models'.
            "rope.dimension_count": c["head_dim"] // 4,
        },
    }.get(architecture, {})
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in own.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [1] * (len(TOKENS) - 2) + [3, 3],
        "tokenizer.ggml.eos_token_id": len(TOKENS) - 1,
        "tokenizer.chat_template": TEMPLATE,
    }


def _dealt(values, c, first=0):
    """From `first` on, the rows belong to value heads, which llama.cpp deals to the key heads."""
    keys, rows = c["linear_num_key_heads"], values[first:]
    heads = rows.reshape(keys, c["linear_num_value_heads"] // keys, -1).swapaxes(0, 1)
    return np.concatenate([values[:first], heads.reshape(rows.shape)])


def tensors_of(architecture, model, c):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, c["num_hidden_layers"]), {}
    for name, array in mlxlm.parameters(model).items():
        values, name = np.array(array), name.removeprefix("language_model.")
        if architecture == "granitemoe" and re.search("[qk]_proj", name):
            halves = values.reshape(-1, 2, c["head_dim"] // 2, values.shape[-1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        elif re.search("in_proj_qkv|conv1d", name):
            values = _dealt(values.squeeze(), c, 2 * c["linear_num_key_heads"] * 32)
        elif re.search("in_proj_[zab]|dt_bias|A_log", name):
            values = _dealt(-np.exp(values) if "A_log" in name else values, c)
        elif "linear_attn.out_proj" in name:
            values = _dealt(values.T, c).T
        name = re.sub(r"\w+\.switch_mlp", "mlp.experts", name).replace("dt_bias", "dt_proj.bias")
        name = names.get_name(name.replace("sinks", "sinks.weight"), (".weight", ".bias"))
        if architecture in ("gpt-oss", "qwen35moe"):
            name = name.replace("ffn_norm", "post_attention_norm")
        tensors[name] = np.ascontiguousarray(values.squeeze())
    return tensors


def contents(architecture="qwen3moe", **changes):
    """A model of mlx-lm's, and its metadata and tensors for `write`."""
    model, config = build(architecture, **changes)
    return model, metadata_of(architecture, config), tensors_of(architecture, model, config)


def write(path, metadata, tensors, kind=lambda name: Kind.F32, **options):
    """`kind` chooses the type of each matrix that llama.cpp would quantise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        plain = values.ndim == 1 or re.search(r"gate_inp|conv1d|\.bias", name)
        chosen = Kind.F32 if plain else kind(name)
        writer.add_tensor(name, blocks(values, chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
