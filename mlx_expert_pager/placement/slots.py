"""Which expert is in which slot of one pool. An expert's key is layer × experts + expert."""

from collections.abc import Iterable

import numpy as np

EMPTY = -1
# What an expert's score loses if its layer is a whole pass from running again. Under 1, so that it
# never reorders plain LRU. native/pager/table.h has it too.
WAIT_PENALTY = 0.5


class SlotTable:
    """Owns the map between keys and slots. Only the thread that has its pool may use it."""

    def __init__(self, members: np.ndarray, slots: int, experts: int):
        """Each layer has so many `experts`."""
        self.members, self._experts = members, experts
        self.slots = slots
        self.key_in = np.full(slots, EMPTY)
        self.slot_of: dict[int, int] = {}
        self.loading: set[int] = set()
        # With a slot for everyone, each has its own, and the router's ids can index the pool.
        self.whole = slots == len(members)

    def claim(
        self, keys: list[int], score: np.ndarray, keep: Iterable[int] = (), idle: bool = False
    ) -> list[int]:
        """Slots for as many of `keys` as fit, taken from the experts with the lowest score.

        `score` is indexed by key, and ends with the score of an empty slot. Slots that are
        loading or in `keep` are never taken. The new slots count as loading. Unless the model is
        `idle`, the layer of the first key is the one that runs now.
        """
        if self.whole:
            slots = np.searchsorted(self.members, keys).tolist()
        else:
            cost = score[self.key_in]
            if keys and not idle:
                layers, running = (len(score) - 1) // self._experts, keys[0] // self._experts
                wait = (self.key_in // self._experts - running - 1) % layers
                cost -= WAIT_PENALTY / layers * wait
            slots = self._cheapest(len(keys), cost, keep)
        for key, slot in zip(keys, slots):
            self.slot_of.pop(self.key_in[slot], None)
            self.key_in[slot] = key
            self.slot_of[key] = slot
        self.loading.update(slots)
        return slots

    def is_loading(self, slot: int) -> bool:
        return slot in self.loading

    def loaded(self, slot: int) -> None:
        self.loading.discard(slot)

    def _cheapest(self, count: int, cost: np.ndarray, keep: Iterable[int]) -> list[int]:
        barred = self.loading.union(keep)
        cost[list(barred)] = np.inf
        count = min(count, self.slots - len(barred))
        if count == 1:
            return [int(cost.argmin())]
        return cost.argsort(kind="stable")[:count].tolist()

    def release(self, slot: int) -> None:
        """Forget what the slot was to hold, since its read failed."""
        self.slot_of.pop(self.key_in[slot], None)
        self.loading.discard(slot)
        self.key_in[slot] = EMPTY

    def restore(self, contents: list[int]) -> None:
        """Start again from what the slots are known to hold."""
        self.loading.clear()
        self.slot_of = {key: slot for slot, key in enumerate(contents) if key != EMPTY}
        self.key_in[:] = EMPTY
        self.key_in[list(self.slot_of.values())] = list(self.slot_of)

    def check(self) -> None:
        held = {int(key): slot for slot, key in enumerate(self.key_in) if key != EMPTY}
        assert held == self.slot_of
        assert len(held) + np.count_nonzero(self.key_in == EMPTY) == self.slots
        assert set(held) <= set(self.members.tolist())
        assert self.loading <= set(held.values())
