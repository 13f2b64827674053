"""Which experts to read between passes, before any router has asked for them."""

from collections.abc import Mapping

from ...placement.policy import Lru
from ...placement.slots import EMPTY
from .pool import Pool

REFILL_SHARE = 0.05  # Of all experts: the most that are read again after a stretch, unasked.


class Background:
    """Owns what the slots have lost and should get back. Used by the thread that has the Pager."""

    def __init__(self, policy: Lru, pools: list[Pool], pool_of: Mapping[int, Pool]):
        self._policy, self._pools, self._pool_of = policy, pools, pool_of
        self.lost: list[int] = []  # Experts that a resize dropped, best first.
        self._refills = 0

    def lose(self, keys: list[int]) -> None:
        # Twice in the list, an expert would get two slots.
        self.lost = list(dict.fromkeys(self.lost + keys))

    def refill(self) -> None:
        self._refills = int(REFILL_SHARE * len(self._pool_of))

    @property
    def pending(self) -> bool:
        """Whether it may have something to read while passes are running."""
        return bool(self.lost or self._refills or self._policy.task)

    def take(self, room: int, idle: bool) -> list[int]:
        """Up to `room` keys: what a resize dropped, or else what the policy wants."""
        keys, self.lost[:room] = self.lost[:room], []
        key_in = {pool: pool.table.key_in() for pool in self._pools}
        keys = [key for key in keys if EMPTY in key_in[self._pool_of[key]]]
        if room and not keys:
            holdings, refills = [(p.members, key_in[p]) for p in self._pools], self._refills
            keys = self._policy.wanted(holdings, min(room, refills or room), idle or refills > 0)
            self._refills = max(0, refills - len(keys)) if keys else 0
        return keys
