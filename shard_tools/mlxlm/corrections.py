"""Settings that mlx-lm's classes don't read, honoured on the model once it is built."""

import re
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from ..errors import ShardError
from . import rope
from .imports import activations
from .modules import Weights, expert_modules
from .settings import Config, family_of, longest_context, text_of, top_k, translate
from .weights import CHOICE_BIAS

# The linear maps to which each of these settings gives a bias.
_BIASES = {
    "attention_bias": r".*\.self_attn\.[qkvo]_proj",
    "qkv_bias": r".*\.self_attn\.[qkv]_proj",
    "lm_head_bias": r"lm_head",
    "mlp_bias": r".*\.mlp\.(shared_experts\.)?(gate|up|down)_proj",
}
_LINEAR = (nn.Linear, nn.QuantizedLinear)


def correct(model: nn.Module, config: Config, context: int | None = None) -> list[str]:
    """Returns the settings for which the model had to be changed. It reads no weight."""
    if family_of(config) is None:
        _refuse_ignored_scaling(model, config)
        return []
    kind = config["model_type"]
    # Under the older name, Hunyuan's own code leaves a lone expert's weight as it is.
    scales = kind == "hunyuan_v1_moe" or (kind == "hunyuan" and top_k(config) > 1)
    done = {
        f"rope for {longest_context(config, context)}": _correct_rope(model, config, context),
        "swiglu": _correct_swiglu(model, config),
        "unscaled weights": kind == "jamba" and _route(model, _jamba_block),
        "scaled weights": scales and _route(model, _hunyuan_block),
        CHOICE_BIAS: any(CHOICE_BIAS in m for m in model.modules()) and _route(model, _ernie_block),
    }
    return [name for name, changed in done.items() if changed]


def fit_parameters(model: nn.Module, config: Config, weights: Weights) -> None:
    """Add or remove the biases and the output head, where the config and the weights agree."""
    text = text_of(config)
    for path, module in model.named_modules():
        if not isinstance(module, _LINEAR):
            continue
        settings = [text.get(key) for key, at in _BIASES.items() if re.fullmatch(at, path)]
        if f"{path}.bias" in weights and "bias" not in module and True in settings:
            module.bias = mx.zeros(len(module.weight))
        elif f"{path}.bias" not in weights and "bias" in module and False in settings:
            del module["bias"]
    for path, module in model.named_modules():
        if (bias := weights.get(f"{path}.{CHOICE_BIAS}")) is not None:
            module.choice_bias = bias
        head = f"{path}.lm_head.weight".lstrip(".")
        if text.get("tie_word_embeddings") and "lm_head" in module and head not in weights:
            module.lm_head = TiedHead(module.get("model") or module["backbone"])


class TiedHead(nn.Module):
    """The embedding as the output head. It is looked up at each call, so that an adapter or a
    stand-in that takes the embedding's place is seen."""

    def __init__(self, body: nn.Module):
        super().__init__()
        object.__setattr__(self, "body", body)  # As a child, its parameters would count twice.

    def __call__(self, x: mx.array) -> mx.array:
        return (self.body.get("embed_tokens") or self.body["embeddings"]).as_linear(x)


def _refuse_ignored_scaling(model: nn.Module, config: Config) -> None:
    """For a family that is run as mlx-lm reads it."""
    settings, kind = rope.settings_of(text_of(config)), config["model_type"]
    scaling = settings["rope_type"]
    # Dynamic scaling acts only past the model's own context.
    if config.get("model_file") or scaling in ("default", "dynamic") or settings.get("factor") == 1:
        return
    ropes = [m for m in model.modules() if type(m).__name__.endswith(("RoPE", "RotaryEmbedding"))]
    ignored = all(type(module) is nn.RoPE and module.scale == 1 for module in ropes)
    if ignored or (kind.startswith("deepseek_v41") and scaling != "yarn"):
        raise ShardError(
            f"config.json has {scaling} RoPE scaling, which mep can't honour for a {kind} model. "
            "Remove its rope_scaling, or run this model with transformers."
        )


