"""Tiny models that see, as transformers saves them, and pictures to show them."""

import json

import judge
import numpy as np
from PIL import Image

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


def make(folder, family):
    settings = PROCESSORS[family]
    if family == "gemma4":
        judge.make(folder, family, {"sliding_window": 48})
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    else:
        judge.make(folder, family)
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def image(seed, size=(300, 200)):
    """Blots of colour."""
    blots = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blots).resize(size, Image.Resampling.BICUBIC)


def picture(folder, seed, size=(300, 200)):
    image(seed, size).save(path := folder / f"{seed}-{size[0]}x{size[1]}.png")
    return path
