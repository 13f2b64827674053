"""One turn of a conversation: a reply, and further replies for as long as it calls functions."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from shard_tools import report
from shard_tools.power import stay_awake

from ..chat.messages import Message, assistant_message, check_results, given_messages
from ..chat.prompt import Prompt
from ..chat.replies import Chunk, Reply, ToolCall
from ..chat.request import Request
from ..errors import BudgetError, ContextError, PagerError, UsageError, translated
from ..model.finalizer import refuse_if_forked
from ..placement.classifier import GENERAL
from .calls import Calls
from .loop import CallerLoops, call_on, ended, in_thread, result_of
from .stream import Stream

if TYPE_CHECKING:
    from .session import Session

Raw = Callable[[Request, str | None], Prompt]  # From the request and its task.
# Tools run on the stream's reader. After so long they run without it, if nobody reads the stream
# or other turns are waiting.
READER_WAIT_SECONDS = 1.0
TOO_LONG = "Error: the result was too long for the context, and was left out."


@dataclass
class History:
    """What a conversation remembers. Only the turn that holds `lock` changes it."""

    messages: list[Message] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # Of the last prompt and its reply.
    task: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # For results that are sent back.
    loops: CallerLoops = field(default_factory=CallerLoops)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: int = 0  # Turns that wait for the lock.

    async def acquire(self) -> None:
        self.waiting += 1
        try:
            await self.lock.acquire()
        finally:
            self.waiting -= 1

    async def settled(self) -> tuple[list[Message], list[int]]:
        """Its messages and tokens, after the turns that were asked for before."""
        await asyncio.create_task(self.acquire())  # A task, as a turn's is, to keep their order.
        self.lock.release()
        return self.messages, self.tokens


class Turn:
    """It owns the memory that its request was granted. Once started, it runs on the reply loop.

    Without a `history` the messages are a whole conversation. With `raw`, which makes its prompt,
    there is no chat template, and the messages say only how much memory it takes.
    """

    def __init__(
        self,
        session: "Session",
        history: History | None,
        given: str | list[Message],
        options: dict[str, Any],
        raw: Raw | None = None,
    ):
        self.stream = Stream[Any](history.loops if history else CallerLoops())
        self._session, self._history, self._raw = session, history, raw
        self._given, self._options = copy(given), options
        if raw and options.get("images"):
            raise UsageError("A picture needs the chat template. Use chat or stream.")
        self._request, self._prompt = Request(), Prompt([], GENERAL)
        self._new: list[Message] = []  # What was given, checked.
        self._built_on: tuple[list[Message], str | None] | None = None
        self._lasting: dict[str, Any] = {}  # The options that also hold for its calls' results.
        self._held = 0

    def _prepare(self) -> None:
        """Checks the request, and builds its first prompt. It blocks, and is done again only if
        another turn has changed the history."""
        history = self._history or History()
        earlier = list(history.messages), history.task
        if self._built_on == earlier:
            return
        options = Request.spelt(self._options)
        images = options.pop("images", None)
        self._new = self._new or given_messages(self._given, images)
        if self._history and self._new[0]["role"] == "tool":
            check_results(history.messages, self._new)
            options = history.options | options
        self._lasting = {name: value for name, value in options.items() if name != "tool_choice"}
        self._request = self._session.request(options)
        self._build(earlier[0] + self._new, earlier[1])
        self._built_on, self.stream.prompt_tokens = earlier, len(self._prompt.tokens)

    def start(self, prepared: bool) -> Stream[Any]:
        """If `prepared`, its first prompt is built now, on this thread."""
        refuse_if_forked()
        try:
            if prepared:
                self._prepare()
            running = self._session.start(self._outcome(), self.stream)
        except BaseException:
            self._release()
            raise
        # The reply is passed on after the coroutine has ended, and so let go of the Session.
        # Dropping the Session then closes it at once.
        stream = self.stream
        running.add_done_callback(lambda done: stream.put(done.result()))
        return stream

    async def _outcome(self) -> Chunk | BaseException:
        try:
            return Chunk(reply=await self._run())
        except BaseException as error:  # SystemExit would stop the loop, and every other reply.
            return error

    async def _run(self) -> Reply[Any]:
        history = self._history
        try:
            if history and not await self._acquire(history):
                return await self._generate()  # It is cancelled, and adds nothing to the history.
            try:
                now = (history.messages, history.task) if history else ([], None)
                if self._built_on != now:
                    await self._in_thread(self._prepare)
                return await self._rounds(now[0] + self._new)
            finally:
                if history:
                    history.lock.release()
        finally:
            self._release()

    async def _acquire(self, history: History) -> bool:
        """Waits for the earlier turns. False if it is cancelled first."""
        loop, acquiring = asyncio.get_running_loop(), asyncio.create_task(history.acquire())
        self.stream.on_cancel(lambda: call_on(loop, acquiring.cancel))
        await asyncio.wait([acquiring])
        return not acquiring.cancelled()

    async def _rounds(self, messages: list[Message]) -> Reply[Any]:
        added, calls, dropped = list[Message](), list[ToolCall](), 0
        for remaining in range(self._request.max_tool_rounds, -1, -1):
            messages, dropped = self._without_dropped(messages), dropped + self._prompt.dropped
            reply = await self._generate()
            calls += reply.tool_calls
            ours = self._to_run(reply) if remaining else []
            results, finished, failure = await self._call(ours) if ours else ([], True, None)
            # Made after the calls, since `approve` may have changed the arguments.
            new = [assistant_message(reply.text, reply.reasoning, reply.tool_calls), *results]
            messages, added = messages + new, added + new
            # Kept round by round, so that a tool's effect is never forgotten after an error.
            if reply.tokens or len(added) > 1:
                self._remember(messages, reply)
            if failure:
                raise failure
            if not finished:
                reply.finish_reason = "cancelled"
            if not (finished and ours) or len(ours) < len(reply.tool_calls):
                break
            if self._request.must_call:
                self._request = replace(self._request, tool_choice="auto")
            await self._in_thread(partial(self._build_on_results, messages, results))
        reply.tool_calls, reply.messages, reply.dropped_messages = calls, added, dropped
        reply.answer_format = self._request.answer_format(self._prompt.begun)
        return reply

    async def _generate(self) -> Reply[Any]:
        return await self._session.generate(self._prompt, self._request, self.stream)

    def _to_run(self, reply: Reply[Any]) -> list[ToolCall]:
        """A call of a tool that was given as a schema is the caller's to run."""
        request = self._request
        if reply.finish_reason != "tool_calls" or not request.functions:
            return []
        theirs = {*request.names} - request.functions.keys()
        return [call for call in reply.tool_calls if call.name not in theirs]

    async def _call(self, ours: list[ToolCall]) -> tuple[list[Message], bool, BaseException | None]:
        """Their results, whether all of them came to an end, and a tool's own exception."""
        stream, history = self.stream, self._history
        calls = Calls(ours, self._request, stream.put, history)
        stream.on_cancel(calls.cancel)
        stream.offer(calls)
        while not (calls.done.done() or self._session.closed):
            stay_awake()
            with suppress(TimeoutError):
                await asyncio.wait_for(ended(calls.done), READER_WAIT_SECONDS)
            if not stream.has_reader or (history and history.waiting):
                stream.run_without_reader()
        ran = calls.done.done() and not calls.done.cancelled()
        finished, failure = calls.complete, calls.done.exception() if ran else None
        return calls.results(), finished, failure

    def _remember(self, messages: list[Message], reply: Reply[Any]) -> None:
        if history := self._history:
            history.messages, history.task = messages, self._prompt.task
            history.tokens = self._prompt.tokens + reply.tokens
            history.options = self._lasting

    def _without_dropped(self, messages: list[Message]) -> list[Message]:
        if not (count := self._prompt.dropped):
            return messages
        report.warn(f"The context is full, so the oldest {count} messages are dropped.")
        first = next(i for i, message in enumerate(messages) if message["role"] == "user")
        return messages[:first] + messages[first + count :]

    def _build_on_results(self, messages: list[Message], results: list[Message]) -> None:
        """Results that don't fit give way to a note, the longest first, so that the conversation
        can go on."""
        long = (r for r in results if len(r["content"]) > len(TOO_LONG) or "images" in r)
        left_out, longest_last = list[Message](), sorted(long, key=lambda r: len(r["content"]))
        while True:
            try:
                self._build(messages, self._prompt.task)
                break
            except ContextError:
                if not longest_last:
                    raise
                left_out.append(result := longest_last.pop())
                result["content"] = TOO_LONG
                result.pop("images", None)
        if left_out:
            names = " and ".join(dict.fromkeys(result["name"] for result in left_out))
            raise ContextError(
                f"The result of {names} is too long for the context of {self._session.context} "
                "tokens, and was left out. Have it return less, or use a larger context."
            )

    def _build(self, messages: list[Message], last_task: str | None) -> None:
        session, request = self._session, self._request
        prompts, task = session.prompts, request.task or session.task
        building, held = prompts.cost(messages, request)
        self._release()
        try:
            session.admit(building + held)
        except BudgetError:
            # A client can do something about too long a prompt, and nothing about the budget.
            since = len(self._built_on[0]) if self._built_on else -len(self._new)
            prompts.check_rough_length(messages[since:], request)
            raise
        try:
            if self._raw:
                self._prompt = self._raw(request, task)
            else:
                self._prompt = prompts.chat(messages, request, task, bool(self._history), last_task)
            self._held = held
        finally:
            session.release(building + held - self._held)
        if self._prompt.pictures:  # Here, where a download holds up no other reply.
            session.prepare_to_see(request.adapter, self._prompt.task)

    async def _in_thread(self, build: Callable[[], None]) -> None:
        """A turn that is cancelled needs no prompt, and its session may be closed."""
        try:
            if not self.stream.cancelled.is_set():
                with translated():
                    await result_of(in_thread(build))
                return
        except PagerError:
            if not self.stream.cancelled.is_set():
                raise
        self._prompt = replace(self._prompt, dropped=0)

    def _release(self) -> None:
        held, self._held = self._held, 0
        self._session.release(held)
