"""One process against several ranks on loopback, with the same slots and the same slow disk each.

python scripts/ranks_speed.py MODEL --ranks 1 2 --resident 0.2 --rate 200MB
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import mlx_expert_pager as mep
from mlx_expert_pager.model.runtime import Runtime
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.sizes import parse_size
from mlx_expert_pager.storage.store import Throttle
from shard_tools.report import size

FIRST_PORT = 32323
PROMPT = "Explain how a river shapes its valley."


def run_rank(args: argparse.Namespace, ranks: int) -> None:
    """Prints the bytes that this rank read, and then rank 0's reply."""
    throttle = Throttle(parse_size(args.rate)) if args.rate else None
    make_store, close = ModelSpec.store, Runtime.close

    def report_and_close(runtime: Runtime) -> None:
        print(runtime.stats().bytes_read)
        close(runtime)

    # `resident` is a share of a rank's own experts.
    resident = args.resident if args.same_total else min(1, args.resident * ranks)
    options: dict[str, Any] = {"distributed": ranks > 1, "threads": 1, "speculation": "off"}
    with (
        mock.patch.object(ModelSpec, "store", lambda spec, _: make_store(spec, throttle)),
        mock.patch.object(Runtime, "close", report_and_close),
        mep.Session(args.model, sampling="greedy", resident=resident, **options) as session,
    ):
        reply = session.chat(PROMPT, max_tokens=args.tokens)
    print(json.dumps({"tokens": reply.tokens, **vars(reply.stats)}))


def measure(ranks: int) -> tuple[dict[str, Any], list[int]]:
    with tempfile.TemporaryDirectory() as home:
        hosts = Path(home) / "hosts.json"
        hosts.write_text(json.dumps([[f"127.0.0.1:{FIRST_PORT + n}"] for n in range(ranks)]))
        shared = os.environ | {"MEP_HOME": home, "MLX_HOSTFILE": str(hosts)}
        command = [sys.executable, *sys.argv, "--one-of", str(ranks)]
        processes = [
            subprocess.Popen(command, env=shared | {"MLX_RANK": str(n)}, stdout=subprocess.PIPE)
            for n in range(ranks)
        ]
        outputs = [process.communicate()[0].splitlines() for process in processes]
    return json.loads(outputs[0][-1]), [int(lines[0]) for lines in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--resident", type=float, default=0.2, help="Each rank's slots.")
    parser.add_argument("--same-total", action="store_true", help="Divide the slots among ranks.")
    parser.add_argument("--rate", help="What each rank's disk reads in a second.")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--one-of", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one_of:
        return run_rank(args, args.one_of)
    first = None
    print("| ranks | decoding | prefill | read by each | same tokens |")
    for ranks in args.ranks:
        reply, read = measure(ranks)
        first = first or reply
        speeds = [
            f"{reply[k]:.2f} ({reply[k] / first[k]:.2f} ×)" for k in ("decode_tps", "prefill_tps")
        ]
        cells = [ranks, *speeds, ", ".join(map(size, read)), reply["tokens"] == first["tokens"]]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
