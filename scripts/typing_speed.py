"""The wait after Enter in the chat, for a message that is typed against the same one pasted.

    python scripts/typing_speed.py MODEL

Keys go into the real chat. Before each measured message it answers another, so that both ways start
from the same experts in memory. The wait ends when the reply's first token is shown.
"""

import argparse
import contextlib
import io
import os
import queue
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import mlx_expert_pager as mep
from mlx_expert_pager.cli.display import display, showing
from mlx_expert_pager.cli.interactive import keyboard, repl
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.sizes import parse_size
from mlx_expert_pager.storage.chats import KeptChat
from mlx_expert_pager.storage.store import Throttle

BEFORE = "Say hello."
MESSAGES = (  # Of about 60 tokens each.
    "I am planning a week of walking in the north of Portugal in early May with two friends, and "
    "one of them has a bad knee. We would like to sleep in small villages and travel by train "
    "where we can. Which route would you suggest, and what should we pack?",
    "My Python program reads a large CSV file line by line, builds a dictionary of totals for each "
    "customer, and then writes a report. It has become very slow since the file grew past ten "
    "million rows. Tell me how to find out where the time goes and what to change first",
)


def pasted(text: str) -> str:
    return f"\x1b[200~{text}\x1b[201~"


def wait_after_enter(
    session: mep.Session, keys: list[tuple[float, str]]
) -> tuple[float, list[int]]:
    """Each of `keys` is pressed after its delay. Returns the seconds, and the reply's tokens."""
    replies: queue.SimpleQueue[tuple[float, list[int]]] = queue.SimpleQueue()
    found: list[tuple[float, list[int]]] = []

    def watched(stream: Any, **_: Any) -> Any:
        shown = [time.perf_counter() for _ in stream]
        replies.put((shown[0], stream.result().tokens))
        return stream.result()

    def type_all() -> None:
        terminal.send_text(pasted(BEFORE) + "\r")
        replies.get()
        time.sleep(2)  # To read that reply.
        for delay, key in keys:
            time.sleep(delay)
            terminal.send_text(key)
        entered, (first, tokens) = time.perf_counter(), replies.get()
        found.append((first - entered, tokens))
        terminal.send_text("/bye\r")

    session.reset()
    request = {"max_tokens": 8, "cache_salt": str(time.time())}  # No run reuses another's prompt.
    with (
        create_pipe_input() as terminal,
        create_app_session(terminal, DummyOutput()),
        mock.patch.object(keyboard, "at_a_terminal", lambda: True),
        mock.patch.object(repl, "write_reply", watched),
    ):
        threading.Thread(target=type_all, daemon=True).start()
        repl.Chat(session, request, KeptChat("", {})).run()
    return found[0]


@contextlib.contextmanager
def throttled_session(args: argparse.Namespace) -> Iterator[mep.Session]:
    throttle, make_store = Throttle(parse_size(args.read_rate)), ModelSpec.store
    with mock.patch.object(ModelSpec, "store", lambda spec, _=None: make_store(spec, throttle)):
        session = mep.Session(args.model, resident=args.resident, sampling="greedy")
    with session, showing(), display().diverted(io.StringIO()):
        yield session


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--resident", type=float, default=0.33)
    parser.add_argument("--read-rate", default="300MB")
    parser.add_argument("--pace", type=float, default=0.2, help="seconds a key: 60 words a minute")
    parser.add_argument("--pauses", type=float, nargs="+", default=[1.0, 0.2], help="before Enter")
    parser.add_argument("--messages", type=int, nargs="+", default=range(len(MESSAGES)))
    args = parser.parse_args()
    ratios: dict[float, list[float]] = {pause: [] for pause in args.pauses}
    with (
        tempfile.TemporaryDirectory() as os.environ["MEP_HOME"],
        throttled_session(args) as session,
    ):
        for text in (MESSAGES[index] for index in args.messages):
            baseline, wanted = wait_after_enter(session, [(0, pasted(text) + "\r")])
            for pause in args.pauses:
                keys = [*((args.pace, key) for key in text), (pause, "\r")]
                seconds, tokens = wait_after_enter(session, keys)
                ratios[pause].append(seconds / baseline)
                same = "is the same" if tokens == wanted else "differs"
                print(
                    f"{text[:20]}...: pasted {baseline:.2f} s, typed {seconds:.2f} s with Enter "
                    f"after {pause} s; the reply {same}",
                    flush=True,
                )
    for pause, found in ratios.items():
        print(f"Enter after {pause} s: {statistics.mean(found):.2f} x the wait of pasting")


if __name__ == "__main__":
    main()
