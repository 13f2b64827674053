"""Shapes that can be measured with random weights, so that nothing need be downloaded."""

from pathlib import Path
from typing import Any

from shard_tools import report
from shard_tools.files import cache_home

from .synthetic import write_checkpoint

_QWEN3 = {
    "model_type": "qwen3_moe",
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.6-35b-a3b": {
        "model_type": "qwen3_5_moe",
        "text_config": {
            "vocab_size": 248320,
            "hidden_size": 2048,
            "num_hidden_layers": 40,
            "max_position_embeddings": 262144,
            "full_attention_interval": 4,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
    },
    "tiny": {
        **_QWEN3,
        "vocab_size": 320,
        "hidden_size": 64,
        "num_hidden_layers": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "intermediate_size": 64,
        "moe_intermediate_size": 64,
    },
}
# For checks of the answers. On Hopper GPUs, MLX's product is wrong for a matrix as narrow as one
# quantisation group, as those of "tiny" are.
SMALL = SHAPES["tiny"] | {
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "num_attention_heads": 6,
    "num_hidden_layers": 4,
}


def built_in(name: str) -> Path | None:
    """The folder of the shape so called, written at 4 bits on first use; None if there is none."""
    config = SHAPES.get(name.lower())
    if config is None or Path(name).is_dir():
        return None
    folder = cache_home() / "random" / name.lower()
    if not (folder / "config.json").exists():
        report.inform(f"Writing random weights to {folder}. `mep cache` removes them.")
        write_checkpoint(config, folder, bits=4)
    return folder
