"""Adapters that are made and applied by mlx-lm alone."""

import json
import sys
from unittest import mock

import mlx.core as mx
import tiny
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters


def make(folder, model_folder, seed=0, layers=3, rank=4, **more):
    """Random weights, by default on every projection of the last layers, experts included."""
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


def train(folder, model_folder, text, *flags):
    """With the `mlx_lm.lora` command, which is taught one text."""
    from mlx_lm import lora

    (data := folder / "data").mkdir(parents=True)
    (data / "train.jsonl").write_text(json.dumps({"text": text}))
    paths = ["--model", model_folder, "--data", data, "--adapter-path", folder]
    command = ["mlx_lm.lora", "--train", "--batch-size", 1, *paths, *flags]
    with mock.patch.object(sys, "argv", list(map(str, command))), mock.patch.dict("os.environ"):
        mx.disable_compile()  # On the CPU it would run the C++ compiler for each fused kernel.
        try:
            lora.main()
        finally:
            mx.enable_compile()
    return folder


def resident(model_folder, folder):
    return load_adapters(tiny.resident(model_folder), folder).eval()
