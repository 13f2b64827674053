"""What was fetched from the hub, kept on disk for every model and process, and evicted by LRU.

An entry is indexed before its file is written and its file is removed before its row, so a kill
at any point can overstate disk use but never hide any.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from shard_tools.files import cache_home, checksum
from shard_tools.sources.local_files import drop_from_cache, no_cache, read_fully

TRAILER = 16  # The entry's checksum, in hex.
_BLOCK = 4096
_ROW = 256  # What an entry costs the index and its folder, generously.
OVERHEAD = 64 * 1024


def disk_cost(nbytes: int) -> int:
    return -(-(nbytes + TRAILER) // _BLOCK) * _BLOCK + _ROW


class FetchedStore:
    """Any thread or process may use it: changes are made under a lock on its folder."""

    def __init__(self, budget: int | None = None, bypass_cache: bool = False):
        self._bypass_cache = bypass_cache
        self.folder = cache_home() / "fetched" / "v1"
        self.budget = budget
        self._touched: dict[str, float] = {}
        self._lock = threading.Lock()

    def has(self, name: str) -> bool:
        return os.path.exists(f"{self.folder}/{name}")

    def files(self) -> list[Path]:
        return list(self.folder.glob("?" * 32))

    def touch(self, name: str) -> None:
        self._touched[name] = time.time()

    def read(self, name: str, views: list[memoryview], check: bool) -> bool:
        """False if the entry is absent or damaged. Once open, it survives being evicted."""
        trailer = bytearray(TRAILER)
        try:
            with open(self.folder / name, "rb", buffering=0) as file:
                length = sum(map(len, views)) + TRAILER
                if self._bypass_cache:
                    no_cache(file.fileno())
                complete = read_fully(file.fileno(), [*views, memoryview(trailer)], 0, length)
                if self._bypass_cache:
                    drop_from_cache(file.fileno(), 0, length)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        if not complete or (check and checksum(views).encode() != trailer):
            (self.folder / name).unlink(missing_ok=True)
            return False
        self.touch(name)
        return True

    def read_part(self, name: str, offset: int, view: memoryview) -> bool:
        """Of an entry that was checked when it was read in full. False if it is gone."""
        try:
            with open(self.folder / name, "rb", buffering=0) as file:
                return read_fully(file.fileno(), [view], offset, len(view))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False

    def write(self, name: str, views: list[memoryview], model: str, keep: bool = False) -> None:
        """`keep` marks a trunk block, which is evicted only to make room for another model."""
        cost, trailer = disk_cost(sum(map(len, views))), checksum(views).encode()
        with self._index() as index:
            index.execute("delete from entries where name = ? and ?", (name, not self.has(name)))
            if self.has(name) or not self._make_room(index, cost, model):
                return
            row = (name, model, cost, time.time(), keep)
            index.execute("insert into entries values (?, ?, ?, ?, ?)", row)
            index.commit()
            # One name will do under the lock, and leaves at most one leftover after a kill.
            partial = self.folder / "partial"
            try:
                with partial.open("wb") as file:
                    file.writelines([*views, trailer])
                partial.replace(self.folder / name)
            finally:
                partial.unlink(missing_ok=True)

    def enforce(self, model: str) -> None:
        with self._index() as index:
            self._make_room(index, 0, model)

    def usage(self) -> dict[str, int]:
        """Bytes for each model."""
        if not self.folder.exists():
            return {}
        with self._index() as index:
            return dict(index.execute("select model, sum(cost) from entries group by model"))

    def remove(self, model: str) -> None:
        with self._index() as index:
            rows = index.execute("select name from entries where model = ?", (model,)).fetchall()
            self._delete(index, [name for (name,) in rows])

    def flush(self) -> None:
        """Record which entries were used. Failing to costs only the order of eviction."""
        if self._touched and self.folder.exists():
            with suppress(OSError), self._index():
                pass

    def _make_room(self, index: sqlite3.Connection, cost: int, model: str) -> bool:
        if self.budget is None:
            return True
        (held,) = index.execute("select coalesce(sum(cost), 0) from entries").fetchone()
        excess, victims = held + cost + OVERHEAD - self.budget, []
        if excess > 0:
            query = "select name, cost from entries where not (keep and model = ?) order by used"
            for name, freed in index.execute(query, (model,)).fetchall():
                victims.append(name)
                if (excess := excess - freed) <= 0:
                    break
        self._delete(index, victims)
        return excess <= 0

    def _delete(self, index: sqlite3.Connection, names: list[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
            index.execute("delete from entries where name = ?", (name,))

    @contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock, FileLock(self.folder / "lock"):
            (self.folder / "partial").unlink(missing_ok=True)
            try:
                with closing(self._connect(self.folder / "index.db")) as index, index:
                    touched, self._touched = self._touched, {}
                    pairs = [(when, name) for name, when in list(touched.items())]
                    index.executemany("update entries set used = ? where name = ?", pairs)
                    yield index
            except sqlite3.Error as error:
                raise OSError(0, f"Can't update the store ({error})", str(self.folder)) from error

    def _connect(self, path: Path) -> sqlite3.Connection:
        index = sqlite3.connect(path)
        try:
            index.execute("pragma synchronous = off")
            index.execute("select 1 from entries limit 1")
        except sqlite3.DatabaseError:
            # New or damaged: index whatever lies here, as nobody's and the first to go.
            index.close()
            path.unlink(missing_ok=True)
            index = sqlite3.connect(path)
            index.execute(
                "create table entries (name primary key, model, cost, used, keep) without rowid"
            )
            found = [(f.name, disk_cost(f.stat().st_size)) for f in self.files()]
            index.executemany("insert into entries values (?, 'unknown', ?, 0, 0)", found)
            index.commit()
        return index
