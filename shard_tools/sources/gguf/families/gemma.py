"""Gemma 4, whose sliding and full layers have heads of different sizes."""

from typing import Any, ClassVar

import numpy as np

from ..header import Stored
from ..metadata import Config
from .base import Family, Parameter

# The share of a full layer's head that RoPE turns. The metadata lacks it: the converter writes it
# into a tensor of divisors instead, which is checked once the weights are there.
_TURNED = 0.25
_SCALES = {
    ("ffn_gate_inp", "scale"): "router.scale",
    ("ffn_down_exps", "scale"): "router.per_expert_scale",
    ("layer_output_scale", "weight"): "layer_scalar",
}


class Gemma4(Family):
    model_type, pre_tokenizer, prefix = "gemma4", "gemma4", "language_model."
    end_tokens, experts = ("<eos>", "<turn|>", "<|tool_response>"), "experts.switch_glu"
    modules: ClassVar = Family.modules | {
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm": "post_feedforward_layernorm",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "router.proj",
    }

    def make_config(self) -> Config:
        config, own = super().make_config(), self.own
        if config.pop("rope_scaling"):
            raise NotImplementedError("RoPE scaling on Gemma 4")
        slides = own["attention.sliding_window_pattern"][: self.count]
        sliding, full = slides.index(True), slides.index(False)
        key_heads = np.broadcast_to(own["attention.head_count_kv"], own["block_count"]).tolist()
        rope = {
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": config.pop("rope_theta"),
                "partial_rotary_factor": _TURNED,
            },
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": own.get("rope.freq_base_swa", 10000.0),
            },
        }
        del config["num_experts_per_tok"]
        return config | {
            "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
            "sliding_window": own["attention.sliding_window"],
            "rope_parameters": rope,
            "head_dim": own["attention.key_length_swa"],
            "global_head_dim": own["attention.key_length"],
            "num_key_value_heads": key_heads[sliding],
            "num_global_key_value_heads": key_heads[full],
            "attention_k_eq_v": self.has(full, "attn_k") and not self.has(full, "attn_v"),
            "intermediate_size": self.width("ffn_down"),
            "enable_moe_block": True,
            "moe_intermediate_size": self.width("ffn_down_exps"),
            "num_experts": self.num_experts,
            "top_k_experts": self.top_k,
            "final_logit_softcapping": own.get("final_logit_softcapping") or None,
            # Only the small dense models have these.
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
        }

    def neutral_settings(self) -> dict[str, tuple[Any, ...]]:
        return super().neutral_settings() | {
            "attention.scale": (0, 1),
            "rope.dimension_count": (self.config["global_head_dim"],),
            "rope.dimension_count_swa": (self.config["head_dim"],),
        }

    def whole_config(self) -> Config:
        return super().whole_config() | {"vocab_size": self.config["vocab_size"]}

    def fixed_tensors(self) -> dict[str, np.ndarray]:
        pairs = self.config["global_head_dim"] // 2
        return {"rope_freqs.weight": np.where(np.arange(pairs) < _TURNED * pairs, 1, 1e30)}

    def key_heads(self, layer: int) -> tuple[int, int]:
        if self.config["layer_types"][layer] == "sliding_attention":
            return super().key_heads(layer)
        return self.config["num_global_key_value_heads"], self.config["global_head_dim"]

    def in_layer(self, layer: int, role: str, kind: str, stored: Stored) -> list[Parameter] | None:
        if (role, kind) in _SCALES:
            return [Parameter(_SCALES[role, kind], stored)]
        return super().in_layer(layer, role, kind, stored)
