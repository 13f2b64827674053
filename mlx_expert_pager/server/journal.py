"""The server's log: a line for each request, with none of its text."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shard_tools import report

from ..chat.replies import Reply
from .refusals import Refusal

_POLLED = ("/", "/health", "/metrics", "/api/ps")  # Logged only when they are refused.
MAX_WARNINGS = 1000


class Entry:
    """Owns what is known of one request's outcome. It runs on the event loop."""

    def __init__(self, method: str, path: str):
        self._method, self._path, self._began = method, path, time.monotonic()
        self.status = 0
        self.replies: list[Reply] = []
        self.refusal: Refusal | None = None

    def write(self) -> None:
        if self._path in _POLLED and not self.refusal:
            return
        head = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {self._method} {self._path[:100]}"
        parts = [f"{head} {self.status or '-'}", f"{time.monotonic() - self._began:.1f} s"]
        for reply in self.replies[:1]:
            stats = reply.stats
            parts += [
                f"prompt {stats.prompt_tokens} ({stats.cached_tokens} reused)",
                f"reply {stats.generated_tokens} at {stats.decode_tps:.1f} tokens/s",
                reply.finish_reason,
            ]
        if len(self.replies) > 1:
            parts.append(f"and {len(self.replies) - 1} more")
        if self.refusal:
            parts.append(f"refused: {self.refusal.for_log[:300]}")
        report.inform(re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", " · ".join(parts)))


@contextmanager
def warning_once() -> Iterator[None]:
    """Clients send the same request for hours, and its warning would fill the log."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        new = record.getMessage() not in said and len(said) < MAX_WARNINGS
        if new:
            said.add(record.getMessage())
        return new

    report.log.addFilter(is_new)
    try:
        yield
    finally:
        report.log.removeFilter(is_new)
