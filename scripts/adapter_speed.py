"""What adapters cost in speed and memory.

python scripts/adapter_speed.py MODEL ADAPTER... --resident 0.5
"""

import argparse
from pathlib import Path
from statistics import median

import mlx_expert_pager as mep
from mlx_expert_pager.chat.replies import ReplyStats
from mlx_expert_pager.measure.quality import built_in_texts
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import NO_ADAPTER, Options
from shard_tools.report import size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("adapters", type=Path, nargs="+")
    parser.add_argument("--resident", type=float, default=0.5)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    paths = {path.name: path for path in args.adapters}
    sizes = {
        file.name: file.nbytes for file in ModelSpec(args.model, Options(adapters=paths)).adapters
    }
    text = built_in_texts()["knowledge"][:600]
    replies: dict[str, list[ReplyStats]] = {name: [] for name in (NO_ADAPTER, *paths)}
    with mep.Session(
        args.model, sampling="greedy", resident=args.resident, adapters=paths, speculation="off"
    ) as s:
        for turn in range(args.rounds):
            for name, stats in replies.items():
                # A start of its own keeps the prompt from being reused.
                stream = s.complete(f"{turn}. {text}", adapter=name, max_tokens=args.tokens)
                stats.append(stream.result().stats)
    print("| adapter | memory | decoding | prefill |")
    for name, stats in replies.items():
        cells = [name, size(sizes.get(name, 0))]
        for key in ("decode_tps", "prefill_tps"):
            ours, bare = (
                median(getattr(x, key) for x in each) for each in (stats, replies[NO_ADAPTER])
            )
            cells.append(f"{ours:.1f} ({ours / bare:.2f} ×)")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
