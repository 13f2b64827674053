"""The latest responses, for `previous_response_id`."""

import json
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...api.session import Session
from ...errors import BudgetError

MAX_RESPONSES, MAX_BYTES = 256, 8 * 10**6  # Compressed, each with its whole conversation.
_PARSED_BYTES = 30  # For each byte of JSON, when it is all small objects.


class ResponseStore:
    """Owns the entries and their share of the budget. They are kept in memory only, and the least
    recently used go first. Any thread but the event loop's may call it, since it may wait."""

    def __init__(self, session: Session):
        self._session, self._lock = session, threading.Lock()
        self._entries: dict[str, tuple[bytes, int]] = {}  # With the length before compression.

    def put(self, id: str, value: Any) -> bool:
        """Returns whether there was room."""
        text = json.dumps(value).encode()
        if len(data := zlib.compress(text, 1)) > MAX_BYTES:
            return False
        with self._lock:
            total = len(data) + sum(len(kept) for kept, _ in self._entries.values())
            while len(self._entries) >= MAX_RESPONSES or total > MAX_BYTES:
                total -= self._drop(next(iter(self._entries)))
            try:
                self._session.admit(len(data))
            except BudgetError:
                return False
            self._entries[id] = data, len(text)
        return True

    @contextmanager
    def opened(self, id: str) -> Iterator[Any]:
        """None if there is no such entry."""
        with self._lock:
            if entry := self._entries.pop(id, None):
                self._entries[id] = entry
        data, length = entry or (b"", 0)
        self._session.admit(_PARSED_BYTES * length)
        try:
            yield json.loads(zlib.decompress(data)) if entry else None
        finally:
            self._session.release(_PARSED_BYTES * length)

    def delete(self, id: str) -> bool:
        with self._lock:
            return id in self._entries and bool(self._drop(id))

    def _drop(self, id: str) -> int:
        self._session.release(size := len(self._entries.pop(id)[0]))
        return size
