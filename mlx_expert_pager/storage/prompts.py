"""The prompt cache's files, in a folder for each model. All models share one size limit."""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from shard_tools.files import cache_home

from .lru import LruFolder

LIFETIME = 7 * 24 * 3600  # Seconds that a file is kept without being used.
LOCK_SECONDS = 5  # Longer than any write. A process that was suspended may hold the lock for good.


def prompts_home() -> Path:
    return cache_home() / "prompts"


def expire_prompts() -> None:
    """Delete every model's files that have gone unused for a week. It never waits or raises."""
    home = prompts_home()
    with suppress(OSError):
        for path in (*home.glob("*/*"), home / ".partial"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > LIFETIME:
                    path.unlink()


def remove_prompts(folder: Path) -> None:
    """One model's, also while a server is writing them."""
    store = PromptStore(None)
    with store.index() as index, suppress(FileNotFoundError):
        shutil.rmtree(folder)
        store.rescan(index)


class PromptStore(LruFolder):
    """Only its owner can read it. A file's modification time is when it was last used."""

    pattern, prefix, mode = "*/*", ".", 0o600

    def __init__(self, limit: int | None):
        super().__init__(prompts_home(), limit)
        self._found_locked = False

    def lock_seconds(self) -> float:
        """Replies wait for writes, so a lock that was not to be had is not waited for again."""
        found_locked, self._found_locked = self._found_locked, True
        return 0 if found_locked else LOCK_SECONDS

    @contextmanager
    def index(self) -> Iterator[sqlite3.Connection]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        with super().index() as index:
            self._found_locked = False
            yield index

    def used(self, names: Sequence[str]) -> None:
        """Of these, the last will be the first to go."""
        now = time.time()
        for number, name in enumerate(names):
            self.touch(name, when := now - number * 1e-6)
            with suppress(OSError):
                os.utime(self.folder / name, (when, when))

    def tidy(self) -> None:
        """Delete what has expired, and come down to the limit."""
        expire_prompts()
        with self.index() as index:
            self.rescan(index)
            for folder in self.folder.glob("[!.]*"):
                with suppress(OSError):
                    folder.rmdir()  # Only if it is empty.
        self.enforce()
