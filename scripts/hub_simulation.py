"""What on-demand paging from the hub would fetch, by replaying routing through the disk's LRU."""

import argparse
from collections import OrderedDict
from pathlib import Path

import numpy as np

from mlx_expert_pager.measure.simulate import read
from mlx_expert_pager.sizes import parse_size
from shard_tools.report import size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("turns", type=Path, nargs="+")
    parser.add_argument("--expert", default="2654208B", help="one expert's size")
    parser.add_argument("--trunk", default="870MB")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    args = parser.parse_args()
    trace, expert = read(args.turns)[0], parse_size(args.expert)
    half = trace.tokens // 2
    for share in (0.5, 0.75, 0.9):
        room = int(share * len(trace.experts) * trace.num_experts)
        store: OrderedDict[int, None] = OrderedDict()
        fetches = np.zeros(trace.tokens)
        for token, keys in enumerate(trace.by_token()):
            for key in keys.ravel().tolist():
                fetches[token] += key not in store
                store[key] = None
                store.move_to_end(key)
                if len(store) > room:
                    store.popitem(last=False)
        first = len(np.unique(trace.by_token()[: args.prompt_tokens]))
        cells = [
            parse_size(args.trunk) + first * expert,
            fetches[args.prompt_tokens : half].mean() * expert,
            fetches[half:].mean() * expert,
        ]
        print(f"| {share:.0%} | {' | '.join(map(size, cells))} |")


if __name__ == "__main__":
    main()
