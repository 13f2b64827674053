"""The core in C++. It reads the files on this machine, and leaves the rest to the Store."""

import os
import threading
from typing import Any

import numpy as np

from ... import native
from ...backends import Backend
from ...backends.slot_memory import SlotMemory
from ...memory.plan import Plan
from ...placement.policy import Lru
from ...storage.store import Piece, Store, explained
from .core import Counters, Table


def require(backend: Backend) -> None:
    """Raises native.Unavailable unless this core can run here."""
    native.module()
    if not backend.slot_memory().in_place:
        raise native.Unavailable("The native core needs slots that can be written in place.")


class NativeCore:
    """Owns the C++ core, which reads and writes the policy's `score` in place, and the threads
    that fetch for it from the hub."""

    def __init__(self, plan: Plan, store: Store, policy: Lru):
        self._store, self._per_layer = store, store.catalog.shape[1]
        readers, costs = plan.options.setting("readers"), plan.costs
        scores = policy.score, self._per_layer, policy.prior, policy.affinity
        self.bound: Any = native.module().Core(store.bypass_cache, readers, *scores)
        self.gate = costs.backend.new_gate(self.bound, readers, costs.largest_expert)
        # Tensors that are read by rows are numbered after the experts.
        self.blob_of = {name: len(policy.score) + i for i, name in enumerate(store.row_tensors)}
        self._add_blobs()
        self._fetch_errors: dict[int, Exception] = {}  # By key, until somebody waits for it.
        self._fetchers = [
            threading.Thread(
                None, self.bound.serve_fetches, "mep-fetch", [self._fetch], daemon=True
            )
            for _ in range(readers if store.remote else 0)
        ]
        if store.remote:
            self.bound.expect_fetchers()
        for thread in self._fetchers:
            thread.start()
        self.drain()

    @property
    def counters(self) -> Counters:
        return Counters(*self.bound.counters)

    @property
    def bytes_read(self) -> int:
        return self.bound.bytes_read

    @property
    def parallel(self) -> bool:
        return self.bound.parallel

    @property
    def longest_read_seconds(self) -> float:
        return self.bound.longest_read_seconds

    def new_table(self, members: np.ndarray, memory: SlotMemory, contents: list[int]) -> Table:
        store, per_layer, errors = self._store, self._per_layer, self._fetch_errors

        def read_again(key: int, slot: int) -> None:
            """The Store knows why a read fails, and where else the bytes may be."""
            with explained():
                if key in errors:
                    raise errors.pop(key)
                memory.write(slot, lambda views: store.read_expert(*divmod(key, per_layer), views))

        return self.bound.add_table(members.tolist(), memory.stacks(), contents, read_again)

    def drain(self) -> None:
        """Its tables end their own reads. A benchmark's throttle changes at such a pause."""
        self._fetch_errors.clear()
        if throttle := self._store.throttle:
            self.bound.throttle(throttle.rate, throttle.latency)

    def close(self) -> None:
        self.bound.close()
        for thread in self._fetchers:
            thread.join()
        self._report_use()

    def _add_blobs(self) -> None:
        store, files = self._store, dict[str, int]()

        def extents(pieces: list[Piece]) -> list[tuple[int, int, int]]:
            for path, (stamp, samples), _, _ in pieces:
                if path not in files:
                    files[path] = self.bound.add_file(os.fsencode(path), stamp, samples)
            return [(files[piece.path], piece.offset, piece.length) for piece in pieces]

        for layer, expert in store.catalog.experts():
            blob, key = store.catalog.expert(layer, expert), layer * self._per_layer + expert
            fetched = not store.in_files(blob)
            self.bound.add_blob(key, extents(store.locate(blob)), blob.checksum or "", fetched)
        for name, pieces in store.row_tensors.items():
            self.bound.add_blob(self.blob_of[name], extents(pieces), "", False)

    def _fetch(self, key: int, views: list[memoryview]) -> bool:
        self._fetch_errors.pop(key, None)
        try:
            self._report_use()  # Keeping this expert may evict another from the disk.
            self._store.read_expert(*divmod(key, self._per_layer), views)
        except Exception as error:
            self._fetch_errors[key] = error
            return False
        return True

    def _report_use(self) -> None:
        for key in self.bound.take_used():
            self._store.touch(self._store.catalog.expert(*divmod(key, self._per_layer)))
