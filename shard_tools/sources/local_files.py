"""Reading a blob's bytes from local files into given buffers."""

import contextlib
import fcntl
import mmap
import os
import sys
import threading
from collections.abc import Iterator

from ..errors import Damaged
from ..files import checksum
from ..formats.catalog import Blob, Extent
from ..formats.tensorfile import refuse_stand_ins
from .folder import Source, Stamp, sample, stamp

MAX_OPEN = 64  # Of macOS's 256.


def scatter(extents: list[Extent], views: list[memoryview]) -> Iterator[tuple[Extent, list]]:
    """Each extent with the pieces of `views` that it fills; both are laid end to end."""
    if len(extents) == 1:
        yield extents[0], views
        return
    rest = views[::-1]
    for extent in extents:
        pieces, wanted = [], extent.length
        while wanted:
            view = rest.pop()
            if len(view) > wanted:
                rest.append(view[wanted:])
                view = view[:wanted]
            pieces.append(view)
            wanted -= len(view)
        yield extent, pieces


def read_fully(fd: int, views: list[memoryview], offset: int, length: int) -> bool:
    """False if the file ends first. Network file systems may return less than was asked."""
    while (count := os.preadv(fd, views, offset)) < length:
        if not count:
            return False
        _, (_, views) = scatter([Extent("", 0, count), Extent("", 0, length - count)], views)
        offset, length = offset + count, length - count
    return True


class LocalFiles:
    """Safe to use from many threads. A few files stay open; the rest are opened for each read."""

    def __init__(self, source: Source, keep_open: bool = True, bypass_cache: bool = False):
        self.source, self.bypass_cache = source, bypass_cache
        self._room = MAX_OPEN if keep_open else 0
        self._open: dict[str, int] = {}
        self._paths: dict[str, str] = {}
        self._lock = threading.Lock()
        self._stamps: dict[str, Stamp] = {}
        self.changes = (
            0  # How often a shard was seen rewritten. Earlier checksums then say nothing.
        )

    def path(self, file: str) -> str | None:
        if file not in self._paths and (path := self.source.local(file)):
            self._paths[file] = str(path)
        return self._paths.get(file)

    def has(self, blob: Blob) -> bool:
        return all(self.path(extent.file) for extent in blob.extents)

    def read(self, blob: Blob, views: list[memoryview]) -> None:
        for extent, pieces in scatter(blob.extents, views):
            try:
                complete = self._read(extent, pieces)
            except OSError as error:
                raise Damaged(
                    f"Can't read {self.path(extent.file)}: {error.strerror}. Reconnect its drive "
                    "or restore the file, then try again."
                ) from error
            if not complete:
                with open(self.path(extent.file) or "", "rb") as file:
                    refuse_stand_ins(file.name, file.read(8))
                raise self._damaged(extent.file, "is truncated")
        self.check(blob, views)

    def check(self, blob: Blob, views: list[memoryview]) -> None:
        if blob.checksum and checksum(views) != blob.checksum:
            raise self._damaged(blob.extents[0].file, "is damaged: it does not match its checksum")

    def close(self) -> None:
        with self._lock:
            self._room = 0
            while self._open:
                os.close(self._open.popitem()[1])

    def _damaged(self, file: str, how: str) -> Damaged:
        return Damaged(
            f"{self.path(file)} {how}. Download it again, or repeat the `mep shard` command that "
            "made it; `mep verify` lists every damaged file."
        )

    def _watch(self, file: str, fd: int) -> None:
        """After a read, so that bytes from a file that was rewritten under it are never used."""
        now = stamp(fd)
        then, samples = self.source.stamps.get(file, (now, None))
        if self._stamps.setdefault(file, then) == now:
            return
        if samples is None:
            self.changes += 1
            self._stamps[file] = now
        elif now[:2] == then[:2] and sample(fd) == samples:
            self._stamps[file] = now  # Only its permissions or links have changed.
        else:
            raise Damaged(
                f"{self.path(file)} has changed since the model was loaded. Load it again."
            )

    def _read(self, extent: Extent, views: list[memoryview]) -> bool:
        fd, kept = self._open.get(extent.file), True
        if fd is None:
            fd = os.open(self.path(extent.file) or "", os.O_RDONLY)
            if self.bypass_cache:
                no_cache(fd)
            with self._lock:
                kept = len(self._open) < self._room and self._open.setdefault(extent.file, fd) == fd
        try:
            complete = read_fully(fd, views, extent.offset, extent.length)
            if self.bypass_cache:
                drop_from_cache(fd, extent.offset, extent.length)
            if complete:
                self._watch(extent.file, fd)
            return complete
        except OSError:
            # A drive that comes back needs new descriptors. Other threads may hold this one, so
            # it is set aside until close().
            with self._lock:
                if kept and self._open.get(extent.file) == fd:
                    self._open[f"\0{fd}"] = self._open.pop(extent.file)
            raise
        finally:
            if not kept:
                os.close(fd)


def drop_from_cache(fd: int, offset: int, length: int) -> None:
    """After a read on Linux, which drops only whole pages. A Mac's `no_cache` does this itself."""
    if sys.platform == "linux":
        start, end = offset - offset % mmap.PAGESIZE, offset + length
        os.posix_fadvise(fd, start, end + -end % mmap.PAGESIZE - start, os.POSIX_FADV_DONTNEED)


def no_cache(fd: int) -> None:
    """Read nothing ahead, and on a Mac keep nothing. A Mac also spares the copy through its cache,
    but only where the file's offset and the memory both start on a disk block."""
    with contextlib.suppress(OSError):  # Some file systems have no such switches.
        if sys.platform == "darwin":
            fcntl.fcntl(fd, 48, 1)  # F_NOCACHE
            fcntl.fcntl(fd, 45, 0)  # F_RDAHEAD
        else:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
