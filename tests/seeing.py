"""Tiny models that see, as transformers saves them, and pictures to show them."""

import base64
import json

import judge
import mlx.core as mx
import mlx.nn as nn
import numpy as np
from PIL import Image

from mlx_expert_pager.model.vision.tower import FAMILIES as CLASSES
from shard_tools import mlxlm

# The publishers' processors, but for Gemma's smallest number of tokens.
PROCESSORS = {
    "qwen3_5_moe": {
        "size": {"longest_edge": 16777216, "shortest_edge": 65536},
        **{"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2},
        **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
    },
    "gemma4": {
        **{"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 70, "resample": 3},
        **{"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        "image_processor_type": "Gemma4ImageProcessor",
    },
}
FAMILIES = list(PROCESSORS)
_WIDTHS = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
TRUE_TOWERS = {
    "qwen3_5_moe": {
        **{"depth": 27, "num_heads": 16, "num_position_embeddings": 2304, **_WIDTHS},
        **{"spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 2048},
    },
    "gemma4": {
        **{"num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16},
        **{"head_dim": 72, "position_embedding_size": 10240, "pooling_kernel_size": 3},
        **{"standardize": True, **_WIDTHS},
    },
}
TINY = {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_hidden_layers": 1}
TINY |= dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 1)
TINY |= {"head_dim": 64, "position_embedding_size": 1024}
MARKERS = {"vision_start_token_id": 1, "vision_end_token_id": 2, "boi_token_id": 1}
MARKERS |= {"eoi_token_id": 2}


def make(folder, family):
    settings = PROCESSORS[family]
    if family == "gemma4":
        judge.make(folder, family, {"sliding_window": 48})
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    else:
        judge.make(folder, family)
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def with_tower(config, **changes):
    """The config of a model that sees, and its lazy tower as mlx-community stores one."""
    family, text = config["model_type"], config["text_config"]
    vision = TRUE_TOWERS[family] | changes | {"out_hidden_size": text["hidden_size"]}
    text = text | {"use_bidirectional_attention": "vision"} if family == "gemma4" else text
    config = config | MARKERS | {"vision_config": vision, "text_config": text}
    tower = CLASSES[family](config, {}).build()
    tower.set_dtype(mx.bfloat16)
    nn.quantize(tower, class_predicate=lambda path, _: path.endswith("embedding_projection"))
    return config, mlxlm.parameters(tower)


def add_tower(folder, **changes):
    """To a model in MLX's layout, with no need of torch. By default the tower has its true size."""
    config, weights = with_tower(json.loads((folder / "config.json").read_text()), **changes)
    mx.save_safetensors(str(folder / "model-vision.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    if changes.get("hidden_size") or config["model_type"] != "gemma4":
        settings = PROCESSORS[config["model_type"]]
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def image(seed, size=(300, 200)):
    """Blots of colour."""
    blots = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blots).resize(size, Image.Resampling.BICUBIC)


def data_url(path):
    return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"


def picture(folder, seed, size=(300, 200)):
    image(seed, size).save(path := folder / f"{seed}-{size[0]}x{size[1]}.png")
    return path
