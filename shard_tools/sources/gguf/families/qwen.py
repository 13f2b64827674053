"""Qwen3, and the hybrids Qwen3-Next and Qwen3.5, most of whose layers use the gated delta rule."""

from typing import Any, ClassVar

import numpy as np

from ..header import Stored
from ..metadata import Config
from .base import Family, Parameter, log_of_negative

_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}


class _Qwen(Family):
    def make_config(self) -> Config:
        return super().make_config() | {
            "num_experts": self.num_experts,
            "moe_intermediate_size": self.width("ffn_down_exps"),
            "norm_topk_prob": self.own.get("expert_weights_norm", True),
        }


class Qwen3(_Qwen):
    model_type, pre_tokenizer = "qwen3_moe", "qwen2"

    def make_config(self) -> Config:
        return super().make_config() | _ALL_SPARSE


class _Hybrid(_Qwen):
    query_parts = 2
    modules: ClassVar = Family.modules | {
        "ssm_norm": "linear_attn.norm",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }

    def make_config(self) -> Config:
        config, own = super().make_config(), self.own
        # The metadata's interval says 4 if the original had only a list of its layers' kinds.
        full = [layer for layer in range(self.count) if not self.has(layer, "ssm_a")]
        interval = (full or [self.count])[0] + 1
        if full != [*range(interval - 1, self.count, interval)]:
            raise NotImplementedError("attention layers at uneven intervals")
        return config | {
            "full_attention_interval": interval,
            "shared_expert_intermediate_size": self.width("ffn_down_shexp"),
            "partial_rotary_factor": own["rope.dimension_count"] / config["head_dim"],
            "linear_conv_kernel_dim": own["ssm.conv_kernel"],
            "linear_num_key_heads": own["ssm.group_count"],
            "linear_num_value_heads": own["ssm.time_step_rank"],
            "linear_key_head_dim": own["ssm.state_size"],
            "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
        }

    def in_layer(self, layer: int, role: str, kind: str, stored: Stored) -> list[Parameter] | None:
        if (role, kind) == ("ffn_gate_inp_shexp", "weight"):
            shape = 1, self.config["hidden_size"]
            return [Parameter("mlp.shared_expert_gate.weight", stored, shape=shape)]
        is_recurrent = role.startswith(("ssm_", "attn_qkv", "attn_gate")) and role != "ssm_norm"
        if not (is_recurrent and self.has(layer, "ssm_a")):
            return super().in_layer(layer, role, kind, stored)
        if kind != ("bias" if role == "ssm_dt" else "weight") and kind:
            return None
        return self.recurrent(layer, role, stored)

    def recurrent(self, layer: int, role: str, stored: Stored) -> list[Parameter] | None:
        raise NotImplementedError


def _at(name: str, stored: Stored, **more: Any) -> Parameter:
    return Parameter(f"linear_attn.{name}", stored, **more)


class Qwen3Next(_Hybrid):
    model_type, pre_tokenizer = "qwen3_next", "qwen2"

    def make_config(self) -> Config:
        return super().make_config() | _ALL_SPARSE

    def recurrent(self, layer: int, role: str, stored: Stored) -> list[Parameter] | None:
        match role:
            case "attn_qkv":
                return [self._joined(stored, self.tensors[f"blk.{layer}.attn_gate.weight"])]
            case "attn_gate":
                return []  # It is joined with attn_qkv.
            case "ssm_in":  # Earlier converters left the two as one.
                return [_at("in_proj_qkvz.weight", stored)]
            case "ssm_ba":
                return [_at("in_proj_ba.weight", stored)]
            case "ssm_conv1d":
                return [_at("conv1d.weight", stored, shape=(*stored.shape, 1))]
            case "ssm_dt":
                return [_at("dt_bias", stored)]
            case "ssm_a":
                return [_at("A_log", stored, function=log_of_negative)]
            case "ssm_out":
                return [_at("out_proj.weight", stored)]
        return None

    def _joined(self, qkv: Stored, z: Stored) -> Parameter:
        """mlx-lm has q, k, v and z of one key head together; llama.cpp has all of q first."""
        config = self.config
        heads = config["linear_num_key_heads"]
        keys = heads * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        if (qkv.shape[0], z.shape) != (2 * keys + values, (values, qkv.shape[1])):
            raise ValueError(f"the shape of {qkv.name} is not what the metadata says")
        parts = np.split(np.arange(2 * keys + 2 * values), [keys, 2 * keys, 2 * keys + values])
        rows = np.concatenate([part.reshape(heads, -1) for part in parts], axis=1).ravel()
        return _at("in_proj_qkvz.weight", qkv, rows=rows, more=z)


class Qwen35(_Hybrid):
    model_type, pre_tokenizer, prefix = "qwen3_5_moe", "qwen35", "language_model."

    def make_config(self) -> Config:
        config = super().make_config()
        rope = config.pop("rope_scaling") or {"rope_type": "default"}
        rope |= {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
        return config | {"rope_parameters": rope}

    def recurrent(self, layer: int, role: str, stored: Stored) -> list[Parameter] | None:
        """mlx-lm keeps the value heads of one key head together, and llama.cpp deals them out."""
        config = self.config
        keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
        heads = np.arange(values).reshape(-1, keys).T.ravel()
        channels = np.arange(values * config["linear_value_head_dim"])
        channels = channels.reshape(values, -1)[heads].ravel()
        before = 2 * keys * config["linear_key_head_dim"]  # Queries and keys stay where they are.
        mixed = np.concatenate([np.arange(before), before + channels])
        match role:
            case "attn_qkv":
                return [_at("in_proj_qkv.weight", stored).select(mixed)]
            case "attn_gate":
                return [_at("in_proj_z.weight", stored).select(channels)]
            case "ssm_alpha" | "ssm_beta":
                return [_at(f"in_proj_{role[4]}.weight", stored).select(heads)]
            case "ssm_conv1d":
                return [_at("conv1d.weight", stored, shape=(*stored.shape, 1)).select(mixed)]
            case "ssm_dt":
                return [_at("dt_bias", stored).select(heads)]
            case "ssm_a":
                return [_at("A_log", stored, function=log_of_negative).select(heads)]
            case "ssm_out" if stored.shape[-1] == len(channels):
                return [_at("out_proj.weight", stored, columns=channels)]
        return None
