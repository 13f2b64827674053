"""Tokens a second of several requests together, against the same requests one at a time.

    python scripts/batch_speed.py MODEL --resident 0.6
    python scripts/batch_speed.py MODEL --resident 0.33 --read-rate 3GB

MODEL may also be one of `mep bench`'s built-in shapes. It runs on MLX's default device. One Session
serves both ways in alternate rounds, so that a machine whose speed drifts treats them alike. The
prompts are read beforehand, and the clock runs from the first request to the end of the last reply.
"""

import argparse
import time
from unittest import mock

import mlx_expert_pager as mep
from mlx_expert_pager.measure.shapes import built_in
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.sizes import parse_size
from mlx_expert_pager.storage.store import Throttle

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
    args = parser.parse_args()
    prompts, make_store = PROMPTS[: args.requests], ModelSpec.store
    throttle = Throttle(parse_size(args.read_rate)) if args.read_rate else None
    options = {"bits": args.bits, "parallel": args.requests, "speculation": "off", "learn": False}
    options["one_graph"] = args.one_graph
    with mock.patch.object(ModelSpec, "store", lambda spec, _: make_store(spec, throttle)):
        session = mep.Session(built_in(args.model) or args.model, resident=args.resident, **options)
    with session:
        backend = session.runtime.backend
        print(f"{backend.describe()}, {backend.kernels} kernels, {session.runtime.paging.value}")
        for together in (False, True):  # Reads the prompts, and lets a GPU compile its kernels.
            measure(session, prompts, 8, together)
        runs: dict[bool, list[tuple[list[list[int]], float, int]]] = {False: [], True: []}
        for number in range(args.rounds):
            for together in (False, True)[:: -1 if number % 2 else 1]:
                runs[together].append(measure(session, prompts, args.tokens, together))
    speeds = {}
    for together, label in ((False, "one at a time"), (True, f"{args.requests} together")):
        replies, seconds, read = zip(*runs[together])
        count = sum(len(reply) for each in replies for reply in each)
        speeds[together] = count / sum(seconds)
        print(f"{label}: {speeds[together]:.1f} tokens/s, {sum(read) / count / 1e6:.1f} MB a token")
    same = all(run[0] == runs[False][0][0] for run in runs[True])
    print(
        f"{speeds[True] / speeds[False]:.2f} x; the replies {'are the same' if same else 'differ'}"
    )


if __name__ == "__main__":
    main()
