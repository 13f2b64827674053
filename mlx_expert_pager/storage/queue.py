"""Threads that read experts, demand first."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

DEMAND, AHEAD, BACKGROUND = range(3)
BACKGROUND_READERS = 2


class Read:
    """Runs once, on whichever thread gets to it first."""

    __slots__ = ("_done", "_taken", "error", "finished", "priority", "work")

    def __init__(self, work: Callable[[], object], priority: int):
        self.work, self.priority = work, priority
        self.finished = False
        self.error: Exception | None = None
        # Bare locks, because an Event costs several times as much and this is the hot path.
        self._taken, self._done = threading.Lock(), threading.Lock()
        self._done.acquire()

    @property
    def started(self) -> bool:
        return self._taken.locked()

    def run(self) -> bool:
        if not self._taken.acquire(blocking=False):
            return False
        try:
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
        self.work = int  # Drops the pool, which a resize must be able to free at once.
        self.finished = True
        self._done.release()


class ReadQueue:
    def __init__(self, readers: int):
        self._queues: list[deque[Read]] = [deque(), deque(), deque()]
        self._urgent: SimpleQueue[bool] = SimpleQueue()
        self._patient: SimpleQueue[bool] = SimpleQueue()
        self._busy = [threading.Lock() for _ in range(readers + BACKGROUND_READERS)]
        self._urgent_busy = self._busy[:readers]
        self.awaited = False  # Set while the model waits for a read.
        self._threads = [
            threading.Thread(target=self._serve, args=(busy, i >= readers), name="mep-reader")
            for i, busy in enumerate(self._busy)
        ]
        for thread in self._threads:
            thread.daemon = True
            thread.start()

    def submit(self, read: Read) -> None:
        """Submitting a queued read again, with a higher priority, promotes it."""
        self._queues[read.priority].append(read)
        (self._patient if read.priority == BACKGROUND else self._urgent).put(True)

    def drain(self) -> None:
        """Cancel what is queued and wait for what is running."""
        self.awaited = False
        for queue in self._queues:
            while read := _pop(queue):
                read.cancel()
        for busy in self._busy:
            with busy:
                pass

    def close(self) -> None:
        for _ in self._threads:
            self._urgent.put(False)
            self._patient.put(False)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _contended(self) -> bool:
        queued = self._queues[DEMAND] or self._queues[AHEAD]
        return bool(self.awaited or queued or any(busy.locked() for busy in self._urgent_busy))

    def _serve(self, busy: threading.Lock, background: bool) -> None:
        signal = self._patient if background else self._urgent
        queues = self._queues[BACKGROUND:] if background else self._queues[:BACKGROUND]
        while signal.get():
            while background and queues[0] and self._contended():
                time.sleep(0.001)
            with busy:
                for queue in queues:
                    if read := _pop(queue):
                        read.run()
                        break


def _pop(queue: deque[Read]) -> Read | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
