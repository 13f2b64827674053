"""Nemotron 3, each of whose layers is one mixer: Mamba-2, attention or experts."""

import math
from typing import Any, ClassVar

from ..header import Stored
from ..metadata import Config
from .base import SIGMOID, Family, Parameter, log_of_negative

# Each kind of layer's letter in the config, by a tensor that only it has.
_LETTERS = {"ssm_a": "M", "attn_output": "*", "ffn_gate_inp": "E"}
_VECTORS = {
    ("ssm_dt", "bias"): ("dt_bias", None),
    ("ssm_a", ""): ("A_log", log_of_negative),
    ("ssm_d", ""): ("D", None),
    ("ssm_norm", "weight"): ("norm.weight", None),
    # Rounding this one to 16 bits would change which experts are chosen.
    ("exp_probs_b", "bias"): ("gate.e_score_correction_bias", lambda values: values),
}


class NemotronH(Family):
    model_type, pre_tokenizer, end_tokens = "nemotron_h", "pixtral", ("</s>",)
    gating, pairs_rope_neighbours = SIGMOID, True
    layers, attention, experts = "backbone.layers", "mixer", "mixer.switch_mlp"
    outside: ClassVar = {
        "token_embd": "backbone.embeddings",
        "output_norm": "backbone.norm_f",
        "output": "lm_head",
    }
    modules: ClassVar = {
        "attn_norm": "norm",
        "attn_output": "mixer.o_proj",
        "ssm_in": "mixer.in_proj",
        "ssm_conv1d": "mixer.conv1d",
        "ssm_out": "mixer.out_proj",
        "ffn_gate_inp": "mixer.gate",
        "ffn_up_shexp": "mixer.shared_experts.up_proj",
        "ffn_down_shexp": "mixer.shared_experts.down_proj",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    }
    projections: ClassVar = {"up": "fc1", "down": "fc2"}

    def __init__(self, metadata: dict[str, Any], tensors: dict[str, Stored]):
        if isinstance(metadata.get("nemotron_h_moe.expert_used_count"), list):
            raise NotImplementedError("another number of experts a token in each layer")
        super().__init__(metadata, tensors)

    def make_config(self) -> Config:
        config, own = super().make_config(), self.own
        del config["rope_theta"], config["rope_scaling"]  # Its attention has no positions.
        epsilon = config.pop("rms_norm_eps")
        letters = (
            next((letter for role, letter in _LETTERS.items() if self.has(layer, role)), "-")
            for layer in range(self.count)
        )
        return config | {
            "hybrid_override_pattern": "".join(letters),
            "layer_norm_epsilon": epsilon,
            "mamba_num_heads": own["ssm.time_step_rank"],
            "mamba_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
            "ssm_state_size": own["ssm.state_size"],
            "conv_kernel": own["ssm.conv_kernel"],
            "n_groups": own["ssm.group_count"],
            "mamba_proj_bias": self._has_bias("ssm_in"),
            "use_bias": self._has_bias("ssm_in"),
            "use_conv_bias": self._has_bias("ssm_conv1d"),
            "mlp_bias": self._has_bias("ffn_up_shexp"),
            "n_routed_experts": self.num_experts,
            "moe_intermediate_size": self.width("ffn_down_exps"),
            "n_shared_experts": 1,
            "moe_shared_expert_intermediate_size": self.width("ffn_down_shexp"),
            "moe_latent_size": own.get("moe_latent_size") or None,
            "n_group": own.get("expert_group_count") or 1,
            "topk_group": own.get("expert_group_used_count") or 1,
            "norm_topk_prob": own.get("expert_weights_norm", False),
            "routed_scaling_factor": own.get("expert_weights_scale") or 1.0,
        }

    def norm_epsilon(self) -> float:
        return self.own.get("attention.layer_norm_epsilon") or super().norm_epsilon()

    def neutral_settings(self) -> dict[str, tuple[Any, ...]]:
        settings = super().neutral_settings()
        return {key: values for key, values in settings.items() if not key.startswith("rope.")}

    def in_layer(self, layer: int, role: str, kind: str, stored: Stored) -> list[Parameter] | None:
        if (role, kind) in _VECTORS:  # llama.cpp gives some of them a second axis.
            name, function = _VECTORS[role, kind]
            shape = (math.prod(stored.shape),)
            return [Parameter(f"mixer.{name}", stored, shape=shape, function=function)]
        if (role, kind) == ("ssm_conv1d", "weight"):
            return [Parameter("mixer.conv1d.weight", stored, shape=(*stored.shape, 1))]
        return super().in_layer(layer, role, kind, stored)

    def _has_bias(self, role: str) -> bool:
        return any(name.endswith(f".{role}.bias") for name in self.tensors)
