"""Loading the experts that the policy wants: a few after each pass, and the rest while idle."""

import threading
import time

from ..placement.policy import MAX_PREFETCH
from .governor import CHECK_SECONDS, Governor
from .pager import Pager

IDLE_SECONDS = 0.05


class Prefetcher:
    def __init__(self, pager: Pager, governor: Governor):
        self._pager, self._governor = pager, governor
        self._last_pass, self._closed = 0.0, False
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mep-prefetch", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wanted.set()

    def after_pass(self) -> None:
        if self._governor.lost or self._pager.policy.task:
            self._round(idle=False)
        self._last_pass = time.perf_counter()

    def finish(self) -> None:
        """Prefetch now, and return when the slots hold what the policy wants."""
        with self._pager.lock:
            while self._round(idle=True):
                time.sleep(0.001)

    def close(self) -> None:
        self._closed = True
        self.wake()
        self._thread.join()

    def _round(self, idle: bool) -> bool:
        """False once there is nothing left to do."""
        pager, lost = self._pager, self._governor.lost
        pager.begin(cancellable=False)
        if idle:
            # A slot left in use would make a better expert the victim, which is then wanted back.
            pager.settle_outputs()
        for pool in pager.pools:
            pager.harvest(pool)
        reading = sum(len(pool.reads) for pool in pager.pools)
        room = max(0, MAX_PREFETCH - reading)
        keys, lost[:room] = lost[:room], []
        keys = [key for key in keys if not pager.pool_of[key].table.full]
        if room and not keys:
            keys = pager.policy.wanted([pool.table for pool in pager.pools], room, idle)
        started = pager.prefetch(keys)
        pager.end()
        if lost:
            self.wake()
        return bool(started or reading or lost)

    def _run(self) -> None:
        while not self._closed:
            self._wanted.wait(CHECK_SECONDS)
            time.sleep(0.002)
            if time.perf_counter() - self._last_pass < IDLE_SECONDS:
                time.sleep(IDLE_SECONDS)  # Forward passes look after themselves.
            elif not self._closed and self._pager.lock.acquire(timeout=IDLE_SECONDS):
                try:
                    self._governor.check()  # An idle model must yield to memory pressure too.
                    if (self._wanted.is_set() or self._governor.lost) and not self._round(True):
                        self._wanted.clear()
                finally:
                    self._pager.lock.release()
