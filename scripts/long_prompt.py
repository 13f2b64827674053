"""A long prompt from cold slots, against its limit.

    python scripts/long_prompt.py qwen3.6-35b-a3b --budget 8GB --tokens 20000 --read-rate 3GB

The limit is the larger of the resident model's time and one reading of the experts. Routing is
synthetic for a built-in shape, and otherwise the model's own. --way is one of:

  session  a Session's request, which also takes checkpoints
  layers   one call of a loaded model, layer by layer
  chunks   the same, chunk by chunk
"""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from unittest import mock

import mlx.core as mx

import mlx_expert_pager as mep
from mlx_expert_pager import backends
from mlx_expert_pager.measure import bench
from mlx_expert_pager.measure.replay import Replay
from mlx_expert_pager.measure.shapes import built_in
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.placement import curve
from mlx_expert_pager.placement.classifier import examples
from mlx_expert_pager.sizes import parse_size
from mlx_expert_pager.storage.store import Throttle
from shard_tools.report import size

WARM_UP = 600  # Tokens.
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


def in_a_session(args: argparse.Namespace, context: int) -> dict[str, Any]:
    throttle, make_store, shape = Throttle(math.inf), ModelSpec.store, built_in(args.model)
    options = {"context": context, "prefill_chunk": args.chunk, "learn": False}
    with mock.patch.object(ModelSpec, "store", lambda spec, _: make_store(spec, throttle)):
        session = mep.Session(shape or args.model, args.budget, **options)
    with session:
        runtime, tokenizer = session.runtime, session.engine.tokenizer
        ids = tokenizer.encode("\n".join(examples("knowledge")[:8]))
        text = tokenizer.decode((ids * (args.tokens // len(ids) + 1))[: args.tokens])
        if runtime.backend.compiles_kernels:
            session.complete(text[::-1][:WARM_UP], max_tokens=1).result()
        if shape:
            sizes = *runtime.plan.catalog.shape, runtime.plan.shape.top_k
            runtime.observe(Replay(curve.synthetic(*sizes, context), sizes))
        throttle.rate, throttle.latency = args.read_rate, LATENCY
        runtime.start_cold()
        began, before = time.perf_counter(), session.stats().bytes_read
        session.complete(text, max_tokens=1).result()
        seconds, stats = time.perf_counter() - began, session.stats()
    read = {"prefill_seconds": seconds, "prefill_bytes_read": stats.bytes_read - before}
    return read | {"peak_memory_bytes": stats.peak_memory_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--budget", default="8GB")
    parser.add_argument("--tokens", type=int, default=20_000)
    parser.add_argument("--chunk", type=int, help="the most tokens in one")
    parser.add_argument("--read-rate", type=parse_size, default="3GB")
    parser.add_argument("--way", choices=("session", "layers", "chunks"), default="session")
    parser.add_argument(
        "--patience", type=float, help="seconds for a resident run; by default, as many as we took"
    )
    args = parser.parse_args()
    work = bench.Workload(args.tokens + 1, 1, 0, read_rate=args.read_rate, read_latency=LATENCY)
    result = in_a_session(args, work.length) if args.way == "session" else None
    options = Options(args.budget, prefill_chunk=args.chunk)
    with closing(bench.Bench(args.model, options, work)) as run:
        if args.way == "chunks":
            run.runtime.lender.refuse("it was asked to")
        result, chunk = result or run.paged(), run.runtime.plan.chunk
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
