"""Keeping a Mac awake through a long transfer. It has never been run there."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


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
