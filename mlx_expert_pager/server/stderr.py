"""A pipe that nobody reads, or a terminal that is paused, must not stop the server."""

import atexit
import io
import os
import queue
import sys
import threading
from contextlib import suppress
from typing import Any

MAX_UNWRITTEN = 1000


def never_block() -> None:
    """For the rest of the process. Call it before importing libraries, whose loggers keep the
    stderr that they find."""
    with suppress(io.UnsupportedOperation, AttributeError):  # It is no file, or it is closed.
        writer = _BackgroundWriter(sys.stderr.fileno())
        sys.stderr = io.TextIOWrapper(writer, sys.stderr.encoding, "replace", write_through=True)
        atexit.register(writer.drain, 1.0)


class _BackgroundWriter(io.RawIOBase):
    """Its own thread does the writing, and holds no lock meanwhile. When too much is waiting for
    that thread, the rest is dropped."""

    name = "<stderr>"

    def __init__(self, fd: int):
        self._fd, self._waiting = fd, queue.SimpleQueue[bytes | threading.Event]()
        threading.Thread(target=self._run, name="mep-log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, data: Any) -> int:
        if self._waiting.qsize() < MAX_UNWRITTEN:
            self._waiting.put(bytes(data))
        return len(data)

    def drain(self, seconds: float) -> None:
        self._waiting.put(written := threading.Event())
        written.wait(seconds)

    def _run(self) -> None:
        while True:
            if isinstance(item := self._waiting.get(), threading.Event):
                item.set()
                continue
            with suppress(OSError):
                while item:
                    item = item[os.write(self._fd, item) :]
