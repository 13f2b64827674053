"""One model's bytes, from wherever they are: a folder, the HF cache, the fetched store, the hub."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from shard_tools import report
from shard_tools.errors import Damaged
from shard_tools.files import checksum, fingerprint, require_disk, saving
from shard_tools.formats.catalog import Blob, Catalog, Extent
from shard_tools.formats.manifest import Manifest
from shard_tools.formats.tensorfile import Spec
from shard_tools.sources import hub_client
from shard_tools.sources.folder import Source, Stamp, sample, stamp
from shard_tools.sources.hub import HubSource
from shard_tools.sources.local_files import MAX_OPEN, LocalFiles, scatter

from ..errors import Cancelled, PagerError, translated
from ..sizes import spell_up
from .fetched import OVERHEAD, FetchedStore, disk_cost

CONNECTIONS = 16
QUIET = 0.25  # Seconds without a demand fetch before the background resumes.


class Piece(NamedTuple):
    """Bytes of a local file, for whoever reads them without the Store."""

    path: str
    guard: tuple[Stamp | None, str]  # The file's stamp and samples, if it may not change.
    offset: int
    length: int


@contextmanager
def explained() -> Iterator[None]:
    """What a read raises, as the error that its request ends with."""
    with translated():
        try:
            yield
        except hub_client.Aborted:
            raise Cancelled("The request was cancelled.") from None


class Throttle:
    """Makes reads take as long as they would on a slower disk, which serves one at a time."""

    def __init__(self, rate: float, latency: float = 0.0):
        self.rate, self.latency = rate, latency
        self._free = 0.0
        self._lock = threading.Lock()

    def book(self, nbytes: int) -> float:
        with self._lock:
            self._free = max(self._free, time.perf_counter() + self.latency) + nbytes / self.rate
            return self._free


class Store:
    """Owns the open files and the threads that fetch. Any thread may call it."""

    def __init__(
        self,
        source: Source,
        catalog: Catalog,
        disk_budget: int | None = None,
        bypass_cache: bool = False,
        throttle: Throttle | None = None,
    ):
        self.source, self.catalog, self.name = source, catalog, source.name
        self._client = source.client if isinstance(source, HubSource) else None
        self.remote, self.disk_budget = self._client is not None, disk_budget
        many = isinstance(catalog, Manifest) and len(catalog.files()) > MAX_OPEN
        self._files = LocalFiles(source, not many, bypass_cache)
        self._fetched = FetchedStore(disk_budget, bypass_cache)
        self.throttle, self.bypass_cache = throttle, bypass_cache
        self.row_tensors: dict[str, list[Piece]] = {}  # See `locate_rows`.
        self._abort = threading.Event()  # Ends demand fetches' waits.
        self._demanded = threading.Event()  # Set while one runs; ends background fetches.
        self.bytes_read = 0
        self._demands = 0
        # For each expert and trunk block, the files' count of changes when it was last checked.
        self._checked: dict[tuple[int, int], int] = {}
        self._checked_blocks: dict[int, int] = {}
        self._lock = threading.Lock()
        self._ranges = ThreadPoolExecutor(CONNECTIONS, "mep-fetch")
        self._before = self._client.bytes_fetched if self._client else 0
        self._since = (0.0, 0)

    @property
    def bytes_fetched(self) -> int:
        return self._client.bytes_fetched - self._before if self._client else 0

    def start_counting(self) -> None:
        """The counters are about experts, so the trunk is left out."""
        self._before += self.bytes_fetched

    def in_files(self, blob: Blob) -> bool:
        """Whether it lies in a folder or the HF cache, and so takes nothing of the disk budget."""
        return not self.remote or self._files.has(blob)

    def is_local(self, blob: Blob) -> bool:
        return self.in_files(blob) or self._fetched.has(self.entry(blob))

    def has_expert(self, layer: int, expert: int) -> bool:
        return not self.remote or self.is_local(self.catalog.expert(layer, expert))

    def locate(self, blob: Blob) -> list[Piece]:
        """Where a blob lies, or will once it is fetched. A fetched one's checksum follows it."""
        if not self.in_files(blob):
            return [Piece(f"{self._fetched.folder}/{self.entry(blob)}", (None, ""), 0, blob.nbytes)]
        guards, path = self.source.stamps, self._files.path
        return [Piece(path(f) or "", guards.get(f, (None, "")), *span) for f, *span in blob.extents]

    def locate_rows(self, tensor: str) -> None:
        """Add a tensor of the trunk to `row_tensors`. A row has no checksum, so its files are held
        to what they are now, when the load has just checked them."""
        spec, start = self.catalog.trunk_places[tensor]
        pieces = [piece for block in self.catalog.trunk_blocks for piece in self.locate(block)]
        whole = Blob([Extent(piece.path, piece.offset, piece.length) for piece in pieces])
        extents, guards = whole.part(start, spec.nbytes).extents, {}
        for path in {extent.file for extent in extents}:
            with open(path, "rb") as file:
                guards[path] = stamp(file.fileno()), sample(file.fileno())
        self.row_tensors[tensor] = [Piece(path, guards[path], *span) for path, *span in extents]

    def missing(self, blobs: list[Blob]) -> int:
        return sum(blob.nbytes for blob in blobs if not self.is_local(blob))

    def entry(self, blob: Blob) -> str:
        """Named by content, so that repositories and revisions share what they have in common."""
        if blob.checksum:
            return fingerprint([blob.checksum, blob.nbytes])
        return fingerprint([(self.source.identity(file), *span) for file, *span in blob.extents])

    def check_disk_budget(self) -> None:
        budget = self.disk_budget
        if budget is None or not self.remote:
            return
        blocks = [block for block in self.catalog.trunk_blocks if not self._files.has(block)]
        largest = max(layer.layout.nbytes for layer in self.catalog.layers)
        least = OVERHEAD + disk_cost(largest) + sum(disk_cost(block.nbytes) for block in blocks)
        if budget < least:
            raise PagerError(
                f"A disk budget of {report.size(budget)} can't hold the trunk and one expert. "
                f"Use at least --disk-budget {spell_up(least)}."
            )
        with saving("What is fetched"):
            self._fetched.enforce(self.name)

    def read_expert(self, layer: int, expert: int, views: list[memoryview]) -> None:
        blob = self.catalog.expert(layer, expert)
        due = self.throttle.book(blob.nbytes) if self.throttle else 0
        changes = self._files.changes
        if self._read_local(blob, views, self._checked.get((layer, expert))):
            with self._lock:
                self.bytes_read += blob.nbytes
        else:
            self._fetch_now(blob, views, f"Fetching expert {expert} of layer {layer}")
            self.keep(blob, views)
        self._checked[layer, expert] = changes
        if due and (delay := due - time.perf_counter()) > 0:
            time.sleep(delay)

    def read_block(self, blob: Blob, views: list[memoryview]) -> None:
        if not self._read_local(blob, views, checked=None):
            self.fetch(blob, views, self._abort)
            self.keep(blob, views, trunk=True)

    def read_rows(self, tensor: str, rows: list[int]) -> tuple[Spec, np.ndarray]:
        """A tensor of the trunk, and the bytes of some of its rows, given in ascending order."""
        spec, start = self.catalog.trunk_places[tensor]
        data = np.empty((len(rows), spec.nbytes // spec.shape[0]), np.uint8)
        blocks, held = self.catalog.trunk_blocks, (-1, memoryview(b""))
        for row, target in zip(rows, data):
            view, position = target.data, start + row * len(target)
            while view:
                number, offset = divmod(position, blocks[0].nbytes)
                part = view[: blocks[number].nbytes - offset]
                if number != held[0] and not self._read_checked_part(number, offset, part):
                    # Evicted or rewritten since it was checked, so all of it is read again.
                    held, changes = (
                        (number, memoryview(bytearray(blocks[number].nbytes))),
                        self._files.changes,
                    )
                    self.read_block(blocks[number], [held[1]])
                    self._checked_blocks[number] = changes
                if number == held[0]:
                    part[:] = held[1][offset : offset + len(part)]
                position, view = position + len(part), view[len(part) :]
        return spec, data

    def _read_checked_part(self, number: int, offset: int, view: memoryview) -> bool:
        block = self.catalog.trunk_blocks[number]
        if not self.in_files(block):
            return self._fetched.read_part(self.entry(block), offset, view)
        self._files.read(block.part(offset, len(view)), [view])
        return self._checked_blocks.get(number, 0) == self._files.changes  # The load checked all.

    def damage(self, blob: Blob) -> str | None:
        """What is damaged of a local blob, if anything. A fetched copy is then dropped."""
        views = [memoryview(bytearray(blob.nbytes))]
        if not self.in_files(blob):
            sound = self._fetched.read(self.entry(blob), views, check=True)
            return None if sound else f"the fetched copy of {blob.extents[0].file}, now removed"
        try:
            self._files.read(blob, views)
        except Damaged:
            return self._files.path(blob.extents[0].file)
        return None

    def download(self, blob: Blob, abort: threading.Event | None, trunk: bool = False) -> int:
        """Fetch and keep a blob. With no `abort` it is background work, which any demand ends."""
        views = [memoryview(bytearray(blob.nbytes))]
        self.fetch(blob, views, abort or self._demanded)
        self._fetched.write(self.entry(blob), views, self.name, trunk)
        return blob.nbytes

    def background_delay(self, blob: Blob) -> float:
        """Zero if the background may fetch this now, which books its requests; else the wait."""
        assert self._client
        if self._demanded.is_set():
            return QUIET
        requests = sum(self._client.cost(extent.file) for extent in blob.extents)
        return self._client.book(requests) if requests else 0

    def end_background_fetches(self) -> None:
        self._demanded.set()

    def touch(self, blob: Blob) -> None:
        """Count a fetched blob as just used."""
        if not self.in_files(blob):
            self._fetched.touch(self.entry(blob))

    def require_disk(self, nbytes: int) -> None:
        require_disk(self._fetched.folder, nbytes)

    def fetch(self, blob: Blob, views: list[memoryview], abort: threading.Event) -> None:
        for _ in range(hub_client.ATTEMPTS):
            (first, pieces), *rest = scatter(blob.extents, views)
            others = [self._ranges.submit(self._fetch_range, *pair, abort) for pair in rest]
            try:
                self._fetch_range(first, pieces, abort)
            finally:
                wait(others)  # They write into `views`, which the caller is about to reuse.
            for other in others:
                other.result()
            if not blob.checksum or checksum(views) == blob.checksum:
                return
        raise Damaged(
            f"{blob.extents[0].file} of {self.name} on the hub does not match its checksum. "
            "Ask its publisher to push it again."
        )

    def keep(self, blob: Blob, views: list[memoryview], trunk: bool = False) -> None:
        """A full disk costs only the copy: the bytes are here, so the reply goes on."""
        with saving("What is fetched"):
            self._fetched.write(self.entry(blob), views, self.name, trunk)

    def cancel_fetches(self) -> None:
        """End every demand's wait for the hub, until `allow_fetches`."""
        self._abort.set()

    def allow_fetches(self) -> None:
        """Call it once no read is running."""
        self._abort.clear()

    def close(self) -> None:
        self._abort.set()
        self._ranges.shutdown(cancel_futures=True)
        self._files.close()
        self._fetched.flush()

    def _read_local(self, blob: Blob, views: list[memoryview], checked: int | None) -> bool:
        if not self.in_files(blob):
            return self._fetched.read(self.entry(blob), views, check=checked is None)
        self._files.read(Blob(blob.extents), views)
        if checked != self._files.changes:
            self._files.check(blob, views)
        return True

    def _fetch_now(self, blob: Blob, views: list[memoryview], what: str) -> None:
        with self._lock:
            self._demands += 1
            self._demanded.set()
            if time.monotonic() - self._since[0] > 5:
                self._since = (time.monotonic(), self.bytes_fetched)
            began, before = self._since
        rate = (self.bytes_fetched - before) / max(time.monotonic() - began, 1e-3)
        report.progress("Hub", 0, 1, f"{what}, {report.size(rate)}/s")
        try:
            self.fetch(blob, views, self._abort)
        finally:
            with self._lock:
                self._demands -= 1
                if not self._demands:
                    self._demanded.clear()
                    report.progress("Hub", 1, 1)

    def _fetch_range(
        self, extent: Extent, pieces: list[memoryview], abort: threading.Event
    ) -> None:
        assert self._client
        joined = pieces[0] if len(pieces) == 1 else memoryview(bytearray(extent.length))
        self._client.read(extent.file, extent.offset, joined, abort)
        if len(pieces) > 1:
            for piece in pieces:
                piece[:], joined = joined[: len(piece)], joined[len(piece) :]
