"""Messages round a ring of TCP connections, with waits that end when a rank is lost.

Messages go to the right. The other direction of each connection carries a heartbeat, and at the end
the reason for it. MLX's own ring is not used: it spins while it waits to receive, and never gives
up on a machine that has gone silent.
"""

import atexit
import contextlib
import functools
import json
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from shard_tools import report
from shard_tools.formats.arrays import dtype_of, spec_of
from shard_tools.formats.tensorfile import Spec

from ...errors import PagerError, UsageError, translated
from .connections import JOIN_SECONDS, Neighbours, connect

BEAT_SECONDS = 1.0
SILENT_BEATS = 10  # A neighbour that misses so many is lost.
FINISHED = "The ranks have finished."
# A message is the length of its JSON, the length of its JSON and arrays together, and then those.
_SIZES = struct.Struct("<QQ")


class Ended(PagerError):
    """No more messages can be sent or received."""


class Message(NamedTuple):
    head: dict[str, Any]
    arrays: dict[str, mx.array]


@functools.cache
def join() -> "Ring":
    """This process's ring. The first call waits for its neighbours."""
    return Ring(connect())


class Ring:
    """Owns the thread that watches the right neighbour, and the reason why the ring ended. One
    thread at a time may send and receive; any thread may call `end`."""

    def __init__(self, neighbours: Neighbours):
        self.rank, self.size, self._left, self._right = neighbours
        self.reason: str | None = None
        self._notifying, self._claimed = threading.Lock(), threading.Lock()
        self._end_reported = threading.Event()  # Whether a caller knows that the ring has ended.
        self._watcher = threading.Thread(target=self._watch, name="mep-ring", daemon=True)
        self._watcher.start()
        atexit.register(self.end, _lost(self.rank, "has stopped") if self.rank else FINISHED)

    def claim(self) -> None:
        """Followers serve one model, and exit with it."""
        if not self._claimed.acquire(blocking=False):
            raise UsageError("Ranks share one model for each launch. Launch again for another.")

    def send(self, head: dict[str, Any], arrays: dict[str, mx.array] | None = None) -> None:
        """To the right neighbour."""
        arrays = arrays or {}
        specs = [astuple(spec_of(name, array)) for name, array in arrays.items()]
        text = json.dumps([head, specs]).encode()
        parts = [text, *(memoryview(array).tobytes() for array in arrays.values())]
        sizes = _SIZES.pack(len(text), sum(map(len, parts)))
        with self._transfer():
            self._right.sendall(b"".join([sizes, *parts]))

    def receive(self) -> Message:
        """From the left neighbour."""
        with self._transfer():
            start, size = _SIZES.unpack(self._read(_SIZES.size).data)
            body = self._read(size)
        head, specs = json.loads(body[:start].tobytes())
        arrays = {}
        for spec in (Spec(*fields) for fields in specs):
            data, start = body[start : start + spec.nbytes], start + spec.nbytes
            arrays[spec.name] = mx.array(data).view(dtype_of(spec)).reshape(spec.shape)
        return Message(head, arrays)

    def wait(self, seconds: float | None) -> bool:
        """Whether `receive` has anything to return or to raise."""
        return bool(select.select([self._left], [], [], seconds)[0])

    def end(self, reason: str = FINISHED) -> None:
        """Tell every rank why the ring ends. This waits until the reason has gone round, because
        closing a socket sooner could discard it."""
        self._end_reported.set()
        self._notify_left(reason)
        if threading.current_thread() is not self._watcher:
            self._watcher.join(2 * BEAT_SECONDS)

    @contextlib.contextmanager
    def ending_on_error(self) -> Iterator[None]:
        """The other ranks fail with the same message."""
        try:
            with translated():
                yield
        except Exception as error:
            self.end(f"Rank {self.rank} failed. {error}")
            raise

    def _read(self, count: int) -> np.ndarray:
        data = np.empty(count, np.uint8)
        unfilled = data.data
        while unfilled:
            if not (received := self._left.recv_into(unfilled)):
                raise ConnectionResetError
            unfilled = unfilled[received:]
        return data

    @contextlib.contextmanager
    def _transfer(self) -> Iterator[None]:
        """A transfer that breaks off leaves half a message behind, so it ends the ring."""
        if self.reason:
            self._end_reported.set()
            raise Ended(self.reason)
        try:
            yield
        except OSError as error:
            self._end_reported.set()
            self._watcher.join(SILENT_BEATS * BEAT_SECONDS)  # It finds out which rank was lost.
            self.end(_lost(self.rank, "has lost its connection"))
            raise Ended(self.reason) from error
        except BaseException:
            self.end(_lost(self.rank, "was interrupted"))
            raise

    def _watch(self) -> None:
        self._notify_left(self._exchange_heartbeats())
        for each in (self._left, self._right):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # Whatever waits on it now fails.
        if not self._end_reported.wait(2 * BEAT_SECONDS):  # No request is running to say it.
            report.warn(str(self.reason))

    def _exchange_heartbeats(self) -> str:
        """Beat until the right neighbour gives a reason to end, or is lost. Missed beats are
        counted, and not seconds, so that a pause of this process isn't blamed on another."""
        neighbour, heard = (self.rank + 1) % self.size, b""
        missed = -int(JOIN_SECONDS / BEAT_SECONDS)  # It may still be waiting for its own neighbour.
        while missed < SILENT_BEATS:
            self._notify_left(None)
            missed, due = missed + 1, time.monotonic() + BEAT_SECONDS
            while select.select([self._right], [], [], max(0, due - time.monotonic()))[0]:
                try:
                    data = self._right.recv(4096)
                except OSError:
                    data = b""
                if not data:
                    return _lost(neighbour, "has stopped")
                heard, missed = (heard + data).lstrip(), 0
                if heard.endswith(b"\n"):
                    return json.loads(heard)
        return _lost(neighbour, f"has been silent for {SILENT_BEATS * BEAT_SECONDS:g} s")

    def _notify_left(self, reason: str | None) -> None:
        """A heartbeat is a space. A reason is a line of JSON, and only the first is sent."""
        with self._notifying, contextlib.suppress(OSError):
            if not self.reason:
                self.reason = reason
                self._left.sendall(f"{json.dumps(reason)}\n".encode() if reason else b" ")


def _lost(rank: int, how: str) -> str:
    return f"Rank {rank} {how}. Check its machine and its messages, then launch all ranks again."
