"""Keeping a Mac awake through a transfer or a reply. It has never been run there."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

AWAKE_SECONDS = 300  # Long enough for an agent to run its tools between two requests.
RENEWAL_SECONDS = 60
_latest: tuple[float, subprocess.Popen[bytes] | None] = (-RENEWAL_SECONDS, None)


def stay_awake() -> None:
    """For the next few minutes. It is cheap enough to call at every token."""
    global _latest
    (began, earlier), now = _latest, time.monotonic()
    if sys.platform == "darwin" and now - began >= RENEWAL_SECONDS:
        _latest = now, earlier
        command = ["/usr/bin/caffeinate", "-i", "-t", str(AWAKE_SECONDS), "-w", str(os.getpid())]
        with suppress(OSError):
            # With a full path and `close_fds` off, Python spawns it without forking the model.
            _latest = now, subprocess.Popen(command, close_fds=False)
            if earlier:
                earlier.terminate()
                earlier.wait()


@contextmanager
def awake() -> Iterator[None]:
    process = None
    if sys.platform == "darwin":
        with suppress(OSError):
            # With -w it also ends if this process is killed.
            process = subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
    try:
        yield
    finally:
        if process:
            process.terminate()
            process.wait()
