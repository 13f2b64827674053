"""mep beside resident mlx-lm and boyle, on the same weights and routing, in one run.

    pip install --no-deps boyle
    python scripts/compare.py qwen3-30b-a3b --trace TURNS/*.npz

Each contender runs in a process of its own. On CUDA, paging runs with CUDA graphs off; a wholly
resident model runs with them off and on, and is given its better time.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_expert_pager.measure import bench, shapes
from mlx_expert_pager.measure.simulating import read
from mlx_expert_pager.placement.simulation import Trace, joined, slots_per_layer
from mlx_expert_pager.runtime import machine
from mlx_expert_pager.runtime.options import Options
from mlx_expert_pager.sizes import parse_size
from mlx_expert_pager.storage.traces import load_trace
from shard_tools import mlxlm


def contend(args: argparse.Namespace, who: str) -> dict[str, Any]:
    traces = [Trace(*load_trace(path)) for path in args.trace]
    # A prompt may be longer than the traces, which then go round again.
    trace = joined(traces * 2) if traces else None
    work = bench.Workload(args.prompt_tokens, args.tokens, args.warm_up, trace)
    long = replace(work, prompt_tokens=args.long_prompt or 1, tokens=1, warm_up=0)
    results: dict[str, Any] = {}
    if who == "mep":
        for fraction in args.resident:
            results[f"{fraction:g}"] = paged(args, fraction, work)
        if args.read_rate:
            slow: Any = {"read_rate": float(parse_size(args.read_rate)), "read_latency": 1e-4}
            results["throttled"] = paged(args, args.resident[0], replace(work, **slow))
            if args.long_prompt:
                results["prefill"] = paged(args, args.resident[0], replace(long, **slow))
        return results
    run = bench.Bench(args.model, Options(resident=args.resident[0]), work)
    run.close()
    folder = run.candidate.checkpoint.source.folder
    if who == "mlx-lm":
        results["decode"] = vars(run.resident())
        if args.long_prompt:
            run.work, run.prompt = long, (run.prompt * args.long_prompt)[: args.long_prompt]
            results["prefill"] = vars(run.resident())
        return results
    from boyle._runtime import apply_expert_offload

    for fraction in (f for f in args.resident if f < 1):
        model, _ = mlxlm.utils.load_model(folder, lazy=True)
        slots = [slots_per_layer(fraction, layer.num_experts) for layer in run.catalog.layers]
        assert apply_expert_offload(model, folder, capacity_plan=slots, direct=False) == len(slots)
        replay = run.replayed(model)
        bench.warm(model, run.prompt, run.work, replay)
        results[f"{fraction:g}"] = vars(bench.generate(model, run.prompt, run.work))
        del model, replay
        machine.return_freed_memory()
    return results


def paged(args: argparse.Namespace, fraction: float, work: bench.Workload) -> dict[str, Any]:
    run = bench.Bench(args.shards or args.model, Options(resident=fraction), work)
    if args.learn:
        run.runtime.pager.policy.set_profiles(read(args.trace, args.learn)[1])
    try:
        return run.paged()
    finally:
        run.close()


def best(args: argparse.Namespace, who: str) -> dict[str, Any]:
    runs = []
    both = machine.backend() == "cuda" and who != "boyle"
    for graphs in "01" if both else "0":
        command = [sys.executable, *sys.argv, "--only", who]
        if graphs == "1":
            command += ["--resident", "1", "--read-rate", "", "--long-prompt", "0"]
        env = {**os.environ, "MLX_USE_CUDA_GRAPHS": graphs}
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
        runs.append(json.loads(output.splitlines()[-1]))
        print(who, f"graphs={graphs}", json.dumps(runs[-1]), file=sys.stderr)

    def cost(name: str, result: dict[str, float]) -> float:
        stage = "prefill" if name == "prefill" else "token"
        return result.get(stage) or result[f"{stage}_seconds"]

    return {
        name: min((run[name] for run in runs if name in run), key=lambda r: cost(name, r))
        for name in runs[0]
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a stock MLX checkpoint or a built-in shape")
    parser.add_argument("--trace", type=Path, nargs="*", default=[])
    parser.add_argument(
        "--learn", type=Path, nargs="*", default=[], help="traces to learn profiles from"
    )
    parser.add_argument("--resident", type=float, nargs="+", default=[0.33, 0.6, 1.0])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--warm-up", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument(
        "--read-rate", help="also run the first fraction with reads throttled to this"
    )
    parser.add_argument("--long-prompt", type=int, help="also time a cold, throttled prefill")
    parser.add_argument("--shards", help="page from these shards of the same model")
    parser.add_argument("--no-boyle", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return print(json.dumps(contend(args, args.only)))
    shapes.built_in(args.model)
    resident, ours = best(args, "mlx-lm"), best(args, "mep")
    boyle = {} if args.no_boyle else best(args, "boyle")
    base = resident["decode"]["token"]
    print(f"{machine.describe()}\nresident mlx-lm: {1e3 * base:.2f} ms a token")
    for name, result in ours.items():
        token = result["token_seconds"]
        line = f"mep {name}: {1e3 * token:.2f} ms, {base / token:.2f} x resident's speed"
        if theirs := boyle.get(name, {}).get("token"):
            line += f"; boyle {1e3 * theirs:.2f} ms, so {theirs / token:.2f} x its speed"
            line += f" and {(token - base) / (theirs - base):.2f} x the time it adds"
        if name in ("throttled", "prefill"):
            timing = bench.Timing(**resident["prefill" if name == "prefill" else "decode"])
            ratios = bench.compare(result, timing, parse_size(args.read_rate))
            line += f"; {ratios['time_against_limit']:.2f} x the limit"
            if name == "prefill":
                seconds, ratio = result["prefill_seconds"], ratios["prefill_against_limit"]
                line = f"mep cold prefill: {seconds:.2f} s, {ratio:.2f} x the limit"
        print(line)


if __name__ == "__main__":
    main()
