"""Fetching ahead of need: all at once for `mep pull`, or politely behind a running model."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np

from shard_tools import report
from shard_tools.errors import ShardError, explain
from shard_tools.formats.catalog import Blob
from shard_tools.power import awake
from shard_tools.sources.hub_client import Aborted

from .fetched import OVERHEAD, disk_cost
from .store import QUIET, Store

PARALLEL = 8
BACKGROUND_PARALLEL = 4
BUFFER_BYTES = 48 * 2**20  # Held by one batch of parallel fetches, at most.
RETRY = 30.0


def by_popularity(store: Store, popularity: np.ndarray | None) -> list[Blob]:
    pairs = list(store.catalog.experts())
    # With nothing to go by, every layer gets its share before any gets more.
    pairs.sort(key=lambda pair: pair[1] if popularity is None else -popularity[pair])
    return [store.catalog.expert(*pair) for pair in pairs]


def within_budget(store: Store, experts: list[Blob]) -> list[Blob]:
    """As many of `experts`, from the front, as the disk budget holds beside the trunk."""
    if store.disk_budget is None:
        return experts
    ours = [blob for blob in store.catalog.trunk_blocks if not store.in_files(blob)]
    room = store.disk_budget - OVERHEAD - sum(disk_cost(blob.nbytes) for blob in ours)
    costs = np.cumsum([0 if store.in_files(b) else disk_cost(b.nbytes) for b in experts])
    return experts[: np.count_nonzero(costs <= room)]


def pull(store: Store, blobs: list[Blob], label: str, trunk: bool = False) -> int:
    """Store those of `blobs` that are not here yet, and return how many bytes that was."""
    wanted = []
    for blob in blobs:
        if not store.is_local(blob):
            wanted.append(blob)
        else:
            store.touch(blob)  # Or the rest might evict it.
    total, done = sum(blob.nbytes for blob in wanted), 0
    if not total:
        return 0
    store.require_disk(total)
    stop = threading.Event()
    parallel = max(1, min(PARALLEL, BUFFER_BYTES // max(blob.nbytes for blob in wanted)))
    with awake(), ThreadPoolExecutor(parallel, "mep-pull") as pool:
        try:
            report.progress(label, 0, total, "bytes")
            for task in as_completed([pool.submit(store.download, b, stop, trunk) for b in wanted]):
                done += task.result()
                report.progress(label, done, total, "bytes")
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return total


def pull_model(store: Store, popularity: np.ndarray | None) -> tuple[int, int, int]:
    """Returns the bytes fetched, the experts that are now here, and how many there are."""
    store.check_disk_budget()
    everything = by_popularity(store, popularity)
    experts, trunk = within_budget(store, everything), store.catalog.trunk_blocks
    if needed := store.missing(trunk + experts):
        store.require_disk(needed)
        report.warn(f"Downloading {report.size(needed)} of {store.name}.")
    pull(store, trunk, "Downloading the trunk", trunk=True)
    pull(store, experts, "Downloading experts")
    return needed, sum(map(store.is_local, everything)), len(everything)


class Downloader:
    """Fetches `blobs` in order, only while no token waits on the hub and half its quota is left."""

    def __init__(self, store: Store, blobs: list[Blob]):
        self._store, self._blobs = store, blobs[::-1]
        self._stop = threading.Event()
        self._complained = False
        self._threads = [
            threading.Thread(target=self._run, name="mep-download", daemon=True)
            for _ in range(BACKGROUND_PARALLEL)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stop.set()
        self._store.end_background_fetches()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _run(self) -> None:
        with awake():
            self._download()

    def _download(self) -> None:
        while not self._stop.is_set():
            try:
                blob = self._blobs.pop()
            except IndexError:
                return
            try:
                if self._wait_for_turn(blob):
                    self._store.download(blob, abort=None)
            except Aborted:
                self._blobs.append(blob)
                self._stop.wait(QUIET)
            except (ShardError, OSError) as error:
                self._blobs.insert(0, blob)
                if not self._complained:
                    self._complained = True
                    why = explain(error) if isinstance(error, OSError) else error
                    report.inform(f"The background download is paused. {why}")
                self._stop.wait(RETRY)

    def _wait_for_turn(self, blob: Blob) -> bool:
        while not self._store.is_local(blob):
            if not (delay := self._store.background_delay(blob)):
                return True
            if self._stop.wait(delay):
                break
        return False
