"""The two ways in which LoRA adapters are saved, read into one: mlx-lm's, and PEFT's."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from shard_tools import mlxlm
from shard_tools.formats.tensorfile import Tensor

from ...errors import UsageError

Get = Callable[[str], mx.array]  # A tensor of the file by its name, in float32.
Pair = tuple[mx.array, mx.array]
Matrices = Callable[[Get], Pair]  # Those of one module, shaped as mlx-lm has them.
HALVES = ("lora_a", "lora_b")
ITS_OWN_MODEL = "Use it with the model that it was trained on."
_MERGE = "Make a model of it with PEFT's merge_and_unload and save_pretrained."
# Each of these makes PEFT compute something else than W + (α/r)·BA.
_NOT_PLAIN = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # Of `init_lora_weights`.
_PEFT_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?A(?:\.weight)?")
_SIGHT = re.compile(r"(^|\.)(visual|vision_\w+|embed_vision|multi_modal_projector)\.")
_HEARING = re.compile(r"(^|\.)(audio_\w+|embed_audio)\.")  # mep takes no sound.


@dataclass(frozen=True)
class Contents:
    modules: dict[str, Matrices]  # By their paths in the model.
    scale: float = 1.0
    folded_scales: list[float] = field(default_factory=list)  # Those that `modules` apply.
    adapts_tied_head: bool = True  # Whether a change to the embedding is one to the head too.
    adapts_sight: bool = False  # That part is not among `modules`.


def from_mlx_lm(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> Contents:
    scale = _finite(config["lora_parameters"]["scale"], "scale")
    paths = sorted({key.rpartition(".")[0] for key in tensors})
    if odd := tensors.keys() ^ {f"{path}.{half}" for path in paths for half in HALVES}:
        how = "has" if min(odd) in tensors else "lacks"
        raise UsageError(f"It {how} {min(odd)}, so it is not mlx-lm's LoRA. Train it again.")
    return Contents({path: partial(_as_stored, path) for path in paths}, scale)


def check_method(config: dict[str, Any]) -> None:
    """Refuses all that is not plain LoRA, by the name of its setting."""
    if "peft_type" not in config:
        if (method := str(config.get("fine_tune_type", "lora")).lower()) != "lora":
            raise UsageError(
                f"It is a {method} fine-tune, and mep applies only LoRA. Make a model of it with "
                "mlx_lm.fuse."
            )
        return
    unplain = {key: bool(config.get(key)) for key in _NOT_PLAIN} | {
        "peft_type": str(config["peft_type"]).upper() != "LORA",
        "bias": config.get("bias", "none") != "none",
        "init_lora_weights": config.get("init_lora_weights") not in _KEEP_THE_BASE,
    }
    if key := next((key for key, found in unplain.items() if found), None):
        raise UsageError(f"It has {key} = {config[key]}, and mep applies only plain LoRA. {_MERGE}")


def from_peft(
    config: dict[str, Any], tensors: Mapping[str, Tensor], model: nn.Module, model_config: Any
) -> Contents:
    modules: dict[str, Matrices] = {}
    single: dict[str, dict[int, Matrices]] = defaultdict(dict)  # Experts that have their own.
    names, scales = mlxlm.Names(model, model_config), []

    def scale_for(target: str, rank: int) -> float:
        alphas = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in alphas if re.fullmatch(rf"(.*\.)?({pattern})", target))
        alpha = _finite(next(own, config["lora_alpha"]), "lora_alpha")
        scales.append(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
        return scales[-1]

    for target, a, b in _peft_pairs(tensors):
        if _SIGHT.search(target) or _HEARING.search(target):
            continue
        rows, inputs = tensors[a].spec.shape
        if fused := re.fullmatch(r"(.+)\.experts(?:\.base_layer)*", target):
            count, name, parts = names.fused(fused[1], inputs, tensors[b].spec.shape[0], modules)
            scale = scale_for(f"{fused[1]}.experts.{name}", rows // count)
            modules |= {path: partial(_fused, a, b, scale, count, cut) for path, cut in parts}
        elif one := re.fullmatch(r"(.+)\.experts\.(\d+)\.(\w+)", target):
            matrices = partial(_plain, a, b, scale_for(target, rows))
            single[names.projection(one[1], one[3])][int(one[2])] = matrices
        else:
            modules[names.module(target)] = partial(_plain, a, b, scale_for(target, rows))
    for path, experts in single.items():
        count = max(names.num_experts(path), 1 + max(experts))
        modules[path] = partial(_stacked, experts, count)
    sight = any(map(_SIGHT.search, tensors))
    return Contents(modules, folded_scales=scales, adapts_tied_head=False, adapts_sight=sight)


def _peft_pairs(tensors: Mapping[str, Tensor]) -> list[tuple[str, str, str]]:
    """Each module as transformers names it, and the names of its two tensors."""
    pairs = [
        (match[1], key, re.sub(r"A(\.weight)?$", r"B\1", key))
        for key in sorted(tensors)
        if (match := _PEFT_KEY.fullmatch(key))
    ]
    # PEFT also saves a copy of an embedding that it adapts, which training leaves as it was.
    stored = {key for key in tensors if not key.endswith(".base_layer.weight")}
    if odd := stored ^ {key for _, *keys in pairs for key in keys}:
        how = "has" if min(odd) in tensors else "lacks"
        raise UsageError(f"It {how} {min(odd)}, so it is not plain LoRA. {_MERGE}")
    return pairs


def _finite(value: Any, name: str) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"its {name} is {number}")
    return number


def _as_stored(path: str, get: Get) -> Pair:
    return get(f"{path}.{HALVES[0]}"), get(f"{path}.{HALVES[1]}")


def _plain(a: str, b: str, scale: float, get: Get) -> Pair:
    return get(a).T, scale * get(b).T


def _fused(a: str, b: str, scale: float, count: int, outputs: slice, get: Get) -> Pair:
    """PEFT lays all the experts' ranks end to end: in A by expert, and in B by rank."""
    down, up = get(a), get(b)[outputs]
    up = up.reshape(len(up), -1, count).transpose(2, 0, 1)
    return down.reshape(count, -1, down.shape[1]), mx.contiguous(scale * up)


def _stacked(experts: dict[int, Matrices], count: int, get: Get) -> Pair:
    """Zeros fill up for an expert that has a lower rank, or no adapter."""
    pairs = {expert: matrices(get) for expert, matrices in experts.items()}
    rank = max(len(b) for _, b in pairs.values())
    nothing = [mx.zeros_like(matrix) for matrix in next(iter(pairs.values()))]
    rows = [pairs.get(expert, nothing) for expert in range(count)]
    down = [mx.pad(a.T, ((0, rank - len(b)), (0, 0))) for a, b in rows]
    return mx.stack(down), mx.stack([mx.pad(b.T, ((0, 0), (0, rank - len(b)))) for _, b in rows])
