"""Write a checkpoint of a config's shape with random weights, in bounded memory."""

import argparse
import json
from pathlib import Path

from mlx_expert_pager.measure.synthetic import write_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json")
    parser.add_argument("out", type=Path)
    parser.add_argument("--bits", type=int, help="for a config with no quantisation; else bf16")
    parser.add_argument("--layers", type=int, help="keep only so many")
    args = parser.parse_args()
    config = json.loads(args.config.read_bytes())
    if args.layers:
        text = config.get("text_config", config)
        before, text["num_hidden_layers"] = text["num_hidden_layers"], args.layers
        for key, value in text.items():
            if isinstance(value, (list, str)) and len(value) == before and key != "model_type":
                text[key] = value[: args.layers]
    write_checkpoint(config, args.out, args.bits)


if __name__ == "__main__":
    main()
