"""Closing connections that send no request. uvicorn times one out only after a response."""

import socket
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

MAX_IDLE, IDLE_SECONDS = 48, 10.0  # Connections with no request under way; the oldest go first.


class Listener(socket.socket):
    """A listening socket that keeps track of what it has accepted. The event loop calls it."""

    def __init__(self, bound: socket.socket):
        super().__init__(fileno=bound.detach())
        # By the client's address, each with when it was last used, and the oldest first.
        self._accepted: dict[Any, tuple[socket.socket, float]] = {}
        self._requests: Counter[Any] = Counter()
        self._just_accepted = False

    def accept(self) -> tuple[socket.socket, Any]:
        """Accepts one connection for each turn of the event loop. Otherwise, in a burst, the first
        ones would be closed as idle before their requests were read."""
        if self._just_accepted:
            self._just_accepted = False
            raise BlockingIOError
        connection, address = super().accept()
        self._accepted.pop(address[:2], None)
        self._accepted[address[:2]], self._just_accepted = (connection, time.monotonic()), True
        self.close_idle()
        return connection, address

    @contextmanager
    def in_use(self, client: Any) -> Iterator[None]:
        """The connection from this address is not idle meanwhile."""
        self._requests += Counter([client])
        try:
            yield
        finally:
            self._requests -= Counter([client])
            if entry := self._accepted.pop(client, None):
                self._accepted[client] = entry[0], time.monotonic()

    def close_idle(self) -> None:
        self._accepted = {a: entry for a, entry in self._accepted.items() if entry[0].fileno() >= 0}
        idle = [address for address in self._accepted if address not in self._requests]
        for newer, address in enumerate(reversed(idle)):
            connection, used = self._accepted[address]
            if newer >= MAX_IDLE or time.monotonic() - used >= IDLE_SECONDS:
                del self._accepted[address]
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)  # uvicorn sees the end, and closes it.