def _correct_rope(model: nn.Module, config: Config, context: int | None) -> bool:
    translated = text_of(translate(config))
    # Some classes were given another `rope_scaling`, only so that they could be built.
    text: Config = translated | {"rope_scaling": text_of(config).get("rope_scaling")}
    if rope.is_per_layer(text) and not text.get("layer_types"):
        return False
    found: dict[tuple[object, ...], nn.Module | None] = {}
    for path, holder in model.named_modules():
        layer = re.search(r"\.layers\.(\d+)\.", path)
        for name in ("rope", "index_rope"):
            if not layer or "vision" in path or (module := holder.get(name)) is None:
                continue
            kind = text["layer_types"][int(layer[1])] if rope.is_per_layer(text) else None
            role = (kind, name, type(holder))
            if role not in found:
                settings = rope.settings_of(text, kind)
                order = text.get("rope_interleave") if hasattr(holder, "kv_lora_rank") else None
                known = "rope_theta" in settings
                found[role] = rope.correction(module, settings, order, context) if known else None
            if found[role] is not None:
                holder[name] = found[role]
    return any(module is not None for module in found.values())


def _route(model: nn.Module, call: Callable[[nn.Module, mx.array], mx.array]) -> bool:
    """Give this model's MoE blocks another `__call__`."""
    blocks = [module for module in model.modules() if "switch_mlp" in module]
    corrected = type(type(blocks[0]).__name__, (type(blocks[0]),), {"__call__": call})
    for block in blocks:
        object.__setattr__(block, "__class__", corrected)
    return True


def _jamba_block(self: nn.Module, x: mx.array) -> mx.array:
    """mlx-lm scales the chosen experts' weights to a sum of one, and Jamba doesn't."""
    scores = mx.softmax(self.router(x), axis=-1, precise=True)
    chosen = _top(scores, self.num_experts_per_tok)
    return (self.switch_mlp(x, chosen) * mx.take_along_axis(scores, chosen, -1)[..., None]).sum(-2)


def _hunyuan_block(self: nn.Module, x: mx.array) -> mx.array:
    """Hunyuan scales the chosen experts' weights to a sum of one, and mlx-lm doesn't."""
    scores = self.gate(x).astype(mx.float32)
    chosen = _top(scores, self.top_k)
    weights = mx.softmax(mx.take_along_axis(scores, chosen, -1), axis=-1)
    y = (self.switch_mlp(x, chosen) * weights[..., None]).sum(-2).astype(x.dtype)
    return y + self.shared_mlp(x) if self.use_shared_mlp else y


def _ernie_block(self: nn.Module, x: mx.array) -> mx.array:
    """Experts are chosen with a bias, and weighed without it."""
    scores = self.gate_act(self.gate(x).astype(mx.float32))
    chosen = _top(scores + self.choice_bias.reshape(-1), self.k)
    weights = mx.take_along_axis(scores, chosen, -1)
    weights = weights / mx.maximum(weights.sum(-1, keepdims=True), 1e-12)
    y = (self.switch_mlp(x, chosen) * weights[..., None]).sum(-2).astype(x.dtype)
    return y if self.shared_experts is None else y + self.shared_experts(x)


def _top(scores: mx.array, k: int) -> mx.array:
    return mx.stop_gradient(mx.argpartition(-scores, kth=k - 1, axis=-1)[..., :k])


def _correct_swiglu(model: nn.Module, config: Config) -> bool:
    if config["model_type"] != "gpt_oss":
        return False
    wanted = config.get("swiglu_alpha") or 1.702, config.get("swiglu_limit") or 7.0
    if wanted == (1.702, 7.0):
        return False
    for _, module in expert_modules(model):
        module.activation = activations.SwigluOAI(*wanted)
    return True
