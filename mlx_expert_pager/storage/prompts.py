"""The prompt cache's files. All models share one size limit, and the least recently used go."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from shard_tools.errors import Locked
from shard_tools.files import PARTIAL, atomic, cache_home, require_disk

LOCK_SECONDS = 5  # Longer than any write. A process that was suspended may hold the lock for good.
SPARE_DISK = 500 * 10**6  # Left free for other programs.
EMPTIED_TO = 0.95  # Of the limit, so that a full cache is not listed again for every write.


def prompts_home() -> Path:
    return cache_home() / "prompts"


def remove_prompts(folder: Path) -> None:
    """One model's, also while a server is writing them."""
    with _locked(folder.parent), suppress(FileNotFoundError):
        shutil.rmtree(folder)


@contextmanager
def _locked(home: Path, patient: bool = True) -> Iterator[None]:
    home.mkdir(0o700, parents=True, exist_ok=True)
    home.chmod(0o700)
    lock = FileLock(home / ".lock", mode=0o600)
    try:
        lock.acquire(LOCK_SECONDS if patient else 0)
    except TimeoutError as error:
        raise Locked(0, "Another process keeps it locked", str(home)) from error
    try:
        yield
    finally:
        lock.release()


class PromptFolder:
    """One model's files. Any thread of any process may use them.

    Writers take turns under a lock file. Readers need none, because a file appears whole. A file's
    modification time is when it was last used. `.size` is at least the bytes of all the files: it
    is raised before a write, and counted anew when it reaches the limit.
    """

    def __init__(self, name: str, limit: int):
        self._home, self.limit = prompts_home(), limit
        self.path = self._home / name
        self._patient = True

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except OSError:
            return []

    def touch(self, names: Sequence[str]) -> None:
        """They have just been used. The last of them will be the first to go."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now - 1000 * index,) * 2)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def tidy(self) -> None:
        """Clear what killed processes left, and come down to the limit, which may be a new one."""
        with self._turn():
            self._record(self._evict(self.limit, self.limit, set()))

    @contextmanager
    def adding(self, name: str, nbytes: int, needs: Sequence[str]) -> Iterator[BinaryIO | None]:
        """A file to write at most `nbytes` to, or None if it exists or can't fit. It is of no use
        without the files that it `needs`, so they never make way for it, and will outlast it."""
        with self._turn():
            if (self.path / name).exists() or not self._make_room(nbytes, set(needs)):
                yield None
                return
            require_disk(self._home, nbytes + SPARE_DISK)
            self.path.mkdir(0o700, exist_ok=True)
            with atomic(self.path / name, durable=False) as file:
                os.fchmod(file.fileno(), 0o600)
                yield file
            self.touch([*needs, name])

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Replies wait for writes, so a lock that was not to be had is not waited for again."""
        patient, self._patient = self._patient, False
        with _locked(self._home, patient):
            self._patient = True
            yield

    def _make_room(self, nbytes: int, kept: set[str]) -> bool:
        if nbytes > self.limit:
            return False
        try:
            used = int((self._home / ".size").read_bytes())
        except (OSError, ValueError):
            used = self.limit
        if not 0 <= used <= self.limit - nbytes:
            used = self._evict(self.limit - nbytes, int(EMPTIED_TO * self.limit) - nbytes, kept)
        fits = used + nbytes <= self.limit
        self._record(used + nbytes if fits else used)
        return fits

    def _record(self, used: int) -> None:
        with atomic(self._home / ".size", durable=False) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(str(used).encode())

    def _evict(self, most: int, goal: int, kept: set[str]) -> int:
        """If the files take more than `most` bytes, bring them to `goal`. Returns what is left."""
        for leftover in self._home.rglob(f"*{PARTIAL}"):  # Under the lock, nobody is writing.
            leftover.unlink(missing_ok=True)
        files = []
        for path in self._home.glob("*/*"):
            with suppress(FileNotFoundError):  # A reader found it damaged.
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files) if used > most else ():
            if used > goal and path.name not in kept:
                path.unlink(missing_ok=True)
                used -= size
                with suppress(OSError):
                    path.parent.rmdir()  # Only if that was its last file.
        return used
