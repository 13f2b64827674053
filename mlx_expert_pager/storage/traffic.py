"""How many reads are running, and whether this disk gains from running more."""

import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median_high

SAMPLES = 15
GAIN = 0.75  # Reads that overlap must take this share of their time alone, or less.


class Traffic:
    """Times each stretch in which reads run without a pause.

    The page cache and a disk with a deep queue serve several reads in the time of one. A disk
    that one read saturates does not, and there every guess delays whatever is asked for next.
    Any thread may call it.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter):
        self._clock, self._lock = clock, threading.Lock()
        self._alone: deque[float] = deque(maxlen=SAMPLES)  # Seconds a byte.
        self._together: deque[float] = deque(maxlen=SAMPLES)
        self.running, self.parallel = 0, False

    def enter(self, nbytes: int) -> None:
        with self._lock:
            if not self.running:
                self._began, self._sizes = self._clock(), []
            self._sizes.append(nbytes)
            self.running += 1

    def leave(self) -> None:
        with self._lock:
            self.running -= 1
            if self.running:
                return
            costs = self._alone if len(self._sizes) == 1 else self._together
            costs.append((self._clock() - self._began) / sum(self._sizes))
            if self._alone and self._together:
                self.parallel = median_high(self._together) < GAIN * median_high(self._alone)

    def forget_running(self) -> None:
        self.running = 0
