"""Messages round MLX's ring, with waits that sleep and that end when a rank is lost.

Messages go to the right, through `mx.distributed`. MLX spins while it waits to receive, and never
gives up on a machine that has gone silent. So a rank first waits on MLX's own socket, and uses the
idle direction of each connection for a heartbeat, and for the reason when the ring ends.
"""

import atexit
import contextlib
import functools
import json
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import psutil

from shard_tools import report
from shard_tools.formats.arrays import dtype_of, spec_of
from shard_tools.formats.tensorfile import Spec

from ...errors import PagerError, UsageError, translated

BEAT_SECONDS = 1.0
SILENT_BEATS = 10  # A neighbour that misses so many is lost.
STARTING_BEATS = 40  # Before its first. MLX may go on trying to connect it for 31 s.
FINISHED = "The ranks have finished."
# A message starts with where its JSON ends and where it ends itself. Arrays follow the JSON.
_SIZES = struct.Struct("<QQ")


class Ended(PagerError):
    """No more messages can be sent or received."""


class Message(NamedTuple):
    head: dict[str, Any]
    arrays: dict[str, mx.array]


@functools.cache
def join() -> "Ring":
    """This process's ring. The first call waits for every other rank."""
    way_out = "Start it with `mlx.launch --backend ring`, on two or more hosts."
    try:
        rank, hosts = int(os.environ["MLX_RANK"]), Path(os.environ["MLX_HOSTFILE"]).read_bytes()
        ports = [
            [int(address.rpartition(":")[2]) for address in host] for host in json.loads(hosts)
        ]
        if not 0 <= rank < len(ports) > 1:
            raise ValueError
    except (KeyError, OSError, ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"--distributed finds no other ranks. {way_out}") from error
    report.inform(f"Rank {rank} of {len(ports)} is waiting for the others.")
    try:
        group = mx.distributed.init(strict=True, backend="ring")
    except (RuntimeError, ValueError) as error:
        raise PagerError(
            f"Rank {rank} can't reach the others: {error}. Check that all of them have started, "
            "and that no firewall blocks their ports."
        ) from error
    left, right = _sockets("laddr", ports[rank]), _sockets("raddr", ports[(rank + 1) % len(ports)])
    return Ring(group, left, right)


def _sockets(end: str, ports: list[int]) -> list[socket.socket]:
    """Copies of MLX's connections that have these ports at this end."""
    connected = (c for c in psutil.Process().net_connections("tcp") if c.raddr)
    by_port = {getattr(c, end).port: c for c in connected}
    if not all(port in by_port for port in ports):
        raise Ended("A rank stopped as it started. Its own messages say why.")
    return [socket.fromfd(by_port[p].fd, by_port[p].family, socket.SOCK_STREAM) for p in ports]


class Ring:
    """Owns the thread that watches the right neighbour, and the reason why the ring ended. One
    thread at a time may send and receive; any thread may call `end`."""

    def __init__(self, group: Any, left: list[socket.socket], right: list[socket.socket]):
        self._group, self._left, self._right = group, left[0], right[0]
        self._sockets = left + right
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.reason: str | None = None
        self._telling, self._claimed = threading.Lock(), threading.Lock()
        self._noticed = threading.Event()  # Whether a caller knows that the ring has ended.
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
        sizes = _SIZES.pack(_SIZES.size + len(text), _SIZES.size + sum(map(len, parts)))
        frame, to = mx.array(memoryview(b"".join([sizes, *parts]))), (self.rank + 1) % self.size
        with self._in_step():
            mx.eval(mx.distributed.send(frame, to, group=self._group, stream=mx.cpu))

    def receive(self) -> Message:
        """From the left neighbour."""
        source = (self.rank - 1) % self.size
        with self._in_step():
            start, size = self._peek_sizes()
            frame = mx.distributed.recv((size,), mx.uint8, source, group=self._group, stream=mx.cpu)
            mx.eval(frame)
        body = np.asarray(frame)
        head, specs = json.loads(body[_SIZES.size : start].tobytes())
        arrays = {}
        for spec in (Spec(*fields) for fields in specs):
            data, start = body[start : start + spec.nbytes], start + spec.nbytes
            arrays[spec.name] = mx.array(data).view(dtype_of(spec)).reshape(spec.shape)
        return Message(head, arrays)

    def wait(self, seconds: float | None) -> bool:
        """Whether `receive` has anything to return or to raise."""
        return bool(select.select([self._left], [], [], seconds)[0])

    def end(self, reason: str = FINISHED) -> None:
        """Tell every rank. It waits for the reason to come round, since closing a socket sooner
        could discard it."""
        self._noticed.set()
        self._tell(reason)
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

    def _peek_sizes(self) -> tuple[int, int]:
        """MLX must be told a message's size, and sending that apart would double the delay."""
        while self.wait(None) and (seen := self._left.recv(_SIZES.size, socket.MSG_PEEK)):
            if len(seen) == _SIZES.size:
                return _SIZES.unpack(seen)
            if self.reason:
                break
        raise ConnectionResetError

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """After half a message, or a failure of MLX's, nothing more can be sent."""
        if self.reason:
            self._noticed.set()
            raise Ended(self.reason)
        try:
            yield
        except (RuntimeError, OSError) as error:
            self._noticed.set()
            self._watcher.join(SILENT_BEATS * BEAT_SECONDS)  # It learns which rank it was.
            self.end(_lost(self.rank, "has lost its connection"))
            raise Ended(self.reason) from error
        except BaseException:
            self.end(_lost(self.rank, "was interrupted"))
            raise

    def _watch(self) -> None:
        self._tell(self._listen())
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # Whatever waits on it now fails.
        if not self._noticed.wait(2 * BEAT_SECONDS):  # An idle chat or server.
            report.warn(str(self.reason))

    def _listen(self) -> str:
        """Beat until the right neighbour gives a reason to end, or is lost. Missed beats are
        counted, and not seconds, so that a pause of this process isn't blamed on another."""
        neighbour, heard, missed = (self.rank + 1) % self.size, b"", -STARTING_BEATS
        while missed < SILENT_BEATS:
            self._tell(None)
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

    def _tell(self, reason: str | None) -> None:
        """The left neighbour gets a space for a heartbeat, and the first reason as a line."""
        with self._telling, contextlib.suppress(OSError):
            if not self.reason:
                self.reason = reason
                self._left.sendall(f"{json.dumps(reason)}\n".encode() if reason else b" ")


def _lost(rank: int, how: str) -> str:
    return f"Rank {rank} {how}. Check its machine and its messages, then launch all ranks again."
