"""The wait for the first token after a restart, with the prompt cache and without.

    python scripts/restart_speed.py MODEL

Each run is a new process with the same long system prompt. One asks another question, to fill the
cache. The cache's files are then dropped from the page cache where the system allows it, and two
more runs ask the same question: one with the cache, and one without.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

FIRST, QUESTION = "Which modules are there?", "What does the first function do?"


def system_prompt(tokenizer: Any, tokens: int) -> str:
    """Source code, as a coding agent's has. This is Python's own."""
    ids = tokenizer.encode(Path(argparse.__file__).read_text())
    ids *= tokens // len(ids) + 1
    return tokenizer.decode(ids[:tokens], clean_up_tokenization_spaces=False)


def answer(args: argparse.Namespace) -> None:
    import mlx_expert_pager as mep

    options = {"prompt_cache": args.cache, "learn": False}
    with mep.Session(args.model, sampling="greedy", resident=args.resident, **options) as session:
        system = system_prompt(session.engine.tokenizer, args.tokens)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": args.ask}]
        asked = time.time()
        stream = session.stream(messages, max_tokens=32)
        next(stream)
        first, reply = time.time(), stream.result()
        hardware = session.runtime.backend.describe()
    print(json.dumps([asked, first, reply.tokens, vars(reply.stats), hardware]))


def run(label: str, question: str, cache: str) -> tuple[float, float, list[int]]:
    """Seconds to the first token from the request and from the process's start, and the reply."""
    began = time.time()
    command = [sys.executable, *sys.argv, "--ask", question, "--cache", cache]
    asked, first, tokens, stats, hardware = json.loads(subprocess.check_output(command))
    print(
        f"{label}: {first - asked:.2f} s from the request, {first - began:.2f} s from the start; "
        f"{stats['cached_tokens']} of {stats['prompt_tokens']} tokens cached; {hardware}",
        flush=True,
    )
    return first - asked, first - began, tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a folder")
    parser.add_argument("--resident", type=float, default=0.6)
    parser.add_argument("--tokens", type=int, default=8000, help="of the system prompt")
    parser.add_argument("--ask", help=argparse.SUPPRESS)
    parser.add_argument("--cache", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.ask:
        return answer(args)
    from mlx_expert_pager.measure.disk import evict

    with tempfile.TemporaryDirectory() as home:
        os.environ["MEP_HOME"] = home
        run("filling the cache", FIRST, "10GB")
        files = list(Path(home).rglob("prompts/*/*"))
        os.sync()
        place = "the disk" if evict(files) else "the page cache"
        print(f"{sum(path.stat().st_size for path in files) / 1e6:.0f} MB, to be read from {place}")
        warm, cold = run("restarted", QUESTION, "10GB"), run("no cache", QUESTION, "off")
    print(
        f"{cold[0] / warm[0]:.0f} x sooner from the request, {cold[1] / warm[1]:.0f} x from the "
        f"start; the reply {'is the same' if warm[2] == cold[2] else 'differs'}"
    )


if __name__ == "__main__":
    main()
