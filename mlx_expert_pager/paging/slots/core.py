"""What a core does: it keeps each pool's table, evicts, reads and counts.

The core is in C++, with a fallback in Python that evicts the same experts. An expert's key is
layer × experts + expert.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ...backends.slot_memory import SlotMemory

DEMAND, AHEAD, BACKGROUND = range(3)  # The priorities of reads, most urgent first.


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    foreseen: int = 0  # Misses that were already being read when the router asked.
    prefetched: int = 0
    read_seconds: float = 0.0  # Spent waiting for reads.


class Table(Protocol):
    """One pool's slots. One thread at a time may use it.

    A slot is pinned while it is acquired or a kernel may yet read it. Pinned slots, and those that
    are being filled, are never taken.
    """

    @property
    def reading(self) -> int:
        """How many reads have not been settled."""

    @property
    def unwritten(self) -> int:
        """How many slots hold no expert's bytes."""

    @property
    def mean_read_seconds(self) -> float:
        """How long a read has taken of late."""

    def key_in(self) -> np.ndarray:
        """Each slot's key, or EMPTY. It may be asked for while gates run."""

    def holds(self, key: int) -> bool:
        """Whether it has a slot, into which it may still be loading."""

    def slots_of(self, keys: list[int]) -> list[int]: ...

    def unpin(self, slots: list[int]) -> None: ...

    def find_misses(self, keys: list[int], uses: int) -> list[int]:
        """Those of the distinct `keys` that have no slot. The rest are pinned and, if they are
        still on their way, hurried. Guesses that the router has now disproved are called off."""

    def demand(self, keys: list[int], priority: int) -> int:
        """Start reading as many of `keys` as there are slots for, pin them, and say how many."""

    def prefetch(self, keys: list[int], priority: int) -> int:
        """The same for experts that may be needed, if they are on this machine. It pins none of
        `keys`, evicts none, and leaves half the slots free of reads."""

    def arrival(self, key: int) -> float:
        """Zero if its bytes are here. Otherwise when its read began, or infinity if it hasn't."""

    def wait(self, slots: list[int]) -> None:
        """Until their bytes are there. Raises PagerError if they can't be."""

    def make_room(self) -> None:
        """Free the slots that guesses hold, so that there is always room for one step."""

    def collect_reads(self) -> None:
        """Settle the reads that have ended. A pinned one that failed is left to `wait`."""

    def rebuild(self) -> None:
        """Start again from what the slots truly hold, with no pin and no read. Call `Core.drain`
        first, and let no kernel be running."""

    def consistent(self) -> bool:
        """Whether every slot is accounted for."""


class Core(Protocol):
    @property
    def counters(self) -> Counters:
        """A copy, which any thread may ask for."""

    @property
    def bytes_read(self) -> int:
        """Of experts, besides what the Store has counted."""

    @property
    def parallel(self) -> bool:
        """Whether reads that overlap take less time in all."""

    @property
    def longest_read_seconds(self) -> float:
        """How long the oldest running read has been at the disk. Any thread may ask."""

    def new_table(self, members: np.ndarray, memory: SlotMemory, contents: list[int]) -> Table:
        """For slots that hold these keys already. It keeps `memory` alive."""

    def drain(self) -> None:
        """End whatever `Table.rebuild` can't."""

    def close(self) -> None: ...
