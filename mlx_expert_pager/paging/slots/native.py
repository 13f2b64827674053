"""The core in C++, for a model whose experts are all on this machine."""

import os
from functools import cache
from typing import Any

import numpy as np
import xxhash

from ... import native
from ...backends import Backend
from ...backends.slot_memory import SlotMemory
from ...memory.plan import Plan
from ...storage.store import Piece, Store, explained
from .core import Counters, Table


def require(backend: Backend) -> None:
    """Raises native.Unavailable unless this core can run here."""
    native.module()
    _try_once()
    if not backend.slot_memory().in_place:
        raise native.Unavailable("The native core needs slots that can be written in place.")


@cache
def _try_once() -> None:
    try:
        new_core(False, 1, np.zeros(1), 1)
    except RuntimeError as error:
        raise native.Unavailable(f"The native core can't check experts: {error}.") from error


def new_core(bypass_cache: bool, readers: int, worth: np.ndarray, experts: int) -> Any:
    library = vars(xxhash)["_xxhash"].__file__
    return native.module().Core(library, bypass_cache, readers, worth, experts)


class NativeCore:
    """Owns the C++ core, which reads and writes the policy's `worth` in place."""

    def __init__(self, plan: Plan, store: Store, worth: np.ndarray, counted: Counters):
        """It goes on from what an earlier core has `counted`."""
        self._store, self._counted, self._per_layer = store, counted, store.catalog.shape[1]
        readers, costs = plan.options.setting("readers"), plan.costs
        self.bound = new_core(store.bypass_cache, readers, worth, self._per_layer)
        self.gate = costs.backend.new_gate(self.bound, readers, costs.largest_expert)
        files: dict[str, int] = {}

        def extents(pieces: list[Piece]) -> list[tuple[int, int, int]]:
            for path, (stamp, samples), _, _ in pieces:
                if path not in files:
                    files[path] = self.bound.add_file(os.fsencode(path), stamp, samples)
            return [(files[piece.path], piece.offset, piece.length) for piece in pieces]

        for layer, expert in store.catalog.experts():
            blob, key = store.catalog.expert(layer, expert), layer * self._per_layer + expert
            fetched = not store.in_files(blob)
            self.bound.add_blob(key, extents(store.locate(blob)), blob.checksum or "", fetched)
        # Tensors that are read by rows are numbered after the experts.
        self.blob_of = {name: len(worth) + i for i, name in enumerate(store.row_tensors)}
        for name, pieces in store.row_tensors.items():
            self.bound.add_blob(self.blob_of[name], extents(pieces), "", False)
        self.drain()

    @property
    def counters(self) -> Counters:
        return Counters(*map(sum, zip(vars(self._counted).values(), self.bound.counters)))

    @property
    def bytes_read(self) -> int:
        return self.bound.bytes_read

    @property
    def parallel(self) -> bool:
        return self.bound.parallel

    def new_table(self, members: np.ndarray, memory: SlotMemory, contents: list[int]) -> Table:
        store, per_layer = self._store, self._per_layer

        def read_again(key: int, slot: int) -> None:
            """The Store knows why a read fails, and where else the bytes may be."""
            with explained():
                memory.write(slot, lambda views: store.read_expert(*divmod(key, per_layer), views))

        return self.bound.add_table(members.tolist(), memory.stacks(), contents, read_again)

    def drain(self) -> None:
        """Its tables end their own reads. A benchmark's throttle changes at such a pause."""
        self._store.allow_fetches()
        if throttle := self._store.throttle:
            self.bound.throttle(throttle.rate, throttle.latency)

    def close(self) -> None:
        self.bound.close()
