"""gpt-oss, Granite and OLMoE: attention and experts in every layer."""

from typing import Any, ClassVar

from ..header import Stored
from ..metadata import Config
from .base import SOFTMAX_OF_CHOSEN, Family, Parameter


class GptOss(Family):
    model_type, pre_tokenizer = "gpt_oss", "gpt-4o"
    usual_scaling, gating, experts = "yarn", SOFTMAX_OF_CHOSEN, "mlp.experts"
    modules: ClassVar = Family.modules | {"ffn_gate_inp": "mlp.router"}

    def make_config(self) -> Config:
        pattern = self.own.get("attention.sliding_window_pattern", 2)
        if not isinstance(pattern, list):  # Then the last of every so many layers sees everything.
            pattern = [(layer + 1) % pattern for layer in range(self.count)]
        return super().make_config() | {
            "num_local_experts": self.num_experts,
            "sliding_window": self.own["attention.sliding_window"],
            "layer_types": ["sliding_attention" if x else "full_attention" for x in pattern],
        }

    def neutral_settings(self) -> dict[str, tuple[Any, ...]]:
        # Its softmax is over the chosen experts alone, so their weights sum to one either way.
        own = {"expert_weights_norm": (False, True), "swiglu_clamp_exp": (0, 7)}
        return super().neutral_settings() | own

    def in_layer(self, layer: int, role: str, kind: str, stored: Stored) -> list[Parameter] | None:
        if role == "attn_sinks":
            return [Parameter("self_attn.sinks", stored)]
        if role == "ffn_gate_up_exps":  # Ollama's first files, in which the two are interleaved.
            return None
        return super().in_layer(layer, role, kind, stored)


class Granite(Family):
    model_type, pre_tokenizer = "granitemoe", "refact"
    pairs_rope_neighbours, experts = True, "block_sparse_moe.switch_mlp"
    modules: ClassVar = Family.modules | {"ffn_gate_inp": "block_sparse_moe.router.layer"}

    def make_config(self) -> Config:
        config, own = super().make_config(), self.own
        return config | {
            "num_local_experts": self.num_experts,
            "logits_scaling": own["logit_scale"],
            # llama.cpp takes a zero for the default.
            "attention_multiplier": own.get("attention.scale") or config["head_dim"] ** -0.5,
            "embedding_multiplier": own.get("embedding_scale") or 1.0,
            "residual_multiplier": own.get("residual_scale") or 1.0,
        }

    def neutral_settings(self) -> dict[str, tuple[Any, ...]]:
        return super().neutral_settings() | {"rope.scaling.finetuned": (True,)}  # False: no RoPE.


class Olmoe(Family):
    model_type, pre_tokenizer = "olmoe", "olmo"

    def make_config(self) -> Config:
        return super().make_config() | {
            "num_experts": self.num_experts,
            "norm_topk_prob": self.own.get("expert_weights_norm", False),
        }
