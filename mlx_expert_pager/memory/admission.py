"""Memory for requests, from their first byte until their reply ends."""

import threading
from collections.abc import Callable

from .costs import FREE_REQUEST_BYTES as FREE
from .costs import REQUEST_STEP as STEP


class Admission:
    """Owns the total that the requests under way have been granted. Any thread may call it."""

    def __init__(self, charge: Callable[[int], None]):
        """`charge` makes room for so many bytes beyond the free ones, or raises BudgetError."""
        self._charge = charge
        self._growing, self._counting = threading.Lock(), threading.Lock()
        self._granted = self._charged = 0

    def try_take(self, nbytes: int) -> bool:
        """Never waits: False if slots would first have to shrink."""
        with self._counting:
            fits = self._granted + nbytes <= FREE + self._charged
            self._granted += nbytes if fits else 0
            return fits

    def take(self, nbytes: int) -> None:
        """May wait for slots to shrink. Raises BudgetError if they can't shrink enough."""
        if self.try_take(nbytes):
            return
        with self._growing:
            while not self.try_take(nbytes):
                wanted = -(-(self._granted + nbytes - FREE) // STEP) * STEP
                if wanted > self._charged:
                    self._charge(wanted)
                    self._charged = wanted

    def give_back(self, nbytes: int) -> bool:
        """Returns whether `shrink` has anything to do."""
        with self._counting:
            self._granted -= nbytes
            return self._charged > 0 and self._granted <= FREE

    def shrink(self) -> None:
        """Return the charge to the slots, if the requests under way no longer need it."""
        if self._charged and self._growing.acquire(blocking=False):
            try:
                with self._counting:
                    if unneeded := self._granted <= FREE:
                        self._charged = 0
                if unneeded:
                    self._charge(0)
            finally:
                self._growing.release()
