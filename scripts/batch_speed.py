"""Tokens a second of several requests together, against the same requests one at a time.

    python scripts/batch_speed.py MODEL --resident 0.6
    python scripts/batch_speed.py MODEL --resident 0.33 --read-rate 3GB

MODEL may also be one of `mep bench`'s built-in shapes. It runs on MLX's default device. One Session
serves both ways in alternate rounds, so that a machine whose speed drifts treats them alike. The
prompts are read beforehand, and the clock runs from the first request to the end of the last reply.

Random weights route like no real model, so give them `--trace`, with a file for each request.
"""

import argparse
import time
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

import mlx_expert_pager as mep
from mlx_expert_pager.engine.sequence import Sequence
from mlx_expert_pager.engine.step import SequenceStep
from mlx_expert_pager.measure.replay import LookaheadStandIn, Replay
from mlx_expert_pager.measure.shapes import built_in
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.placement.simulation import Trace, joined
from mlx_expert_pager.sizes import parse_size
from mlx_expert_pager.storage.store import Throttle
from mlx_expert_pager.storage.traces import load_trace

# Of different tasks, which share the fewest experts.
PROMPTS = (
    "Write a Python class for a priority queue, with docstrings and tests.",
    "Tell a long story about a lighthouse keeper who finds a letter.",
    "Solve 3x^2 - 14x + 8 = 0 in three ways, showing every step.",
    "Erkläre ausführlich, wie ein Kühlschrank funktioniert.",
    "Give a detailed history of the printing press.",
    "List twenty cities as JSON, each with its country and its river.",
    "Write a shell script that backs up a folder, and explain each line.",
    "Décris en détail une journée de marché dans un village.",
)


class ReplayByRequest(Replay):
    """Each request follows a trace of its own, whichever passes its tokens are in."""

    def __init__(self, session: mep.Session, paths: list[Path]):
        plan, traces = session.runtime.plan, [Trace(*load_trace(path)) for path in paths]
        super().__init__(joined(traces), (*plan.catalog.shape, plan.shape.top_k))
        self.skipped = 0  # Tokens of each trace.
        self._free = np.cumsum([0, *(trace.tokens for trace in traces)]).tolist()[:-1]
        self._starts: dict[tuple[int, ...], int] = {}  # By prompt.
        self._places: list[int] = []  # In the joined traces, of the pass that is running.
        self._all = mx.stack(self._ids)
        mx.eval(self._all)

    def follow(self, sequences: list[Sequence], tokens: int) -> None:
        self._places = []
        for sequence in sequences:
            if (prompt := tuple(sequence.prompt.tokens)) not in self._starts:
                self._starts[prompt] = self._free.pop(0)
            start = self._starts[prompt] + self.skipped + len(sequence.cache.tokens)
            self._places += range(start, start + tokens)
        self._now = self._all[:, mx.array(self._places)]

    def choose(self, layer: int, indices: mx.array) -> mx.array:
        return self.instead(self._now[layer], indices)

    def coming(self, layer: int) -> list[int]:
        return self.trace.experts[layer, self._places].ravel().tolist()


def replay_traces(session: mep.Session, paths: list[Path]) -> ReplayByRequest:
    replay, run = ReplayByRequest(session, paths), session.runtime.runner.run

    def followed(step: SequenceStep) -> mx.array | None:
        replay.follow(step.sequences, step.shape[1])
        return run(step)

    mock.patch.object(session.runtime.runner, "run", followed).start()
    session.runtime.observe(LookaheadStandIn(replay, session.runtime))
    session.runtime.observe(replay)
    return replay


def measure(
    session: mep.Session, prompts: tuple[str, ...], tokens: int, together: bool
) -> tuple[list[list[int]], float, int]:
    """The replies, the seconds that they took, and the bytes that were read."""
    began, read = time.perf_counter(), session.stats().bytes_read
    streams = (session.stream([{"role": "user", "content": p}], max_tokens=tokens) for p in prompts)
    replies = [stream.result().tokens for stream in (list(streams) if together else streams)]
    return replies, time.perf_counter() - began, session.stats().bytes_read - read


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--bits", type=int)
    parser.add_argument("--resident", type=float, default=0.6)
    parser.add_argument("--read-rate", help="throttle reads to so much a second")
    parser.add_argument("--requests", type=int, default=4, choices=range(2, len(PROMPTS) + 1))
    parser.add_argument("--tokens", type=int, default=128, help="of each reply")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--one-graph", choices=("on", "off"))
    parser.add_argument("--trace", type=Path, nargs="+")
    args = parser.parse_args()
    if args.trace and len(args.trace) != args.requests:
        parser.error(f"--trace needs {args.requests} files, one for each request.")
    prompts, make_store = PROMPTS[: args.requests], ModelSpec.store
    throttle = Throttle(parse_size(args.read_rate)) if args.read_rate else None
    options = {"bits": args.bits, "parallel": args.requests, "speculation": "off", "learn": False}
    options["one_graph"] = args.one_graph
    with mock.patch.object(ModelSpec, "store", lambda spec, _: make_store(spec, throttle)):
        session = mep.Session(
            built_in(args.model) or args.model, sampling="greedy", resident=args.resident, **options
        )
    with session:
        backend = session.runtime.backend
        print(f"{backend.describe()}, {backend.kernels} kernels, {session.runtime.paging.value}")
        replay = args.trace and replay_traces(session, args.trace)
        for together in (False, True):  # Reads the prompts, and lets a GPU compile its kernels.
            measure(session, prompts, 8, together)
        runs: dict[bool, list[tuple[list[list[int]], float, int]]] = {False: [], True: []}
        for number in range(args.rounds):
            if replay:
                replay.skipped = number * args.tokens
            for together in (False, True)[:: -1 if number % 2 else 1]:
                runs[together].append(measure(session, prompts, args.tokens, together))
    speeds = {}
    for together, label in ((False, "one at a time"), (True, f"{args.requests} together")):
        replies, seconds, read = zip(*runs[together])
        count = sum(len(reply) for each in replies for reply in each)
        speeds[together] = count / sum(seconds)
        print(f"{label}: {speeds[together]:.1f} tokens/s, {sum(read) / count / 1e6:.1f} MB a token")
    print(f"{speeds[True] / speeds[False]:.2f} x")
    if not replay:  # Under one, a prefix that requests share is routed as for whichever came first.
        same = all(run[0] == runs[False][0][0] for run in runs[True])
        print(f"The replies {'are the same' if same else 'differ'}.")


if __name__ == "__main__":
    main()
