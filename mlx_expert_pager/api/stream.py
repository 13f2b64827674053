"""A reply in progress, for threads and for asyncio."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from ..chat.replies import Chunk, Reply


class Stream:
    """Iterate over it, with `for` or `async for`. Leaving the loop early cancels the reply.

    It owns the chunks that are not yet taken. One thread may iterate, and any may cancel.
    """

    def __init__(self, prompt_tokens: int):
        self.prompt_tokens = prompt_tokens
        self.reply: Reply | None = None
        self._stop: Callable[[], None] | None = None
        self.cancelled = threading.Event()
        self._finished = threading.Event()
        self._items: SimpleQueue[Chunk | BaseException] = SimpleQueue()
        self._wake: Callable[[], object] | None = None
        self._error: BaseException | None = None
        self._iterator: Iterator[Chunk] | None = None

    def cancel(self) -> None:
        """From any thread. What was generated so far stands, with the finish reason "cancelled"."""
        if not self._finished.is_set():
            self.cancelled.set()
            if stop := self._stop:
                stop()

    def on_cancel(self, stop: Callable[[], None]) -> None:
        """It ends what the reply now waits for: its conversation's turn, or a round's tokens."""
        self._stop = stop
        if self.cancelled.is_set():
            stop()

    def result(self) -> Reply:
        try:
            self._finished.wait()
        finally:
            self.cancel()
        if self._error:
            raise self._error
        assert self.reply
        return self.reply

    def put(self, item: Chunk | BaseException) -> None:
        if isinstance(item, BaseException):
            self._error = item
        elif item.reply:
            self.reply = item.reply
        elif not (item.text or item.reasoning or item.call):
            return
        self._items.put(item)
        if self._error or self.reply:
            self._stop = None
            self._finished.set()
        if self._wake:
            with suppress(RuntimeError):  # The event loop has closed.
                self._wake()

    def __iter__(self) -> Iterator[Chunk]:
        consumer = threading.current_thread()
        try:
            while not (self._finished.is_set() and self._items.empty()):
                yield (chunk := _opened(self._items.get()))
                if chunk.reply:
                    return
        finally:
            if not self._finished.is_set() and not self.reply:
                self.cancel()
                # So that the conversation is settled when the loop is left. The garbage collector
                # may get here on the very thread that this would wait for.
                if threading.current_thread() is consumer:
                    self._finished.wait()

    def __next__(self) -> Chunk:
        self._iterator = self._iterator or iter(self)
        return next(self._iterator)

    def close(self) -> None:
        self.cancel()
        self._finished.wait()

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self.chunks()

    async def chunks(self, heartbeat: float | None = None) -> AsyncIterator[Chunk]:
        """With a `heartbeat`, an empty chunk comes after so many silent seconds."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(ready.set)
        try:
            while True:
                ready.clear()
                try:
                    chunk = _opened(self._items.get_nowait())
                except Empty:
                    if self._finished.is_set() and self._items.empty():
                        return
                    with suppress(TimeoutError):
                        await asyncio.wait_for(ready.wait(), heartbeat)
                        continue
                    chunk = Chunk()
                yield chunk
                if chunk.reply:
                    return
        finally:
            self.cancel()


def _opened(item: Chunk | BaseException) -> Chunk:
    if isinstance(item, BaseException):
        raise item
    return item
