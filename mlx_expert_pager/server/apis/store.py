"""The latest responses, for `previous_response_id`."""

import json
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...errors import BudgetError

MAX_RESPONSES, MAX_BYTES = 256, 8 * 10**6  # Compressed, each with its whole conversation.
_PARSED_BYTES = 30  # For each byte of JSON, when it is all small objects.


class _Entry(NamedTuple):
    data: bytes
    length: int  # Before compression.
    release: Callable[[], None]


class ResponseStore:
    """Owns the entries and their share of the budget. They are kept in memory only, each for the
    API key that made it, and the least recently used go first. Any thread but the event loop's may
    call it, since it may wait."""

    def __init__(self, hold: Callable[[int], Callable[[], None]]):
        """`hold` takes bytes from the budget, and returns what gives them back."""
        self._hold, self._lock = hold, threading.Lock()
        self._entries: dict[tuple[str | None, str], _Entry] = {}

    def put(self, key: str | None, id: str, value: Any) -> bool:
        """Returns whether there was room."""
        text = json.dumps(value).encode()
        if len(data := zlib.compress(text, 1)) > MAX_BYTES:
            return False
        with self._lock:
            total = len(data) + sum(len(entry.data) for entry in self._entries.values())
            while len(self._entries) >= MAX_RESPONSES or total > MAX_BYTES:
                (oldest := self._entries.pop(next(iter(self._entries)))).release()
                total -= len(oldest.data)
            try:
                self._entries[key, id] = _Entry(data, len(text), self._hold(len(data)))
            except BudgetError:
                return False
        return True

    @contextmanager
    def opened(self, key: str | None, id: str) -> Iterator[Any]:
        """None if there is no such entry."""
        with self._lock:
            if entry := self._entries.pop((key, id), None):
                self._entries[key, id] = entry
        release = self._hold(_PARSED_BYTES * entry.length if entry else 0)
        try:
            yield json.loads(zlib.decompress(entry.data)) if entry else None
        finally:
            release()

    def delete(self, key: str | None, id: str) -> bool:
        with self._lock:
            if entry := self._entries.pop((key, id), None):
                entry.release()
        return bool(entry)
