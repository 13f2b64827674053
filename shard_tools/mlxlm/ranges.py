"""Refusing a config whose numbers no model can have. One NaN gives the same token for ever."""

import math
import re
from collections.abc import Iterator
from typing import Any

from ..errors import ShardError

_FLOAT32 = 3e38
COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
TOP_K = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k"),
)
# A setting's name, and the least and the most that it may be.
_RANGES = (
    (r"rope_theta", 1.001, _FLOAT32),
    (r"\w*norm_eps(ilon)?", 0, 1),
    (r"alpha|factor|(long|short|low_freq|high_freq|attention)_factor", 1e-6, 1e9),
    (r"partial_rotary_factor", 0, 1),
    (r"beta_(fast|slow)", 0, 1e9),
    (r"logits_scaling|final_logit_softcapping|swiglu_limit", 1e-9, 1e9),
    (r"(attention|embedding|residual)_multiplier|(moe_)?routed_scaling_factor", 1e-9, 1e9),
    (r"num_(hidden_)?layers", 1, 4096),
    (r"hidden_size|vocab_size|num_(attention|key_value)_heads", 1, 2**24),
    (r"(original_)?max_position_embeddings", 2, 2**40),
    (r"sliding_window", 0, 2**40),
)


def check(config: dict[str, Any]) -> None:
    """Of a language model's own config, not of one that wraps it."""
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(key) or {}, dict):
            raise _absurd(key, config[key], "a table of settings")
    for name, value in _leaves(config):
        number = type(value) in (int, float)
        # Only a limit may be infinite.
        if number and not abs(value) < _FLOAT32 and ("limit" not in name or math.isnan(value)):
            raise _absurd(name, value, "a finite number")
        for pattern, least, most in _RANGES:
            if re.fullmatch(pattern, name) and not (number and least <= value <= most):
                raise _absurd(name, value, f"a number from {least:g} to {most:g}")
    experts = max((config[key] for key in COUNTS if type(config.get(key)) is int), default=0)
    for key in TOP_K:
        if experts and type(config.get(key)) is int and not 1 <= config[key] <= experts:
            raise _absurd(key, config[key], f"from 1 to its {experts} experts")


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if not key.endswith("_config"):
                yield from _leaves(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, name)
    elif value is not None:
        yield name, value


def _absurd(name: str, value: Any, wanted: str) -> ShardError:
    return ShardError(
        f"config.json has {name} = {value!r:.60}, and it must be {wanted}. Mend the file, or "
        "download it again."
    )
