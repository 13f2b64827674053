"""A conversation's history, and the loop that runs its tools."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shard_tools import report

from ..chat import tools
from ..chat.messages import Message, call_entry, check_messages
from ..chat.prompt import Prompt
from ..chat.replies import Chunk, Reply
from ..chat.request import Request
from ..errors import UsageError, translated
from ..model.adapters import check_adapter
from .line import Line
from .stream import Stream

if TYPE_CHECKING:
    from .session import Session

Input = str | list[Message]
_answering: ContextVar["Conversation"] = ContextVar("answering")


class Conversation:
    """A string continues it. A list of messages is a whole conversation, and leaves it alone.

    Turns are taken in the order of their calls. It owns its history, which changes only in a turn,
    so any thread may call it.
    """

    def __init__(self, session: "Session", system: str | None = None):
        self._session = session
        self.messages: list[Message] = []
        if system is not None:
            self.messages = check_messages([{"role": "system", "content": system}])
        self._last_task: str | None = None
        self._tokens: list[int] = []
        self._line = Line()

    @staticmethod
    def _resumed(session: "Session", messages: list[Message], tokens: list[int]) -> "Conversation":
        conversation = Conversation(session)
        conversation.messages, conversation._tokens = messages, tokens
        return conversation

    def chat(self, prompt: Input, **options: Any) -> Reply:
        return self.stream(prompt, **options).result()

    async def achat(self, prompt: Input, **options: Any) -> Reply:
        ticket = self._ticket(prompt)
        starting = asyncio.ensure_future(asyncio.to_thread(self._stream, prompt, options, ticket))
        # A loop that shuts down may cancel it before its thread has run.
        starting.add_done_callback(
            lambda job: self._line.leave(ticket if job.cancelled() else None)
        )
        try:
            stream = await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(_cancel_once_started)
            raise
        async for _ in stream:
            pass
        return stream.result()

    def stream(self, prompt: Input, **options: Any) -> Stream:
        return self._stream(prompt, options, self._ticket(prompt))

    def complete(self, text: str, **options: Any) -> Stream:
        """Continue `text` as it is, with no chat template."""
        request, messages = (
            self._request(options),
            check_messages([{"role": "user", "content": text}]),
        )
        task = request.task or self._session.task
        return self._start(
            messages,
            request,
            lambda: self._session.prompts.completion(messages[0]["content"], request, task),
            lambda prompt, stream: self._session.generate(prompt, request, stream),
        )

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self._refuse_own_tools()
        with self._line.turn():
            self.messages = [m for m in self.messages[:1] if m["role"] == "system"]
            self._last_task, self._tokens = None, []

    def save(self, path: str | os.PathLike[str]) -> None:
        """The messages and their KV cache, for `Session.resume`."""
        self._refuse_own_tools()
        with self._line.turn():
            self._session.engine.save(Path(path).expanduser(), self.messages, self._tokens)

    def _ticket(self, prompt: Input) -> object | None:
        """A place in line, if the prompt continues this conversation."""
        if not isinstance(prompt, str):
            return None
        self._refuse_own_tools()
        return self._line.join()

    def _stream(self, prompt: Input, options: dict[str, Any], ticket: object | None) -> Stream:
        try:
            return self._ask(prompt, self._request(options), ticket)
        except BaseException:
            self._line.leave(ticket)
            raise

    def _ask(self, prompt: Input, request: Request, ticket: object | None) -> Stream:
        own = isinstance(prompt, str)
        given = check_messages([{"role": "user", "content": prompt}] if own else prompt)
        seen, task = (self.messages + given, self._last_task) if own else (given, None)

        def converse(first: Prompt, stream: Stream) -> Reply:
            if not own:
                return self._loop(given, first, request, stream, own)
            stream.on_cancel(lambda: self._line.leave(ticket))
            self._line.wait(ticket)
            if stream.cancelled.is_set():  # It adds nothing to the history, so it needs no turn.
                self._line.leave(ticket)
                return self._session.generate(first, request, stream)
            with self._line.turn(ticket):
                _answering.set(self)
                messages = self.messages + given
                if (messages, self._last_task) != (seen, task):  # Another turn came in between.
                    first = self._build(messages, request, own, self._last_task)
                return self._loop(messages, first, request, stream, own)

        return self._start(seen, request, lambda: self._build(seen, request, own, task), converse)

    def _request(self, options: dict[str, Any]) -> Request:
        session = self._session
        defaults = session.prompts.model_sampling if session.sampling == "model" else {}
        request = Request.of(**defaults | {k: v for k, v in options.items() if v is not None})
        check_adapter(request.adapter, session.adapters)
        return request

    def _refuse_own_tools(self) -> None:
        if _answering.get(None) is self:
            raise UsageError(
                "A tool can't use the conversation that is waiting for it. "
                "Pass a list of messages, or use session.conversation()."
            )

    def _build(
        self, messages: list[Message], request: Request, own: bool, last_task: str | None
    ) -> Prompt:
        task = request.task or self._session.task
        return self._session.prompts.chat(messages, request, task, own, last_task)

    def _start(
        self,
        messages: list[Message],
        request: Request,
        build: Callable[[], Prompt],
        answer: Callable[[Prompt, Stream], Reply],
    ) -> Stream:
        """The prompt is built here, so that a bad request is refused at once. The answer gets a
        thread of its own, because tools may be slow, and may call the session."""
        session = self._session
        building, held = session.prompts.cost(messages, request)
        session.admit(building + held)
        try:
            prompt = build()
        except BaseException:
            session.release(building + held)
            raise
        session.release(building)
        stream = session.open_stream(prompt)

        def run() -> None:
            try:
                with translated():
                    result: Chunk | BaseException = Chunk(reply=answer(prompt, stream))
            except BaseException as error:
                result = error
            self._session.release(held)
            stream.put(result)

        threading.Thread(target=run, name="mep-reply", daemon=True).start()
        return stream

    def _loop(
        self, messages: list[Message], prompt: Prompt, request: Request, stream: Stream, own: bool
    ) -> Reply:
        functions = {name: t for name, t in zip(request.names, request.tools) if callable(t)}
        messages, added, calls, dropped = list(messages), list[Message](), [], 0
        for remaining in range(request.max_tool_rounds, -1, -1):
            if prompt.dropped:
                first = next(i for i, m in enumerate(messages) if m["role"] == "user")
                del messages[first : first + prompt.dropped]
                dropped += prompt.dropped
                report.warn(
                    f"The context is full, so the oldest {prompt.dropped} messages are dropped."
                )
            reply = self._session.generate(prompt, request, stream)
            calls += reply.tool_calls
            new = [_assistant_message(reply)]
            # A call of a tool that was given as a schema is the caller's to run.
            ours = not {c.name for c in reply.tool_calls} & ({*request.names} - functions.keys())
            again = bool(remaining and functions and ours and reply.finish_reason == "tool_calls")
            if again:
                for call in reply.tool_calls:
                    call.result = tools.run(functions, call.name, call.arguments)
                    result = {"tool_call_id": call.id, "name": call.name, "content": call.result}
                    new += check_messages([{"role": "tool", **result}])
            messages, added = messages + new, added + new
            # Kept round by round, so that a tool's effect is never forgotten after an error.
            if own and (reply.tokens or len(added) > 1):
                self.messages, self._last_task = messages, prompt.task
                self._tokens = prompt.tokens + reply.tokens
            if not again:
                break
            if request.must_call:
                request = replace(request, tool_choice="auto")
            prompt = self._build(messages, request, own, prompt.task)
        return replace(reply, tool_calls=calls, messages=added, dropped_messages=dropped)


def _cancel_once_started(starting: "asyncio.Future[Stream]") -> None:
    if not starting.cancelled() and not starting.exception():
        starting.result().cancel()


def _assistant_message(reply: Reply) -> Message:
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [call_entry(c.id, c.name, c.arguments) for c in reply.tool_calls]
    return message
