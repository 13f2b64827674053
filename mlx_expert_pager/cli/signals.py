"""Ending a command by a signal, so that what it has learned is still saved."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def unwinding() -> Iterator[list[tuple[int, float]]]:
    """Ctrl-C, SIGTERM and a closed terminal all unwind the stack. Yields which came, and when."""
    received: list[tuple[int, float]] = []

    def handle(number: int, frame: Any) -> None:
        ending = any(earlier != signal.SIGINT for earlier, _ in received)
        received.append((number, time.monotonic()))
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        # A closing terminal sends several, and the later ones would stop the saving.
        if not ending:
            sys.exit(128 + number)

    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    # One that is ignored, as under nohup, stays so.
    before = {n: signal.signal(n, handle) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            if not received or number == signal.SIGINT:
                signal.signal(number, handler)
