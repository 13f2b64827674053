"""Running the calls of one round, on the thread or the event loop that reads the reply."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from ..chat import tools
from ..chat.messages import Message, check_messages
from ..chat.replies import Chunk, ToolCall
from ..chat.request import Request
from ..errors import ToolError, UsageError
from ..pictures import without_marks
from .loop import call_on, in_thread

_enclosing: ContextVar[tuple["Calls", ...]] = ContextVar("enclosing", default=())


def inside_a_tool_of(owner: object) -> bool:
    return any(calls.owner is owner and not calls.done.done() for calls in _enclosing.get())


class Calls:
    """Owns the results. It runs once, by `run` or by `start`, and any thread may cancel it.

    `done` gets the exception of a tool that has a bug.
    """

    def __init__(
        self, calls: list[ToolCall], request: Request, emit: Callable[[Chunk], None], owner: object
    ):
        self.owner, self.done = owner, Future[None]()
        self._calls, self._request, self._emit = calls, request, emit
        self._results: dict[int, Message] = {}  # By the call's `id()`, as a model may repeat an id.
        self._begun: set[int] = set()
        self._cancelled = False
        self._task: asyncio.Task[Any] | None = None

    def cancel(self) -> None:
        self._cancelled = True
        if not self.done.cancel() and (task := self._task):
            call_on(task.get_loop(), task.cancel)

    def results(self) -> list[Message]:
        """One for each call, since a conversation can't go on without."""
        for call in self._calls:
            if id(call) not in self._results:
                what = "did not finish" if id(call) in self._begun else "was not run"
                self._record(call, f"Error: this call {what}.")
        return [self._results[id(call)] for call in self._calls]

    def run(self) -> None:
        """Plain functions run on this thread, in order. Async ones then run together."""
        if not self.done.set_running_or_notify_cancel():
            return
        with self._running():
            approved, waiting = [], []
            for call in self._calls:
                with self._telling_the_model(call):
                    verdict = self._ask(call)
                    if inspect.isawaitable(verdict):
                        verdict = self._wait_for(verdict)
                    approved.append((call, self._approved(call, verdict)))
            for call, function in approved:
                if tools.is_async(function):
                    waiting.append(partial(self._run_one, call, function))
                    continue
                with self._telling_the_model(call):
                    result = self._begin(call, function)()
                    self._record(
                        call, self._wait_for(result) if inspect.isawaitable(result) else result
                    )
            if waiting:
                self._wait_for(_together(waiting))

    def start(self) -> None:
        """As a task of the running loop. All run together, the plain functions on threads."""

        def finish(task: asyncio.Task[None]) -> None:
            if not self.done.done():  # It was cancelled before its first step.
                self.done.set_result(None)

        if self.done.set_running_or_notify_cancel():
            self._task = asyncio.create_task(self._run_all())
            self._task.add_done_callback(finish)

    async def _run_all(self) -> None:
        with self._running():
            approved = []
            for call in self._calls:
                with self._telling_the_model(call):
                    verdict = await _called(partial(self._ask, call), self._request.approve)
                    approved.append(partial(self._run_one, call, self._approved(call, verdict)))
            await _together(approved)

    async def _run_one(self, call: ToolCall, function: Callable[[], Any]) -> None:
        with self._telling_the_model(call):
            self._record(call, await _called(self._begin(call, function), function))

    def _ask(self, call: ToolCall) -> Any:
        """What `approve` says. It is asked only about a call that could run."""
        self._stop_if_cancelled()
        self._bound(call)
        return self._request.approve(call) if self._request.approve else True

    def _approved(self, call: ToolCall, verdict: object) -> Callable[[], Any]:
        if verdict is False:
            raise ToolError("the user refused this call.")
        if isinstance(verdict, dict):
            call.arguments, call.arguments_json = verdict, json.dumps(verdict)
        elif verdict is not True:
            raise UsageError(
                f"approve returned {verdict!r:.60}. Return True, False, or a dict of arguments."
            )
        return self._bound(call)

    def _bound(self, call: ToolCall) -> Callable[[], Any]:
        if call.name not in (functions := self._request.functions):
            known = ", ".join(self._request.names)
            raise ToolError(f"there is no tool called {call.name}. There are {known}.")
        return tools.bound(functions[call.name], call.arguments)

    def _begin(self, call: ToolCall, function: Callable[[], Any]) -> Callable[[], Any]:
        self._stop_if_cancelled()
        self._begun.add(id(call))
        return function

    def _stop_if_cancelled(self) -> None:
        if self._cancelled:
            raise asyncio.CancelledError

    def _record(self, call: ToolCall, result: object) -> None:
        given = {"tool_call_id": call.id, "name": call.name, "content": tools.content_of(result)}
        (message,) = check_messages([{"role": "tool", **given}])
        if self._results.setdefault(id(call), message) is message:
            call.result = without_marks(message["content"])
            self._emit(Chunk(tool_result=call))

    def _wait_for(self, work: Awaitable[Any]) -> Any:
        """On another thread, since this one may be inside an event loop, as in a notebook."""

        async def cancellable() -> Any:
            self._task = asyncio.current_task()
            if self._cancelled:
                self.cancel()
            return await work

        try:
            return in_thread(lambda: asyncio.run(cancellable())).result()
        except KeyboardInterrupt:
            self.cancel()
            raise

    @contextmanager
    def _telling_the_model(self, call: ToolCall) -> Iterator[None]:
        try:
            yield
        except ToolError as error:
            self._record(call, f"Error: {error}")

    @contextmanager
    def _running(self) -> Iterator[None]:
        token = _enclosing.set((*_enclosing.get(), self))
        try:
            yield
        except asyncio.CancelledError:
            self._cancelled = True
        except Exception as error:
            self.done.set_exception(error)
        except BaseException:  # Such as Ctrl-C, which is the reader's own.
            self._cancelled = True
            raise
        finally:
            _enclosing.reset(token)
            if not self.done.done():
                self.done.set_result(None)

    @property
    def complete(self) -> bool:
        """Whether every call came to its end."""
        return not self._cancelled and len(self._results) == len(self._calls)


async def _called(work: Callable[[], Any], function: Callable[..., Any] | None) -> Any:
    """`work` calls `function`, if there is one. A plain function must not block the loop."""

    def on_a_thread() -> Any:
        try:
            return work()
        except StopIteration as error:  # asyncio can't pass it on, and would wait for ever.
            raise RuntimeError("A tool raised StopIteration.") from error

    plain = function is not None and not tools.is_async(function)
    result = await asyncio.to_thread(on_a_thread) if plain else work()
    return await result if inspect.isawaitable(result) else result


async def _together(works: Iterable[Callable[[], Any]]) -> None:
    """The first to fail cancels the others, and its exception is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work())
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first
