"""The one thread on which all of a Session's replies wait."""

import asyncio
import contextvars
import inspect
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from ..errors import CLOSED, PagerError, UsageError

T = TypeVar("T")


class ReplyLoop:
    """Owns an event loop and its thread, which starts with the first reply. No caller's code runs
    on it, and nothing that blocks. Any thread may call it."""

    def __init__(self) -> None:
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="mep-replies", daemon=True)
        self._lock = threading.Lock()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Coroutines start in the order in which they were submitted."""
        with self._lock:
            if self.closed:
                work.close()
                raise PagerError(CLOSED)
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        """Waits for what was submitted, which must end once it is `closed`."""
        with self._lock:
            if not self.closed:
                self.closed = True
                if self._loop:
                    self._loop.call_soon_threadsafe(self._loop.stop)
        if self._loop:
            self._thread.join()

    def _serve(self) -> None:
        loop = self._loop
        assert loop
        loop.run_forever()
        while tasks := asyncio.all_tasks(loop):
            loop.run_until_complete(asyncio.wait(tasks))
        loop.run_until_complete(asyncio.sleep(0))  # For the callbacks of those that have ended.
        loop.close()


class CallerLoops:
    """Keeps one conversation's tools off an event loop whose thread is waiting for them, as a
    notebook's is during `chat`."""

    def __init__(self) -> None:
        self.blocked: list[asyncio.AbstractEventLoop | None] = []
        self._tools: tuple[asyncio.AbstractEventLoop, Future[None]] | None = None

    def running_here(self, done: Future[None]) -> None:
        """Tools have started on this thread's loop, and need it until they are `done`."""
        self._tools = asyncio.get_running_loop(), done

    @property
    def needed_here(self) -> bool:
        tools = self._tools
        return bool(tools and tools[0] is running_loop() and not tools[1].done())

    @contextmanager
    def blocking(self) -> Iterator[None]:
        if self.needed_here:
            raise UsageError(
                "A tool of this conversation is running on the event loop that this call would "
                "block. Use achat, aresult or async for, or call it with asyncio.to_thread."
            )
        self.blocked.append(loop := running_loop())
        try:
            yield
        finally:
            self.blocked.remove(loop)


def running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def caller_is_async() -> bool:
    """Whether the function that asks was called by a coroutine, whose loop it must not block."""
    flags = sys._getframe(2).f_code.co_flags
    return bool(flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def in_thread(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread. A pool's threads would keep the program from exiting."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="mep-work", daemon=True).start()
    return future


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> bool:
    """From any thread. False if the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)
        return True
    return False


async def ended(future: Future[Any]) -> None:
    """Waits for it, however it ends. Cancelling the wait leaves the future alone."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: call_on(loop, done.set))
    await done.wait()


async def result_of(future: Future[T]) -> T:
    await ended(future)
    return future.result()
