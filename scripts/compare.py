"""mep beside resident mlx-lm and boyle, on the same weights and routing, in one run.

    pip install --no-deps boyle
    python scripts/compare.py qwen3-30b-a3b --trace TURNS/*.npz

Each contender runs in a process of its own, and those of one row take turns of a few tokens, so
that a machine whose speed drifts treats them alike. They must all fit in memory together.
"""

import argparse
import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE
from typing import Any

from mlx_expert_pager import backends
from mlx_expert_pager.backends.cuda_gate import KernelGate
from mlx_expert_pager.measure import bench, shapes
from mlx_expert_pager.measure.simulate import read
from mlx_expert_pager.options import Options
from mlx_expert_pager.placement.simulation import Trace, joined, slots_per_layer
from mlx_expert_pager.sizes import parse_size
from mlx_expert_pager.storage.traces import load_trace
from shard_tools import mlxlm

Result = dict[str, Any]
PAUSED = "paused"


def pause() -> None:
    print(PAUSED, flush=True)
    input()


def contend(args: argparse.Namespace, who: str, fraction: float) -> Result:
    traces = [Trace(*load_trace(path)) for path in args.trace]
    # A prompt may be longer than the traces, which then go round again.
    trace = joined(traces * 2) if traces else None
    work = bench.Workload(args.prompt_tokens, args.tokens, args.warm_up, trace, pause=pause)
    KernelGate.latency = args.gate_latency * ("delayed" in who)
    if "prefill" in who:
        work = bench.Workload(args.long_prompt, 1, 0, trace)
    if "throttled" in who:
        work = replace(work, read_rate=parse_size(args.read_rate), read_latency=1e-4)
    if who.startswith("mep"):
        options = Options(
            resident=1.0 if "resident" in who else fraction,
            paged_share=args.paged_share,
            kernels=args.kernels,
            one_graph="off" if "synchronous" in who else args.one_graph,
        )
        run = bench.Bench(args.shards or args.model, options, work)
        if args.learn:
            run.runtime.learner.use_weights(read(args.trace, args.learn)[1])
        with closing(run):
            return run.paged()
    run = bench.Bench(args.model, Options(resident=fraction, kernels=args.kernels), work)
    run.close()
    if who.startswith("mlx-lm"):
        return vars(run.resident() or sys.exit("mlx-lm can't hold this model here."))
    from boyle._runtime import apply_expert_offload

    folder = run.spec.checkpoint.source.folder
    model, _ = mlxlm.utils.load_model(folder, lazy=True)
    slots = [slots_per_layer(fraction, layer.num_experts) for layer in run.catalog.layers]
    assert apply_expert_offload(model, folder, capacity_plan=slots, direct=False) == len(slots)
    return vars(run.under_mlx_lm(model))


def race(names: list[str], fraction: float) -> dict[str, Result]:
    """All load and warm up at once. From then on, one runs at a time."""
    running, results = {}, {}
    for who in names:
        command = [sys.executable, *sys.argv, "--only", who, "--resident", str(fraction)]
        running[who] = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
    started = False
    while running:
        for who, process in list(running.items()):
            assert process.stdout
            if started:
                print(file=process.stdin, flush=True)
            line = next((x for x in process.stdout if x.startswith((PAUSED, "{"))), "")
            if not line.startswith(PAUSED):
                if running.pop(who).wait():
                    sys.exit(f"{who} failed.")
                results[who] = json.loads(line)
                print(who, fraction, line, end="", file=sys.stderr)
        started = True
    return results


def decoding(args: argparse.Namespace, fraction: float, throttle: bool) -> None:
    names = ["mlx-lm", "mep"]
    names += ["boyle"] * (fraction < 1 and not args.no_boyle) + ["mep throttled"] * throttle
    names += ["mep resident", "mep synchronous"] * (args.own and fraction < 1)
    names += ["mep delayed"] * (args.gate_latency > 0 and fraction < 1)
    results = race(names, fraction)
    resident, token = results["mlx-lm"], results["mep"]["token_seconds"]
    base = resident["token"]
    print(f"resident mlx-lm: {1e3 * base:.2f} ms a token")
    line = f"mep {fraction:g}: {1e3 * token:.2f} ms, {base / token:.2f} x resident's speed"
    if theirs := results.get("boyle", {}).get("token"):
        line += f"; boyle {1e3 * theirs:.2f} ms, so {theirs / token:.2f} x its speed"
        line += f" and {(token - base) / (theirs - base):.2f} x the time it adds"
    print(line)
    for who in ("mep resident", "mep synchronous"):
        if other := results.get(who, {}).get("token_seconds"):
            print(f"{who}: {1e3 * other:.2f} ms, so mep has {other / token:.2f} x its speed")
    if delayed := results.get("mep delayed", {}).get("token_seconds"):
        print(f"mep delayed: {1e3 * delayed:.2f} ms, {base / delayed:.2f} x resident's speed")
    if slow := results.get("mep throttled"):
        ratios = bench.compare(slow, bench.Timing(**resident), parse_size(args.read_rate))
        token, ratio = slow["token_seconds"], ratios["time_against_limit"]
        print(f"mep throttled: {1e3 * token:.2f} ms, {ratio:.2f} x the limit")


def prefill(args: argparse.Namespace) -> None:
    resident, ours = (
        race([who], args.resident[0])[who] for who in ("mlx-lm prefill", "mep throttled prefill")
    )
    ratios = bench.compare(ours, bench.Timing(**resident), parse_size(args.read_rate))
    seconds, ratio = ours["prefill_seconds"], ratios["prefill_against_limit"]
    print(f"mep cold prefill: {seconds:.2f} s, {ratio:.2f} x the limit")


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
    parser.add_argument("--paged-share", type=float, help="as the option of a load")
    parser.add_argument("--kernels", choices=("fast", "mlx"), help="for every contender")
    parser.add_argument(
        "--own", action="store_true", help="also mep wholly resident, and with synchronous routing"
    )
    parser.add_argument(
        "--one-graph", choices=("on", "off"), help="contenders that load at once upset its probe"
    )
    parser.add_argument(
        "--gate-latency",
        type=float,
        default=0,
        help="also with so many seconds added to CUDA's gates",
    )
    parser.add_argument("--no-boyle", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return print(json.dumps(contend(args, args.only, args.resident[0])))
    if args.gate_latency and (backends.choose("mlx").name, args.one_graph) != ("cuda", "on"):
        parser.error("--gate-latency needs CUDA and --one-graph on.")
    shapes.built_in(args.model)
    print(backends.choose("mlx").describe())
    for index, fraction in enumerate(args.resident):
        decoding(args, fraction, throttle=bool(args.read_rate) and not index)
    if args.read_rate and args.long_prompt:
        prefill(args)


if __name__ == "__main__":
    main()
