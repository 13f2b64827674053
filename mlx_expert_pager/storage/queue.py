"""Threads that read experts, demand first."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from .traffic import Traffic

DEMAND, AHEAD, BACKGROUND = range(3)
BACKGROUND_READERS = 2


class Read:
    """Runs once, on whichever thread gets to it first."""

    __slots__ = ("_done", "_taken", "began", "error", "finished", "nbytes", "priority", "work")

    def __init__(self, work: Callable[[], object], priority: int, nbytes: int):
        self.work: Callable[[], object] | None = work
        self.priority, self.nbytes = priority, nbytes
        self.began, self.finished = math.inf, False
        self.error: Exception | None = None
        # Bare locks, because an Event costs several times as much and this is the hot path.
        self._taken, self._done = threading.Lock(), threading.Lock()
        self._done.acquire()

    @property
    def started(self) -> bool:
        return self._taken.locked()

    def run(self) -> bool:
        """False if another thread has taken it."""
        if not self._taken.acquire(blocking=False):
            return False
        self.began = time.perf_counter()
        try:
            assert self.work
            self.work()
        except Exception as error:
            self.error = error
        self._finish()
        return True

    def cancel(self) -> bool:
        """True if it will never run."""
        if not self._taken.acquire(blocking=False):
            return False
        self._finish()
        return True

    def wait(self) -> None:
        """Doing the read here beats waking a thread and sleeping until it is done."""
        if not self.finished and not self.run():
            with self._done:
                pass

    def _finish(self) -> None:
        self.work = None  # It refers to a pool, which a resize must be able to free at once.
        self.finished = True
        self._done.release()


class ReadQueue:
    """A demand starts at once. A guess, which may yet be called off, waits for room on the disk.

    It owns the reader threads, and any thread may call it.
    """

    def __init__(self, readers: int, traffic: Traffic | None = None):
        self._traffic = traffic or Traffic()
        self._queues: list[deque[Read]] = [deque(), deque(), deque()]
        self._signal: SimpleQueue[bool] = SimpleQueue()
        self._busy = [threading.Lock() for _ in range(readers)]
        self._threads = [
            threading.Thread(target=self._serve, args=(busy,), name="mep-reader", daemon=True)
            for busy in self._busy
        ]
        for thread in self._threads:
            thread.start()

    @property
    def parallel(self) -> bool:
        """Whether reads that overlap take less time in all."""
        return self._traffic.parallel

    def submit(self, read: Read) -> None:
        """Submitting a queued read again, with a higher priority, promotes it."""
        self._queues[read.priority].append(read)
        if self._has_room(read.priority):
            self._signal.put(True)

    def wait(self, read: Read) -> None:
        """`Read.wait`, with the read counted as traffic if it runs here."""
        if not read.started:
            self._run(read)
            if any(self._queues):
                self._signal.put(True)
        read.wait()

    def drain(self) -> None:
        """Cancel what is queued and wait for what is running."""
        for queue in self._queues:
            while read := _pop(queue):
                read.cancel()
        for busy in self._busy:
            with busy:
                pass
        self._traffic.forget_running()  # Ctrl-C may have cut a read short on the caller's thread.

    def close(self) -> None:
        for _ in self._threads:
            self._signal.put(False)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _has_room(self, priority: int) -> bool:
        traffic = self._traffic
        if priority == DEMAND or not traffic.running:
            return True
        return traffic.parallel and (priority == AHEAD or traffic.running < BACKGROUND_READERS)

    def _next(self) -> Read | None:
        for priority, queue in enumerate(self._queues):
            if queue and self._has_room(priority) and (read := _pop(queue)):
                return read
        return None

    def _run(self, read: Read) -> None:
        self._traffic.enter(read.nbytes)
        read.run()
        self._traffic.leave()

    def _serve(self, busy: threading.Lock) -> None:
        while self._signal.get():
            with busy:
                while read := self._next():
                    if not read.started:
                        self._run(read)


def _pop(queue: deque[Read]) -> Read | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
