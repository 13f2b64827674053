"""What was fetched from the hub, kept on disk for every model and process."""

from shard_tools.files import cache_home, checksum
from shard_tools.sources.local_files import drop_from_cache, no_cache, read_fully

from .lru import LruFolder

TRAILER = 16  # The entry's checksum, in hex.
_BLOCK = 4096
_ROW = 256  # What an entry costs the index and its folder, generously.
OVERHEAD = 64 * 1024  # What an empty store costs.


def disk_cost(nbytes: int) -> int:
    return -(-(nbytes + TRAILER) // _BLOCK) * _BLOCK + _ROW


class FetchedStore(LruFolder):
    """An entry is a file of an expert's or a trunk block's bytes, and then their checksum."""

    pattern = "?" * 32

    def __init__(self, budget: int | None = None, bypass_cache: bool = False):
        limit = None if budget is None else budget - OVERHEAD
        super().__init__(cache_home() / "fetched" / "v1", limit)
        self._bypass_cache = bypass_cache

    def cost(self, nbytes: int) -> int:
        return disk_cost(nbytes - TRAILER)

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
        trailer = checksum(views).encode()
        with self.adding(name, sum(map(len, views)) + TRAILER, model, keep) as file:
            if file:
                file.writelines([*views, trailer])
