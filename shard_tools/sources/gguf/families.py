"""Each architecture's config, and how llama.cpp's converter renamed and reordered its tensors.

Everything here undoes that converter, so that the result is mlx-lm's model after `sanitize()`.
Ollama's own converter spells a few things differently, and those are read too.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import ShardError
from .header import Stored

Config = dict[str, Any]


@dataclass(frozen=True)
class Family:
    model_type: str
    pre_tokenizer: str  # For files that don't name theirs.
    router: str = "mlp.gate"
    experts: str = "mlp.switch_mlp"
    prefix: str = ""


_GPT_OSS = Family("gpt_oss", "gpt-4o", "mlp.router", "mlp.experts")
FAMILIES = {
    "qwen3moe": Family("qwen3_moe", "qwen2"),
    "qwen35moe": Family("qwen3_5_moe", "qwen35", prefix="language_model."),
    "gpt-oss": _GPT_OSS,
    "granitemoe": Family(
        "granitemoe", "refact", "block_sparse_moe.router.layer", "block_sparse_moe.switch_mlp"
    ),
    "olmoe": Family("olmoe", "olmo"),
}
_OLLAMA_NAMES = {"gptoss": _GPT_OSS}
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_RENAMED = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_out": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ssm_norm": "linear_attn.norm",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)(?:\.(weight|bias))?")
_UNUSED = ("v.", "mm.", "mtp.")  # Ollama keeps the vision tower and the draft head in the file.


@dataclass(frozen=True, eq=False)
class Parameter:
    """One of mlx-lm's parameters, and where in a stored tensor it comes from."""

    name: str
    stored: Stored
    stacked: bool = False  # Its first axis runs over the experts. The fields below are of one.
    rows: np.ndarray | None = None  # The stored row for each of its own.
    columns: np.ndarray | None = None
    shape: tuple[int, ...] | None = None  # If it has other axes of length one than the stored.
    function: Callable[[np.ndarray], np.ndarray] | None = None  # Its result stays in float32.

    def select(self, indices: np.ndarray) -> "Parameter":
        """These outputs: rows of a matrix, or items of a vector, which is stored as one row."""
        if indices.max() >= self.stored.shape[self.stacked]:
            raise ValueError(f"{self.stored.name} is smaller than the metadata says")
        if len(self.stored.shape) - self.stacked == 1:
            return replace(self, columns=indices)
        return replace(self, rows=indices)


def family_of(name: str, metadata: dict[str, Any]) -> Family:
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model" or architecture == "clip":
        what = "mmproj" if architecture == "clip" else kind
        raise ShardError(f"{name} is a GGUF {what} file, not a model. Name the model's own file.")
    if family := (FAMILIES | _OLLAMA_NAMES).get(str(architecture)):
        return family
    way_out = "Use the model's safetensors or MLX version."
    if not metadata.get(f"{architecture}.expert_count"):
        way_out = "This one has no experts to page: run it with llama.cpp."
    raise ShardError(
        f"{name} has the architecture {architecture!r}, and from GGUF mep reads only "
        f"{', '.join(FAMILIES)}. {way_out}"
    )


