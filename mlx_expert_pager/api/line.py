"""Keeping a conversation's turns in the order in which they were asked for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Line:
    """A lock whose place in line is taken on one thread, and may be waited for on another. It owns
    the tickets, and any thread may call it."""

    def __init__(self) -> None:
        self._tickets: list[object] = []
        self._changed, self._held = threading.Condition(), False

    def join(self) -> object:
        """The ticket must be given to `turn` or to `leave`."""
        with self._changed:
            self._tickets.append(ticket := object())
        return ticket

    def leave(self, ticket: object) -> None:
        with self._changed, suppress(ValueError):
            self._changed.notify_all()
            self._tickets.remove(ticket)

    def wait(self, ticket: object) -> None:
        """Until it is the first in line, or has left."""
        with self._changed:
            self._changed.wait_for(lambda: ticket not in self._tickets[1:])

    @contextmanager
    def turn(self, ticket: object | None = None) -> Iterator[None]:
        """Without a ticket, after all who have one now."""
        ticket = ticket or self.join()

        def is_next() -> bool:
            # Ctrl-C may make a caller leave just after it has handed its ticket to another thread.
            return not self._held and ticket not in self._tickets[1:]

        try:
            with self._changed:
                self._changed.wait_for(is_next)
                self._held = True
            try:
                yield
            finally:
                self._held = False
        finally:
            self.leave(ticket)
