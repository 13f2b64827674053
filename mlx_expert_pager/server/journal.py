"""One line for each request. It never holds a prompt or a reply."""

import re
import select
import sys
import time

from shard_tools import report

from ..chat.replies import Reply
from .guard import Refusal

_POLLED = ("/health", "/metrics")  # Worth a line only when they are refused.


class Entry:
    """Owns what is known of one request's outcome. It runs on the event loop."""

    def __init__(self, method: str, path: str):
        self._method, self._path, self._began = method, path, time.monotonic()
        self.status = 0
        self.reply: Reply | None = None
        self.refusal: Refusal | None = None

    def write(self) -> None:
        if (self._path in _POLLED and not self.refusal) or _stderr_is_full():
            return
        head = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {self._method} {self._path[:100]}"
        parts = [f"{head} {self.status or '-'}", f"{time.monotonic() - self._began:.1f} s"]
        if self.reply:
            stats = self.reply.stats
            parts += [
                f"prompt {stats.prompt_tokens} ({stats.cached_tokens} reused)",
                f"reply {stats.generated_tokens} at {stats.decode_tps:.1f} tokens/s",
                self.reply.finish_reason,
            ]
        if self.refusal:
            parts.append(f"refused: {self.refusal.for_log[:300]}")
        report.inform(re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", " · ".join(parts)))


def _stderr_is_full() -> bool:
    """A pipe that nobody reads, or a terminal that is paused, must not stop the server."""
    try:
        return not select.select([], [sys.stderr], [], 0)[1]
    except (OSError, ValueError, TypeError):  # It is no file.
        return False