def make_config(family: Family, metadata: dict[str, Any], tensors: dict[str, Stored]) -> Config:
    """Flat, also for a family that nests it. Raises KeyError with the name of what is missing."""
    prefix = f"{metadata['general.architecture']}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    if any("hadamard" in key for key in metadata):
        raise NotImplementedError("weights that are rotated by a Hadamard matrix")
    hidden, heads = own["embedding_length"], own["attention.head_count"]
    layers = own["block_count"] - own.get("nextn_predict_layers", 0)
    width = tensors["blk.0.ffn_down_exps.weight"].shape[-1]
    if layers > len(tensors):
        raise ValueError(f"it claims {layers} layers")
    config = {
        "model_type": family.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        # Ollama gives one for each layer, with zero for the recurrent ones.
        "num_key_value_heads": int(np.max(own.get("attention.head_count_kv", heads))),
        "head_dim": own.get("attention.key_length", hidden // heads),
        "attention_bias": any(re.search(r"attn_q(kv)?\.bias", name) for name in tensors),
        "num_experts_per_tok": own["expert_used_count"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": own["context_length"],
        "rope_theta": own.get("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(own, "yarn" if family is _GPT_OSS else "linear"),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    experts = own["expert_count"]
    if not 0 < config["num_experts_per_tok"] <= experts:
        raise ValueError(f"a token can't use {config['num_experts_per_tok']} of {experts} experts")
    qwen = {"num_experts": experts, "moe_intermediate_size": width, "norm_topk_prob": True}
    match family.model_type:
        case "qwen3_moe":
            return config | qwen | {"decoder_sparse_step": 1, "mlp_only_layers": []}
        case "qwen3_5_moe":
            shared = tensors["blk.0.ffn_down_shexp.weight"].shape[-1]
            # The metadata says 4 if the original had only a list of its layers' kinds.
            full = (n for n in range(layers) if f"blk.{n}.ssm_a" not in tensors)
            qwen["full_attention_interval"] = next(full, layers) + 1
            return _qwen3_5(config | qwen | {"shared_expert_intermediate_size": shared}, own)
        case "gpt_oss":
            kinds = ("sliding_attention", "full_attention")
            return config | {
                "num_local_experts": experts,
                "sliding_window": own["attention.sliding_window"],
                "layer_types": [kinds[layer % 2] for layer in range(layers)],
            }
        case "granitemoe":
            return config | {
                "num_local_experts": experts,
                "logits_scaling": own["logit_scale"],
                "attention_multiplier": own.get("attention.scale", config["head_dim"] ** -0.5),
                "embedding_multiplier": own.get("embedding_scale", 1.0),
                "residual_multiplier": own.get("residual_scale", 1.0),
            }
    return config | {"num_experts": experts, "norm_topk_prob": False}


def _rope_scaling(own: dict[str, Any], usual: str) -> Config | None:
    kind, factor = own.get("rope.scaling.type", usual), own.get("rope.scaling.factor")
    if kind not in ("none", "linear", "yarn"):
        raise NotImplementedError(f"RoPE scaling of the type {kind}")
    if kind == "none" or not factor:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling |= {
            "original_max_position_embeddings": own.get(
                "rope.scaling.original_context_length", own["context_length"]
            ),
            "beta_fast": own.get("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": own.get("rope.scaling.yarn_beta_slow", 1.0),
        }
    return scaling


def _qwen3_5(config: Config, own: dict[str, Any]) -> Config:
    rope = {
        **(config.pop("rope_scaling") or {"rope_type": "default"}),
        "rope_theta": config.pop("rope_theta"),
        "partial_rotary_factor": own["rope.dimension_count"] / config["head_dim"],
    }
    return config | {
        "rope_parameters": rope,
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    }


def parameters(family: Family, config: Config, tensors: dict[str, Stored]) -> Iterator[Parameter]:
    """Raises NotImplementedError for a tensor that mlx-lm's model has no place for."""
    for stored in tensors.values():
        if stored.name.startswith(_UNUSED):
            continue
        layer = re.match(r"blk\.(\d+)\.", stored.name)
        if layer and int(layer[1]) >= config["num_hidden_layers"]:
            continue  # A layer that predicts further tokens.
        found: list[Parameter] = []
        if name := _NAME.fullmatch(stored.name):
            if layer:
                found = _in_layer(family, config, int(layer[1]), name[2], name[3], stored)
            elif name[2] in _OUTSIDE_LAYERS:
                found = [Parameter(f"{_OUTSIDE_LAYERS[name[2]]}.{name[3]}", stored)]
        if not found:
            raise NotImplementedError(f"the tensor {stored.name}")
        prefix = family.prefix + (f"model.layers.{layer[1]}." if layer else "")
        yield from (replace(each, name=prefix + each.name) for each in found)


def _in_layer(
    family: Family, config: Config, layer: int, role: str, kind: str | None, stored: Stored
) -> list[Parameter]:
    def at(module: str, **more: Any) -> Parameter:
        return Parameter(f"{module}.{kind}", stored, **more)

    if role in _RENAMED:
        return [at(_RENAMED[role])]
    if role == "ffn_gate_inp":
        return [at(family.router)]
    if role == "ffn_gate_inp_shexp":
        return [at("mlp.shared_expert_gate", shape=(1, config["hidden_size"]))]
    if role == "attn_sinks":
        return [Parameter("self_attn.sinks", stored)]
    if role in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"):
        return [at(f"{family.experts}.{role.split('_')[1]}_proj", stacked=True)]
    # The first of Ollama's gpt-oss files have this tensor too, but interleaved.
    if role == "ffn_gate_up_exps" and family is not _GPT_OSS:
        halves = zip(("gate", "up"), np.arange(stored.shape[1]).reshape(2, -1))
        return [at(f"{family.experts}.{n}_proj", stacked=True).select(rows) for n, rows in halves]
    if (layer + 1) % config.get("full_attention_interval", 1):
        return _linear_attention(config, role, stored)
    if role not in ("attn_q", "attn_k", "attn_v", "attn_qkv"):
        return []
    found, start, head = [], 0, config["head_dim"]
    for letter in role.removeprefix("attn_"):
        heads = config["num_attention_heads" if letter == "q" else "num_key_value_heads"]
        gated = letter == "q" and family.model_type == "qwen3_5_moe"
        rows = start + np.arange(heads * head * (2 if gated else 1))
        start += len(rows)
        if family.model_type == "granitemoe" and letter != "v":
            # llama.cpp's RoPE turns neighbours together, and mlx-lm's the two halves of a head.
            rows = rows.reshape(heads, head // 2, 2).swapaxes(1, 2).ravel()
        found.append(at(f"self_attn.{letter}_proj").select(rows))
    if start != stored.shape[0]:
        raise ValueError(f"{stored.name} is larger than the metadata says")
    return found


def _linear_attention(config: Config, role: str, stored: Stored) -> list[Parameter]:
    """mlx-lm keeps the value heads of one key head together, and llama.cpp deals them out."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    heads = np.arange(values).reshape(-1, keys).T.ravel()
    channels = (
        np.arange(values * config["linear_value_head_dim"]).reshape(values, -1)[heads].ravel()
    )
    before = 2 * keys * config["linear_key_head_dim"]  # Queries and keys stay where they are.
    mixed = np.concatenate([np.arange(before), before + channels])

    def at(name: str, **more: Any) -> Parameter:
        return Parameter(f"linear_attn.{name}", stored, **more)

    match role:
        case "attn_qkv":
            return [at("in_proj_qkv.weight").select(mixed)]
        case "attn_gate":
            return [at("in_proj_z.weight").select(channels)]
        case "ssm_alpha" | "ssm_beta":
            return [at(f"in_proj_{role[4]}.weight").select(heads)]
        case "ssm_conv1d":
            return [at("conv1d.weight", shape=(*stored.shape, 1)).select(mixed)]
        case "ssm_dt":
            return [at("dt_bias").select(heads)]
        case "ssm_a":
            return [at("A_log", function=lambda stored: np.log(-stored)).select(heads)]
        case "ssm_out" if stored.shape[-1] == len(channels):
            return [at("out_proj.weight", columns=channels)]
    return []
