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
    "qwen3next": "qwen3_next",
    "gemma4": "gemma4",
    "nemotron_h_moe": "nemotron_h",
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
    own = {
        "gpt-oss": {"layer_types": tiny.WINDOWS[:2]},
        "gemma4": {"layer_types": tiny.WINDOWS[:2], "num_key_value_heads": 2},
        "nemotron_h_moe": {"num_hidden_layers": 4},
    }.get(architecture, {})
    model, config = tiny.build(ARCHITECTURES[architecture], mx.float32, **SIZES | own | changes)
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
    gated_delta = {
        "ssm.conv_kernel": c["linear_conv_kernel_dim"],
        "ssm.state_size": c["linear_key_head_dim"],
        "ssm.group_count": c["linear_num_key_heads"],
        "ssm.time_step_rank": c["linear_num_value_heads"],
        "ssm.inner_size": c["linear_num_value_heads"] * c["linear_value_head_dim"],
        "full_attention_interval": 4,  # The converter's default, and not these models'.
        "rope.dimension_count": c["head_dim"] // 4,
    }
    own |= {
        "gpt-oss": {"attention.sliding_window": c["sliding_window"]},
        "granitemoe": {
            "attention.scale": c["attention_multiplier"],
            "embedding_scale": c["embedding_multiplier"],
            "residual_scale": c["residual_multiplier"],
            "logit_scale": c["logits_scaling"],
        },
        "qwen35moe": gated_delta,
        "qwen3next": gated_delta,
        "gemma4": {
            "attention.sliding_window": c["sliding_window"],
            "attention.sliding_window_pattern": [True, False],
            "attention.head_count_kv": [c["num_key_value_heads"], 1],
            "attention.key_length": c["global_head_dim"],
            "attention.key_length_swa": c["head_dim"],
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e4,
            "final_logit_softcapping": 30.0,
        },
        "nemotron_h_moe": {
            "ssm.conv_kernel": c["conv_kernel"],
            "ssm.state_size": c["ssm_state_size"],
            "ssm.group_count": c["n_groups"],
            "ssm.time_step_rank": c["mamba_num_heads"],
            "ssm.inner_size": c["mamba_num_heads"] * c["mamba_head_dim"],
            "expert_weights_norm": True,
            "expert_weights_scale": c["routed_scaling_factor"],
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


# mlx-lm's names for what the converter names itself, or finds under another name.
_OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.proj.weight": "ffn_gate_inp.weight",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
    "post_feedforward_layernorm_1.weight": "post_ffw_norm_1.weight",
    "post_feedforward_layernorm_2.weight": "post_ffw_norm_2.weight",
    "experts.switch_glu.gate_proj.weight": "ffn_gate_exps.weight",
    "experts.switch_glu.up_proj.weight": "ffn_up_exps.weight",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.switch_mlp.fc1.weight": "ffn_up_exps.weight",
    "mixer.switch_mlp.fc2.weight": "ffn_down_exps.weight",
}


def _reordered(architecture, name, values, c):
    if architecture in ("granitemoe", "nemotron_h_moe") and re.search("[qk]_proj", name):
        halves = values.reshape(-1, 2, c["head_dim"] // 2, values.shape[-1])
        return halves.swapaxes(1, 2).reshape(values.shape)
    values = -np.exp(values) if "A_log" in name else values
    values = values if values.size == 1 else values.squeeze()
    if architecture == "nemotron_h_moe" and re.search(r"A_log|\.D$|mixer.norm", name):
        return values.reshape(c["n_groups"] if "norm" in name else len(values), -1)
    if architecture != "qwen35moe":
        return values
    if re.search("in_proj_qkv|conv1d", name):
        return _dealt(values, c, 2 * c["linear_num_key_heads"] * 32)
    if re.search("in_proj_[zab]|dt_bias|A_log", name):
        return _dealt(values, c)
    return _dealt(values.T, c).T if "linear_attn.out_proj" in name else values


def tensors_of(architecture, model, c):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, c["num_hidden_layers"]), {}
    for name, array in mlxlm.parameters(model).items():
        name = name.removeprefix("language_model.")
        values = _reordered(architecture, name, np.array(array), c)
        layer, inner = (re.findall(r"layers\.(\d+)\.(.+)", name) or [("", "")])[0]
        if "in_proj_qkvz" in name:
            heads = values.reshape(c["linear_num_key_heads"], -1, values.shape[-1])
            cuts = [32, 64, 32 + heads.shape[1] // 2]
            *qkv, z = (part.reshape(-1, values.shape[-1]) for part in np.split(heads, cuts, 1))
            tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(qkv)
            name, values = f"blk.{layer}.attn_gate.weight", z
        elif inner in _OWN_NAMES:
            name = f"blk.{layer}.{_OWN_NAMES[inner]}"
        else:
            name = re.sub(r"\w+\.switch_(mlp|glu)", "mlp.experts", name)
            name = name.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
            name = names.get_name(name, (".weight", ".bias"))
        if architecture in ("gpt-oss", "qwen35moe", "qwen3next"):
            name = name.replace("ffn_norm", "post_attention_norm")
        tensors[name] = np.ascontiguousarray(values)
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.float32([1] * 8 + [1e30] * 24)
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
        plain = values.ndim == 1 or re.search(r"gate_inp|conv1d|\.bias|ssm_[ad]$|norm", name)
        chosen = Kind.F32 if plain else kind(name)
        writer.add_tensor(name, blocks(values, chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
