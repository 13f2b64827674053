"""A long prompt from cold slots, layer by layer and chunk by chunk, against its limit.

    python scripts/long_prompt.py qwen3.6-35b-a3b --budget 8GB --tokens 20000 --read-rate 3GB

The limit is the larger of the resident model's time and one reading of the experts. Routing is
synthetic for a built-in shape, and otherwise the model's own.
"""

import argparse
import time
from contextlib import closing

import mlx.core as mx

from mlx_expert_pager.measure import bench
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.options import Options
from mlx_expert_pager.sizes import parse_size
from shard_tools.report import size


def resident_seconds(run: bench.Bench, chunk: int) -> float:
    model, ids = bench.load_resident(run.spec.checkpoint), mx.array([run.prompt[:-1]])
    bench.warm(model, run.prompt[: chunk + 1], run.work, run.replayed(model), run.backend)
    cache, began = kvcache.make(model), time.perf_counter()
    for start in range(0, ids.size, chunk):
        run.backend.run(model, ids[:, start : start + chunk], cache)
        mx.eval(kvcache.arrays(cache))
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--budget", default="8GB")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--chunk", type=int, help="the most tokens in one")
    parser.add_argument("--read-rate", type=parse_size, default="3GB")
    args = parser.parse_args()
    options = Options(args.budget, prefill_chunk=args.chunk)
    work = bench.Workload(args.tokens + 1, 1, 0, read_rate=args.read_rate, read_latency=1e-4)
    results = {}
    for way in ("layer by layer", "chunk by chunk"):
        with closing(bench.Bench(args.model, options, work)) as run:
            if way == "chunk by chunk":
                run.runtime.stretches.refuse("it was asked to")
            results[way], chunk = run.paged(), run.runtime.plan.chunk
    resident, experts = resident_seconds(run, chunk), run.catalog.expert_bytes
    limit = max(resident, experts / args.read_rate)
    print(f"{run.backend.describe()}, chunks of {chunk}")
    print(f"resident: {resident:.1f} s; reading the experts once: {experts / args.read_rate:.1f} s")
    for way, result in results.items():
        seconds, read = result["prefill_seconds"], result["prefill_bytes_read"]
        print(
            f"{way}: {seconds:.1f} s, {seconds / limit:.2f} x the limit; read {read / experts:.2f} "
            f"x the experts; peak so far {size(result['peak_memory_bytes'])}"
        )


if __name__ == "__main__":
    main()
