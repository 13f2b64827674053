"""The engine's thread, and whose turn it is. Only the thread that made a lazy array computes it."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import mlx.core as mx

from ..chat.replies import Reply
from ..errors import PagerError, translated
from .sequence import Sequence

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]
# MLX starts a thread for each CPU stream and never ends it, so a closed engine's is used again.
_spare_streams: list[mx.Stream] = []


class Scheduler:
    """Owns the queue. Sequences and jobs run one at a time, in the order they came, and urgent jobs
    run between two steps. Any thread may call it."""

    def __init__(self, step: Callable[[Sequence], Reply | None]):
        self._step = step
        self._waiting: deque[Sequence | Job] = deque()
        self._urgent: deque[Job] = deque()
        self._running: Sequence | None = None
        self._changed, self._closed = threading.Condition(), False
        # A daemon, unlike an executor's threads, so that Ctrl-C never waits for a download.
        self._thread = threading.Thread(target=self._serve, name="mep-session", daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return self._running is not None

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
            sequences = [s for s in (self._running, *self._waiting) if isinstance(s, Sequence)]
        for sequence in sequences:
            sequence.cancel()
        self._thread.join()
        return self._ending

    def _enqueue(self, queue: deque[Any], item: Sequence | Job) -> None:
        with self._changed:
            if self._closed:
                raise PagerError("This session is closed. Open a new one.")
            queue.append(item)
            self._changed.notify()

    def _serve(self) -> None:
        try:
            stream = _spare_streams.pop()
        except IndexError:
            stream = mx.new_thread_unsafe_stream(mx.cpu)
        mx.set_default_stream(stream)
        while self._take_turn():
            pass
        mx.synchronize(stream)
        mx.clear_streams()
        _spare_streams.append(stream)

    def _take_turn(self) -> bool:
        with self._changed:
            while not (self._urgent or self._running or self._waiting):
                if self._closed:
                    return False
                self._changed.wait()
            item = (
                self._urgent.popleft() if self._urgent else self._running or self._waiting.popleft()
            )
            if isinstance(item, Sequence) and item is not self._running:
                if not item.future.set_running_or_notify_cancel():
                    return True
                self._running = item
        self._advance(item) if isinstance(item, Sequence) else _run(item)
        return True

    def _advance(self, sequence: Sequence) -> None:
        try:
            with translated():
                reply = self._step(sequence)
        except BaseException as error:
            self._running = None
            sequence.future.set_exception(error)
        else:
            if reply:
                self._running = None
                sequence.future.set_result(reply)


def _run(job: Job) -> None:
    work, future = job
    try:
        with translated():
            future.set_result(work())
    except BaseException as error:
        future.set_exception(error)
