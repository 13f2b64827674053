"""Adapters with random weights, laid out and applied by mlx-lm alone."""

import json

import mlx.core as mx
import tiny
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters


def make(folder, model_folder, seed=0, layers=3, rank=4, **more):
    """By default on every projection of the last layers, with their routers and experts."""
    model, parameters = tiny.resident(model_folder), {"rank": rank, "scale": 2.0, "dropout": 0.0}
    model.freeze()
    mx.random.seed(seed)
    linear_to_lora_layers(model, layers, parameters | more)
    trained = tree_flatten(model.trainable_parameters())
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: 0.2 * mx.random.normal(array.shape) for name, array in trained}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": parameters | more}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def resident(model_folder, folder):
    return load_adapters(tiny.resident(model_folder), folder).eval()
