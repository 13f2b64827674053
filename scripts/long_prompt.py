"""A long prompt from cold slots, against its limit.

    python scripts/long_prompt.py qwen3.6-35b-a3b --budget 8GB --tokens 20000 --read-rate 3GB

The limit is the larger of the resident model's time and one reading of the experts. Routing is
synthetic for a built-in shape, and otherwise the model's own.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import closing

import mlx.core as mx

from mlx_expert_pager import backends
from mlx_expert_pager.measure import bench
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.options import Options
from mlx_expert_pager.sizes import parse_size
from shard_tools.report import size

LATENCY = 1e-4  # Of a read.


def resident_times(run: bench.Bench, chunk: int, most: float) -> Iterator[tuple[str, int, float]]:
    """Whose kernels, and how many tokens they read in how long. They stop after `most` seconds."""
    model, ids = bench.load_resident(run.spec.checkpoint), mx.array([run.prompt[:-1]])
    replay = run.replayed(model)

    def read(tokens: int) -> tuple[int, float]:
        if replay:
            replay.seek(0)
        cache, began, done = kvcache.make(model), time.perf_counter(), 0
        while done < tokens and time.perf_counter() - began < most:
            model(ids[:, done : done + chunk], cache)
            mx.eval(kvcache.arrays(cache))
            done = min(done + chunk, tokens)
        return done, time.perf_counter() - began

    # On the CPU, mlx-lm's kernels are so slow that they would set no limit.
    theirs = [] if mx.default_device() == mx.cpu else [("mlx-lm's", backends.choose("mlx"))]
    for kernels, backend in [*theirs, ("our", run.backend)]:
        if backend.compiles_kernels:
            backend.run(read, chunk)
        done, taken = backend.run(read, ids.size)
        yield kernels, done, taken


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--budget", default="8GB")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--chunk", type=int, help="the most tokens in one")
    parser.add_argument("--read-rate", type=parse_size, default="3GB")
    parser.add_argument("--chunk-by-chunk", action="store_true", help="without layer-wise prefill")
    parser.add_argument(
        "--patience", type=float, help="seconds for a resident run; by default, as many as we took"
    )
    args = parser.parse_args()
    work = bench.Workload(args.tokens + 1, 1, 0, read_rate=args.read_rate, read_latency=LATENCY)
    options = Options(args.budget, prefill_chunk=args.chunk)
    with closing(bench.Bench(args.model, options, work)) as run:
        if args.chunk_by_chunk:
            run.runtime.lender.refuse("it was asked to")
        result, chunk = run.paged(), run.runtime.plan.chunk
    seconds, experts = result["prefill_seconds"], run.catalog.expert_bytes
    share, peak = result["prefill_bytes_read"] / experts, size(result["peak_memory_bytes"])
    print(f"{run.backend.describe()}, chunks of {chunk}")
    print(f"{seconds:.1f} s, read {share:.2f} x the experts, peak {peak}")
    print(f"reading the experts once: {experts / args.read_rate:.1f} s")
    for kernels, done, taken in resident_times(run, chunk, args.patience or seconds):
        ratio = f"{seconds / max(taken, experts / args.read_rate):.2f} x the limit"
        ratio = ratio if done == args.tokens else f"less than {ratio}"
        print(f"resident with {kernels} kernels: {done} tokens in {taken:.1f} s, so {ratio}")


if __name__ == "__main__":
    main()
