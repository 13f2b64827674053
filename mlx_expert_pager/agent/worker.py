"""The thread that owns the model. MLX's lazy arrays belong to the thread that made them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import mlx.core as mx

from ..errors import PagerError, translated

T = TypeVar("T")


class Worker:
    """A daemon, unlike an executor's threads, so that Ctrl-C never waits for a download."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._closed = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="mep-session", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise PagerError("This session is closed. Open a new one.")
            self._jobs.put((work, future))
        return future

    def close(self) -> None:
        """Finishes what is queued first."""
        with self._lock:
            self._closed = True
            self._jobs.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            work, future = job
            if future.set_running_or_notify_cancel():
                try:
                    with translated():
                        future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            del job, work, future  # They hold the model.
        mx.clear_streams()
