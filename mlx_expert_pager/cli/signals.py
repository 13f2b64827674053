"""Ending a command by a signal, so that what it has learned is still saved, and suspending it."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..engine.suspension import all_between_steps

SUSPEND_WAIT = 3.0  # Seconds for which the main thread stands still while a step ends.


@contextmanager
def unwinding() -> Iterator[list[tuple[int, float]]]:
    """Ctrl-C, SIGTERM and a closed terminal all unwind the stack. Yields which came, and when."""
    received: list[tuple[int, float]] = []

    def handle(number: int, frame: Any) -> None:
        is_ending = any(earlier != signal.SIGINT for earlier, _ in received)
        received.append((number, time.monotonic()))
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        # A closing terminal sends several, and the later ones would stop the saving.
        if not is_ending:
            sys.exit(128 + number)

    ending = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), handle)
    suspension = _Suspension()
    handlers = ending | {signal.SIGTSTP: suspension.begin, signal.SIGCONT: suspension.call_off}
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    # One that is ignored, as under nohup, stays so.
    before = {
        number: signal.signal(number, handler)
        for number, handler in handlers.items()
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, earlier in before.items():
            if not received or number not in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, earlier)


class _Suspension:
    """Ctrl-Z stops the process between two steps. In the middle of one, the GPU would go on
    waiting for experts that nobody reads. A second Ctrl-Z stops it at once."""

    def __init__(self) -> None:
        self._wanted = False

    def begin(self, *_: Any) -> None:
        if self._wanted:
            return self._stop()
        self._wanted = True
        # On a thread, because the step may need a lock that the main thread holds just now.
        thread = threading.Thread(target=self._after_the_step, name="mep-suspend", daemon=True)
        thread.start()
        thread.join(SUSPEND_WAIT)

    def call_off(self, *_: Any) -> None:
        self._wanted = False

    def _after_the_step(self) -> None:
        with all_between_steps():
            self._stop()

    def _stop(self) -> None:
        if self._wanted:
            self._wanted = False
            signal.raise_signal(signal.SIGSTOP)
