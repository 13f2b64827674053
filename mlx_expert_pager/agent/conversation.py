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

from ..errors import UsageError, translated
from . import saving, tools
from .engine import Prompt
from .replies import Chunk, Reply
from .request import Message, Request, check_messages
from .stream import Stream

if TYPE_CHECKING:
    from .session import Session

Input = str | list[Message]
_answering: ContextVar["Conversation"] = ContextVar("answering")


class Conversation:
    """A string continues it. A list of messages is a whole conversation, and leaves it alone."""

    def __init__(self, session: "Session", system: str | None = None):
        self._session = session
        self.messages: list[Message] = []
        if system is not None:
            self.messages = check_messages([{"role": "system", "content": system}])
        self._task: str | None = None
        self._tokens: list[int] = []
        self._turn = threading.Lock()

    def chat(self, prompt: Input, **options: Any) -> Reply:
        return self.stream(prompt, **options).result()

    async def achat(self, prompt: Input, **options: Any) -> Reply:
        starting = asyncio.ensure_future(asyncio.to_thread(self.stream, prompt, **options))
        try:
            stream = await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(_cancel_once_started)
            raise
        async for _ in stream:
            pass
        return stream.result()

    def stream(self, prompt: Input, **options: Any) -> Stream:
        request, own = Request.of(**options), isinstance(prompt, str)
        if own:
            self._refuse_own_tools()
        given = check_messages([{"role": "user", "content": prompt}] if own else prompt)
        # Checked here, so that a bad request is refused at once and not when its turn comes.
        seen, task = (self.messages + given, self._task) if own else (given, None)
        first = self._session.engine.prepare(seen, request, own, task)

        def converse(stream: Stream) -> Reply:
            if not own:
                return self._loop(given, first, request, stream, own)
            with self._turn:
                _answering.set(self)
                messages, prepared = self.messages + given, first
                if (messages, self._task) != (seen, task):  # Another turn came in between.
                    prepared = self._session.engine.prepare(messages, request, own, self._task)
                return self._loop(messages, prepared, request, stream, own)

        return self._start(first, converse)

    def complete(self, text: str, **options: Any) -> Stream:
        """Continue `text` as it is, with no chat template."""
        request = Request.of(**options)
        text = check_messages([{"role": "user", "content": text}])[0]["content"]
        prompt = self._session.engine.prepare(text, request, False, None)
        return self._start(prompt, lambda stream: self._session.generate(prompt, request, stream))

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self._refuse_own_tools()
        with self._turn:
            self.messages = [m for m in self.messages[:1] if m["role"] == "system"]
            self._task, self._tokens = None, []

    def save(self, path: str | os.PathLike[str]) -> None:
        """The messages and their KV cache, for `Session.resume`."""
        self._refuse_own_tools()
        engine = self._session.engine

        def write() -> None:
            tokens, caches = [*self._tokens, -1], engine.decoder.shelf.caches
            best = max(caches, key=lambda cache: cache.reusable(tokens), default=None)
            # Another conversation's cache may share the start of ours, and must not be saved.
            ours = best and self._tokens and best.tokens == self._tokens[: len(best.tokens)]
            state = best.export() if best and ours else None
            saving.save(Path(path).expanduser(), self.messages, engine.identity, state)

        with self._turn:
            self._session.run(write)

    def _refuse_own_tools(self) -> None:
        if _answering.get(None) is self:
            raise UsageError(
                "A tool can't use the conversation that is waiting for it. "
                "Pass a list of messages, or use session.conversation()."
            )

    def _start(self, prompt: Prompt, work: Callable[[Stream], Reply]) -> Stream:
        """Tools run on a thread of their own: they may be slow, and may call the session."""
        stream = self._session.open_stream(prompt)

        def run() -> None:
            try:
                with translated():
                    stream.put(Chunk(reply=work(stream)))
            except BaseException as error:
                stream.put(error)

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
                report.note(
                    f"The context is full, so the oldest {prompt.dropped} messages are dropped."
                )
            reply = self._session.generate(prompt, request, stream)
            calls += reply.tool_calls
            new = [_assistant_message(reply)]
            again = remaining and reply.finish_reason == "tool_calls"
            if again := again and all(call.name in functions for call in reply.tool_calls):
                for call in reply.tool_calls:
                    call.result = tools.run(functions[call.name], call.arguments)
                    result = {"tool_call_id": call.id, "name": call.name, "content": call.result}
                    new += check_messages([{"role": "tool", **result}])
            messages, added = messages + new, added + new
            # Kept round by round, so that a tool's effect is never forgotten after an error.
            if own and (reply.tokens or len(added) > 1):
                self.messages, self._task = messages, prompt.task
                self._tokens = prompt.tokens + reply.tokens
            if not again:
                break
            if request.tool_choice not in ("auto", "none"):
                request = replace(request, tool_choice="auto")
            prompt = self._session.engine.prepare(messages, request, own, prompt.task)
        return replace(reply, tool_calls=calls, messages=added, dropped_messages=dropped)


def _cancel_once_started(starting: "asyncio.Future[Stream]") -> None:
    if not starting.cancelled() and not starting.exception():
        starting.result().cancel()


def _assistant_message(reply: Reply) -> Message:
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in reply.tool_calls
        ]
    return message
