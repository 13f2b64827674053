"""The thread that looks after an idle model: it prefetches, and heeds memory pressure."""

import threading
import time
from collections.abc import Callable

from shard_tools import report

from ..errors import translated
from ..memory.governor import CHECK_SECONDS
from .runner import Runner
from .streams import borrowed_stream

IDLE_SECONDS = 0.05  # A model that has run a pass more recently looks after itself.


class Housekeeper:
    """Any thread may call it."""

    def __init__(self, lock: "threading.RLock", work: Callable[[bool], bool], runner: Runner):
        """`work` runs under `lock`. It is told whether `wake` was called, and returns True while it
        has more to do."""
        self._lock, self._work = lock, work
        self._runner, self._closed = runner, False
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mep-prefetch", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wanted.set()

    def close(self) -> None:
        self._closed = True
        self.wake()
        self._thread.join()

    @property
    def _idle(self) -> bool:
        return time.perf_counter() - self._runner.last_step >= IDLE_SECONDS

    @borrowed_stream()
    def _run(self) -> None:
        reported = False
        while not self._closed:
            self._wanted.wait(CHECK_SECONDS)
            time.sleep(0.002)  # Lets the reads of the last round get on.
            if not self._idle:
                time.sleep(IDLE_SECONDS)
            elif not self._closed and self._lock.acquire(timeout=IDLE_SECONDS):
                more = self._wanted.is_set()
                try:
                    # A long pass may have just ended, and the next would find its experts evicted.
                    if self._idle:
                        with translated():
                            more = self._work(more)
                except Exception as error:  # This thread must live to see the pressure end.
                    more = False
                    if not reported:
                        report.warn(f"Prefetching in the background failed. {error}")
                    reported = True
                finally:
                    self._wanted.set() if more or self._closed else self._wanted.clear()
                    self._lock.release()
