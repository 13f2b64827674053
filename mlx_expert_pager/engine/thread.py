"""The engine's thread, and its queue. Only the thread that made a lazy array computes it."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from ..errors import CLOSED, PagerError, translated
from ..model.streams import borrowed_stream
from .sequence import Sequence

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]


class EngineThread:
    """Owns the queue. Sequences are handed on in the order they came. A job waits until those
    before it have ended, and an urgent job runs between two steps. Any thread may call it."""

    def __init__(self, accept: Callable[[Sequence], None], step: Callable[[], bool]):
        """`step` is called until it returns False, and must end every sequence's future."""
        self._accept, self._step = accept, step
        self._waiting: deque[Sequence | Job] = deque()
        self._urgent: deque[Job] = deque()
        self._accepted: weakref.WeakSet[Sequence] = weakref.WeakSet()
        self._stepping = False
        self._changed, self._closed = threading.Condition(), False
        # A daemon, unlike an executor's threads, so that Ctrl-C never waits for a download.
        self._thread = threading.Thread(target=self._serve, name="mep-session", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        with self._changed:
            return not all(sequence.future.done() for sequence in self._accepted)

    def add(self, sequence: Sequence) -> None:
        self._enqueue(self._waiting, sequence)

    def call(self, work: Callable[[], T], urgent: bool = False) -> "Future[T]":
        future: Future[T] = Future()
        if threading.current_thread() is self._thread:
            _run((work, future))
        else:
            self._enqueue(self._urgent if urgent else self._waiting, (work, future))
        return future

    def close(self, last: Callable[[], None]) -> "Future[None]":
        """Cancel every sequence, run the jobs and then `last`, and end the thread."""
        with self._changed:
            if not self._closed:
                self._closed, self._ending = True, Future[None]()
                self._waiting.append((last, self._ending))
                self._changed.notify()
            sequences = [s for s in (*self._accepted, *self._waiting) if isinstance(s, Sequence)]
        for sequence in sequences:
            sequence.cancel()
        self._thread.join()
        return self._ending

    def _enqueue(self, queue: deque[Any], item: Sequence | Job) -> None:
        with self._changed:
            if self._closed:
                raise PagerError(CLOSED)
            queue.append(item)
            self._changed.notify()

    @borrowed_stream()
    def _serve(self) -> None:
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        with self._changed:
            if self._closed and not (self._urgent or self._waiting):
                return False
            self._changed.wait_for(lambda: self._urgent or self._waiting or self._stepping)
            job = self._urgent.popleft() if self._urgent else self._next_job()
        if job:
            _run(job)
        else:
            self._stepping = self._step()
        return True

    def _next_job(self) -> Job | None:
        """Hands on the sequences that came before it."""
        while self._waiting:
            item = self._waiting[0]
            if not isinstance(item, Sequence):
                if self.busy:
                    break
                self._waiting.popleft()
                return item
            self._waiting.popleft()
            self._accepted.add(item)
            self._accept(item)
            self._stepping = True
        return None


def _run(job: Job) -> None:
    work, future = job
    try:
        with translated():
            future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
