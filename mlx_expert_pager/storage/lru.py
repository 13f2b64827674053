"""A folder with a size limit, from which the least recently used files go first.

A file is indexed before it is written and deleted before its row, so a kill at any point can
overstate disk use but never hide any.
"""

import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from shard_tools.errors import Locked


class LruFolder:
    """Any thread of any process may use it. Writers take turns under a lock file. Readers need
    none, because a file appears whole."""

    pattern = "*"  # Of its files, from the folder.
    prefix = ""  # Of the names of its lock, its index and the file that is being written.
    mode = 0o666  # Of its files, less the umask.

    def __init__(self, folder: Path, limit: int | None):
        self.folder, self.limit = folder, limit
        self._touched: dict[str, float] = {}

    def cost(self, nbytes: int) -> int:
        """What a file of this size counts for against the limit."""
        return nbytes

    def lock_seconds(self) -> float:
        """How long to wait for another writer, or -1 for as long as it takes."""
        return -1

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}")

    def files(self) -> list[Path]:
        return list(self.folder.glob(self.pattern))

    def touch(self, name: str, when: float | None = None) -> None:
        """It was used. The index hears of that at the next write or `flush`."""
        self._touched[name] = when or time.time()

    def flush(self) -> None:
        """Record which files were used. Failing to costs only the order of eviction."""
        if self._touched and self.folder.exists():
            with suppress(OSError), self.index():
                pass

    @contextmanager
    def adding(
        self, name: str, nbytes: int, model: str, keep: bool = False, needs: Collection[str] = ()
    ) -> Iterator[BinaryIO | None]:
        """A file to write `nbytes` to, or None if it exists or can't fit. With `keep`, it will make
        way only for another model's files. The files that it `needs` don't make way for it."""
        with self.index() as index:
            cost = self.cost(nbytes)
            index.execute("delete from entries where name = ? and ?", (name, not self.has(name)))
            if self.has(name) or not self._make_room(index, cost, model, needs):
                yield None
                return
            row = (name, model, cost, time.time(), keep)
            index.execute("insert into entries values (?, ?, ?, ?, ?)", row)
            index.commit()
            # One name will do under the lock, and leaves at most one leftover after a kill.
            partial, path = self._own("partial"), self.folder / name
            try:
                with open(partial, "wb", opener=self._open) as file:
                    yield file
                path.parent.mkdir(0o700, exist_ok=True)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def enforce(self, model: str = "") -> None:
        """Come down to the limit, which may be a new one."""
        with self.index() as index:
            self._make_room(index, 0, model, ())

    def usage(self) -> dict[str, int]:
        """Bytes for each model."""
        if not self.folder.exists():
            return {}
        with self.index() as index:
            return dict(index.execute("select model, sum(cost) from entries group by model"))

    def remove(self, model: str) -> None:
        with self.index() as index:
            rows = index.execute("select name from entries where model = ?", (model,)).fetchall()
            self._delete(index, [name for (name,) in rows])

    @contextmanager
    def index(self) -> Iterator[sqlite3.Connection]:
        """With the folder locked."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._own("lock"), mode=self.mode & 0o644)
        try:
            lock.acquire(self.lock_seconds())
        except TimeoutError as error:
            raise Locked(0, "Another process keeps it locked", str(self.folder)) from error
        try:
            self._own("partial").unlink(missing_ok=True)
            with closing(self._connect(self._own("index.db"))) as index, index:
                touched, self._touched = self._touched, {}
                pairs = [(when, name) for name, when in list(touched.items())]
                index.executemany("update entries set used = ? where name = ?", pairs)
                yield index
        except sqlite3.Error as error:
            raise OSError(0, f"Can't update its index ({error})", str(self.folder)) from error
        finally:
            lock.release()

    def rescan(self, index: sqlite3.Connection) -> None:
        """Index whatever lies here, as no model's, and as last used when it was last modified."""
        index.execute("delete from entries")
        for path in self.files():
            with suppress(FileNotFoundError):  # A reader has found it damaged.
                status = path.stat()
                row = (
                    str(path.relative_to(self.folder)),
                    self.cost(status.st_size),
                    status.st_mtime,
                )
                index.execute("insert into entries values (?, 'unknown', ?, ?, 0)", row)
        index.commit()

    def _make_room(
        self, index: sqlite3.Connection, cost: int, model: str, needs: Collection[str]
    ) -> bool:
        """Nothing is deleted for a file that would not fit even then."""
        if self.limit is None:
            return True
        (held,) = index.execute("select coalesce(sum(cost), 0) from entries").fetchone()
        excess, victims = held + cost - self.limit, []
        query = "select name, cost from entries where not (keep and model = ?) order by used"
        for name, freed in index.execute(query, (model,)).fetchall() if excess > 0 else ():
            if excess > 0 and name not in needs:
                victims.append(name)
                excess -= freed
        if excess <= 0 or not cost:
            self._delete(index, victims)
        return excess <= 0

    def _delete(self, index: sqlite3.Connection, names: list[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
            index.execute("delete from entries where name = ?", (name,))

    def _connect(self, path: Path) -> sqlite3.Connection:
        index = self._database(path)
        try:
            index.execute("pragma synchronous = off")
            index.execute("select 1 from entries limit 1")
        except sqlite3.DatabaseError:  # New or damaged.
            index.close()
            path.unlink(missing_ok=True)
            index = self._database(path)
            index.execute(
                "create table entries (name primary key, model, cost, used, keep) without rowid"
            )
            self.rescan(index)
        return index

    def _database(self, path: Path) -> sqlite3.Connection:
        path.touch(self.mode)
        return sqlite3.connect(path)

    def _own(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def _open(self, path: str, flags: int) -> int:
        return os.open(path, flags, self.mode)
