"""An architecture's own metadata: RoPE's settings, and a guard against ignoring any other."""

import math
from typing import Any

Config = dict[str, Any]

# Keys that change the mathematics, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["attention.causal", "attention.rope_pattern"], (True,)),
    **dict.fromkeys(["attention.clamp_kqv", "attention.max_alibi_bias"], (0,)),
    **dict.fromkeys(["attention.sliding_window", "attention.shared_kv_layers"], (0,)),
    **dict.fromkeys(["attention.temperature_scale", "attn_logit_softcapping"], (0,)),
    **dict.fromkeys(["final_logit_softcapping", "router_logit_softcapping"], (0,)),
    **dict.fromkeys(["leading_dense_block_count", "embedding_length_per_layer_input"], (0,)),
    **dict.fromkeys(["swiglu_clamp_exp", "swiglu_clamp_shexp", "moe_latent_size"], (0,)),
    **dict.fromkeys(["logit_scale", "embedding_scale", "residual_scale"], (0, 1)),
    **dict.fromkeys(["expert_weights_scale", "expert_group_count"], (0, 1)),
    **dict.fromkeys(["rope.scaling.alpha", "rope.scaling.yarn_log_multiplier"], (0,)),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.attn_factor": (1,),
}


class Metadata:
    """The keys under `ARCHITECTURE.`, without that prefix. It remembers which have been read."""

    def __init__(self, metadata: dict[str, Any]):
        self._prefix = prefix = f"{metadata['general.architecture']}."
        self._values = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def refuse_unread(self, neutral: dict[str, tuple[Any, ...]]) -> None:
        """Raises NotImplementedError for a setting that the config doesn't carry. `neutral` has
        the values that the family's own mathematics gives to further keys."""
        for key, allowed in (_NEUTRAL | neutral).items():
            if key in self._values and key not in self._read:
                value = self._values[key]
                each = value if isinstance(value, list) else [value]
                if not all(any(_close(one, fine) for fine in allowed) for one in each):
                    raise NotImplementedError(f"{self._prefix}{key} set to {value}")


def _close(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=1e-6)  # The file holds float32.


def rope_scaling(own: Metadata, usual: str) -> Config | None:
    """As transformers spells it. `usual` is the type of a file that gives only a factor."""
    kind = own.get("rope.scaling.type", usual)
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind not in ("none", "linear", "yarn"):
        raise NotImplementedError(f"RoPE scaling of the type {kind}")
    if kind == "none" or not factor:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return scaling
    scaling |= {
        "original_max_position_embeddings": own.get(
            "rope.scaling.original_context_length", own["context_length"]
        ),
        "beta_fast": own.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": own.get("rope.scaling.yarn_beta_slow", 1.0),
    }
    if (truncate := own.get("rope.scaling.yarn_truncate")) is not None:
        scaling["truncate"] = truncate
    # The first replaces YaRN's own factor, and the second multiplies it.
    stated, extra = own.get("rope.scaling.yarn_attn_factor"), own.get("rope.scaling.attn_factor", 1)
    if stated is not None or extra != 1:
        usual_factor = 1 + 0.1 * math.log(max(factor, 1))
        scaling["attention_factor"] = extra * (usual_factor if stated is None else stated)
    return scaling
