"""A reply in progress, for threads and for asyncio."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Generic, TypeVar

from ..chat.replies import Chunk, Reply, TokenLogprob
from ..model.finalizer import is_forked, refuse_if_forked
from .calls import Calls
from .loop import CallerLoops, call_on, ended, in_thread, running_loop

T = TypeVar("T")


class Stream(Generic[T]):
    """Iterate over it, with `for` or `async for`. Leaving the loop early cancels the reply.

    It owns the chunks that are not yet taken, and the calls that wait for its reader to run them.
    One thread may read it, and any may cancel.
    """

    def __init__(self, loops: CallerLoops) -> None:
        self.prompt_tokens = 0
        self.reply: Reply[T] | None = None
        self.cancelled = threading.Event()
        self.has_reader = False
        self._changed = threading.Condition()
        self._chunks: deque[Chunk | BaseException] = deque()
        self._logprobs: list[TokenLogprob] = []  # They go with the next chunk.
        self._error: BaseException | None = None
        self._offered: Calls | None = None
        self._running: Calls | None = None  # On the reader's event loop.
        self._stop: Callable[[], object] | None = None
        self._wake: Callable[[], object] | None = None
        self._iterator: Iterator[Chunk] | None = None
        self._loop, self._loops = running_loop(), loops  # Its async tools belong on `_loop`.

    def cancel(self) -> None:
        """From any thread. What was generated so far stands, with the finish reason "cancelled"."""
        if not (self._finished or is_forked()):
            self.cancelled.set()
            if stop := self._stop:
                stop()

    def close(self) -> None:
        """Cancels it, and waits until its conversation is settled."""
        self.cancel()
        if not self._loops.needed_here:
            self._wait_for(is_forked)

    def result(self) -> Reply[T]:
        """Waits for the reply, and runs its tools meanwhile."""
        self._read_from(None)
        try:
            while not self._finished:
                self._wait_for(lambda: self._offered)
                if calls := self._take_calls():
                    calls.run()
        finally:
            self.cancel()
        if self._error:
            raise self._error
        assert self.reply
        return self.reply

    async def aresult(self) -> Reply[T]:
        """The same, without blocking the caller's loop, on which its async tools run."""
        async with aclosing(self.chunks()) as chunks:
            async for _ in chunks:
                pass
        return self.result()

    def __iter__(self) -> Iterator[Chunk]:
        self._read_from(None)
        reader = threading.current_thread()
        try:
            while True:
                if self._wait_for(lambda: self._chunks or self._offered) and not self._chunks:
                    return
                if self._chunks:
                    yield self._take_chunk()
                elif calls := self._take_calls():
                    calls.run()
        finally:
            # The garbage collector may get here on the very thread that `close` would wait for.
            self.close() if threading.current_thread() is reader else self.cancel()

    def __next__(self) -> Chunk:
        self._iterator = self._iterator or iter(self)
        return next(self._iterator)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self.chunks()

    async def chunks(self, heartbeat: float | None = None) -> AsyncGenerator[Chunk, None]:
        """With a `heartbeat`, an empty chunk comes after so many silent seconds."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        self._read_from(loop)
        self._wake = lambda: call_on(loop, ready.set)
        try:
            while True:
                ready.clear()
                finished = self._finished
                if self._chunks:
                    yield self._take_chunk()
                elif finished:
                    return
                elif self._offered:
                    self._start_calls()
                else:
                    try:
                        async with asyncio.timeout(heartbeat):
                            await ready.wait()
                    except TimeoutError:
                        yield Chunk()
        finally:
            self.cancel()
            if self._running and not self._running.done.done():
                await ended(self._running.done)  # So that no tool outlives the caller's await.

    # The rest is for the turn that writes it.

    def on_cancel(self, stop: Callable[[], object]) -> None:
        """`stop` ends what the reply now waits for: its turn, its tokens or its tools."""
        self._stop = stop
        if self.cancelled.is_set():
            stop()

    def put(self, item: Chunk | BaseException) -> None:
        """A chunk with the reply ends it, and so does an exception. One that has only `logprobs`
        is joined to the next, so that tokens come with the text that they make."""
        with self._changed:
            if self._finished:
                return
            if isinstance(item, BaseException):
                self._chunks.append(item)
                self._error = item
            elif item == Chunk(logprobs=item.logprobs):
                self._logprobs += item.logprobs
                return
            else:
                self._chunks.append(replace(item, logprobs=tuple(self._logprobs)))
                self._logprobs, self.reply = [], item.reply
            if self._finished:
                self._stop = self._offered = self._running = None
            self._notify()

    def offer(self, calls: Calls) -> None:
        """The reader runs them once it has taken the chunks before."""
        with self._changed:
            self._offered = calls
            self._notify()

    def run_without_reader(self) -> None:
        """The calls that were offered, unless the reader has taken them."""
        loop = self._loop
        if loop and loop.is_running() and loop not in self._loops.blocked:
            call_on(loop, self._start_calls)
        elif calls := self._take_calls():
            in_thread(calls.run)

    @property
    def _finished(self) -> bool:
        return self.reply is not None or self._error is not None

    def _wait_for(self, ready: Callable[[], object]) -> bool:
        """Blocks until it is `ready` or has finished, and returns whether it has finished."""
        with self._changed:
            if not (self._finished or ready()):
                with self._loops.blocking():
                    self._changed.wait_for(lambda: self._finished or ready())
            return self._finished

    def _read_from(self, loop: asyncio.AbstractEventLoop | None) -> None:
        refuse_if_forked()
        self.has_reader, self._loop = True, loop

    def _notify(self) -> None:
        self._changed.notify_all()
        if self._wake:
            self._wake()

    def _take_chunk(self) -> Chunk:
        if isinstance(item := self._chunks.popleft(), BaseException):
            raise item
        return item

    def _take_calls(self) -> Calls | None:
        with self._changed:
            calls, self._offered = self._offered, None
        return calls

    def _start_calls(self) -> None:
        if calls := self._take_calls():
            self._running = calls
            self._loops.running_here(calls.done)
            calls.start()
