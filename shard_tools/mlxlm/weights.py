"""From a checkpoint's tensors to mlx-lm's, where the model's own `sanitize` doesn't reach."""

import re
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from .families import Family
from .modules import Weights, expert_modules, projections

CHOICE_BIAS = "choice_bias"  # Our name for the tensor of ERNIE's that mlx-lm drops.
OWN_HEAD = "own head"  # Of a model whose config says that it is tied. mlx-lm drops that too.
DROPPED = (CHOICE_BIAS, OWN_HEAD)
Sanitize = Callable[[nn.Module, Weights], Weights]
_PER_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.(weight|scales|biases|bias)")
# As transformers 5 holds them: one tensor for all of a layer's experts.
_FUSED = re.compile(r"(.+)\.experts\.(gate_up_proj|up_proj|down_proj)")
# What else mlx-lm may call a publisher's projection.
_PROJECTIONS = {
    "w1": ["gate_proj"],
    "w2": ["down_proj"],
    "w3": ["up_proj"],
    "up_proj": ["fc1"],
    "down_proj": ["fc2"],
}


def sanitized(model: nn.Module, family: Family | None, weights: Weights) -> Weights:
    """Still lazy. A tensor that is used as it is stored stays the same array."""
    weights = {renamed(family, key): array for key, array in weights.items()}
    own = getattr(type(model), "sanitize", lambda _, weights: weights)
    ours = _SANITIZERS.get(type(model).__module__.removeprefix("mlx_lm.models."))
    return _stack_experts(model, ours(model, own, weights) if ours else own(model, weights))


def renamed(family: Family | None, key: str) -> str:
    for pattern, name in family.renames if family else ():
        key = re.sub(pattern, name, key)
    return key


def projection_name(experts: nn.Module, name: str) -> str:
    known = projections(experts)
    return next((own for own in _PROJECTIONS.get(name, ()) if own in known), name)


def _stack_experts(model: nn.Module, weights: Weights) -> Weights:
    """Give each expert module one tensor for each of its projections."""
    homes = {
        path.rpartition(".")[0].removesuffix(".experts"): (path, module)
        for path, module in expert_modules(model)
    }

    def name_in(block: str, projection: str) -> str:
        path, module = homes[block]
        return f"{path}.{projection_name(module, projection)}"

    stacks: dict[str, dict[int, mx.array]] = {}
    rest = {}
    for key, array in weights.items():
        if (match := _PER_EXPERT.fullmatch(key)) and match[1] in homes:
            name = f"{name_in(match[1], match[3])}.{match[4]}"
            stacks.setdefault(name, {})[int(match[2])] = array
        elif (match := _FUSED.fullmatch(key)) and match[1] in homes:
            for projection, part in _unfused(match[2], array).items():
                rest[f"{name_in(match[1], projection)}.weight"] = part
        else:
            rest[key] = array
    return rest | {
        name: mx.stack([rows[i] for i in range(len(rows))]) for name, rows in stacks.items()
    }


def _unfused(name: str, array: mx.array) -> Weights:
    if name != "gate_up_proj":
        return {name: array}
    return dict(zip(("gate_proj", "up_proj"), mx.split(array, 2, axis=1)))


def _gpt_oss(model: nn.Module, own: Sanitize, weights: Weights) -> Weights:
    """Unquantised experts have a row for each input, and mlx-lm expects only the mxfp4 ones."""
    fused = {key for key in weights if _FUSED.fullmatch(key)}
    turned = {f"{key}.weight": weights.pop(key).swapaxes(1, 2) for key in fused}
    return own(model, weights | turned)


def _qwen3_next(model: nn.Module, own: Sanitize, weights: Weights) -> Weights:
    """Its `sanitize` takes a checkpoint without single experts for one of its own, and
    would leave its norms off by one."""
    single: Weights = {}
    for key, array in weights.items():
        if match := _FUSED.fullmatch(key):
            for name, stack in _unfused(match[2], array).items():
                single |= {f"{match[1]}.experts.{e}.{name}.weight": w for e, w in enumerate(stack)}
        else:
            single[key] = array
    return own(model, single)


def _qwen3_vl(model: nn.Module, own: Sanitize, weights: Weights) -> Weights:
    """Its `sanitize` knows only the publisher's experts, which have a row for each input, and
    transformers 5 saves them with one for each output."""
    args = model.language_model.args
    as_published = {
        "gate_up_proj": (args.hidden_size, 2 * args.moe_intermediate_size),
        "down_proj": (args.moe_intermediate_size, args.hidden_size),
    }
    kept = {key: array for key, array in weights.items() if key.startswith("language_model.")}
    fused = {key: match[2] for key in kept if (match := _FUSED.fullmatch(key))}
    if all(kept[key].shape[1:] == as_published[name] for key, name in fused.items()):
        kept |= {key: kept[key].swapaxes(1, 2) for key in fused}
    if args.tie_word_embeddings:
        kept = {key: array for key, array in kept.items() if ".lm_head." not in key}
    return kept


def _ernie(model: nn.Module, own: Sanitize, weights: Weights) -> Weights:
    """Its `sanitize` drops the bias with which experts are chosen."""
    biases = {
        f"{match[1]}.{CHOICE_BIAS}": array
        for key, array in weights.items()
        if (match := re.fullmatch(r"(model\.layers\.\d+\.mlp)\..*e_score_correction_bias", key))
    }
    return own(model, weights) | biases


def _bailing(model: nn.Module, own: Sanitize, weights: Weights) -> Weights:
    """transformers calls the output of both kinds of attention `dense`."""
    for key in [key for key in weights if key.endswith(".attention.A_log")]:
        attention = key.removesuffix("A_log")
        if f"{attention}dense.weight" in weights:
            weights[f"{attention}o_proj.weight"] = weights.pop(f"{attention}dense.weight")
    return own(model, weights)


_SANITIZERS = {
    "bailing_moe_v3": _bailing,
    "ernie4_5_moe": _ernie,
    "gpt_oss": _gpt_oss,
    "qwen3_next": _qwen3_next,
    "qwen3_vl_moe": _qwen3_vl,
}
