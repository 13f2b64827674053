"""Write a checkpoint of a config's shape with random weights, in bounded memory."""

import argparse
import json
from pathlib import Path

import mlx.core as mx

from mlx_expert_pager.measure.synthetic import write_checkpoint
from mlx_expert_pager.model.vision.tower import FAMILIES
from shard_tools import mlxlm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json")
    parser.add_argument("out", type=Path)
    parser.add_argument("--bits", type=int, help="for a config with no quantisation; else bf16")
    parser.add_argument("--layers", type=int, help="keep only so many")
    parser.add_argument("--tower", type=int, help="add a vision tower of so many blocks")
    args = parser.parse_args()
    config = json.loads(args.config.read_bytes())
    if args.layers:
        text = config.get("text_config", config)
        before, text["num_hidden_layers"] = text["num_hidden_layers"], args.layers
        for key, value in text.items():
            if isinstance(value, (list, str)) and len(value) == before and key != "model_type":
                text[key] = value[: args.layers]
    if args.tower:
        vision = config["vision_config"]
        vision["depth" if "depth" in vision else "num_hidden_layers"] = args.tower
    write_checkpoint(config, args.out, args.bits)
    if args.tower:
        (tower := FAMILIES[config["model_type"]](config, {}).build()).set_dtype(mx.bfloat16)
        mx.save_safetensors(str(args.out / "model-vision.safetensors"), mlxlm.parameters(tower))


if __name__ == "__main__":
    main()
