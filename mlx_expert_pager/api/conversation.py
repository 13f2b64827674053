"""A conversation, and the ways to ask for its next reply."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from ..chat.messages import Message, are_results, check_messages, storable
from ..chat.replies import Reply
from ..errors import UsageError
from .calls import inside_a_tool_of
from .stream import Stream
from .turn import History, Raw, Turn

if TYPE_CHECKING:
    from .session import Session

T = TypeVar("T")
Input = str | list[Message]


class Conversation:
    """A string continues it, and so do the results of its last calls. Any other list of messages is
    a whole conversation, and leaves this one alone.

    Turns are taken in the order in which they were asked for, and any thread may ask.
    """

    def __init__(self, session: "Session | None", system: str | None = None):
        # None for a Session itself: a cycle would delay its closing when it is dropped.
        self._parent, self._history = session, History()
        if system is not None:
            self.messages = check_messages([{"role": "system", "content": system}])

    @property
    def _session(self) -> "Session":
        return self._parent or cast("Session", self)

    @property
    def messages(self) -> list[Message]:
        return self._history.messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self._history.messages = messages

    @overload
    def chat(self, prompt: Input, *, schema: type[T], **options: Any) -> Reply[T]: ...
    @overload
    def chat(self, prompt: Input, **options: Any) -> Reply[Any]: ...
    def chat(self, prompt: Input, **options: Any) -> Reply[Any]:
        return self.stream(prompt, **options).result()

    @overload
    async def achat(self, prompt: Input, *, schema: type[T], **options: Any) -> Reply[T]: ...
    @overload
    async def achat(self, prompt: Input, **options: Any) -> Reply[Any]: ...
    async def achat(self, prompt: Input, **options: Any) -> Reply[Any]:
        """Nothing of it blocks the caller's loop, on which its async tools run."""
        stream = self._turn(prompt, options).start()
        async with aclosing(stream.chunks()) as chunks:
            async for _ in chunks:
                pass
        return stream.result()

    @overload
    def stream(self, prompt: Input, *, schema: type[T], **options: Any) -> Stream[T]: ...
    @overload
    def stream(self, prompt: Input, **options: Any) -> Stream[Any]: ...
    def stream(self, prompt: Input, **options: Any) -> Stream[Any]:
        """A bad request is refused here, before the stream is read."""
        turn = self._turn(prompt, options)
        turn.prepare()
        return turn.start()

    def complete(self, text: str | Sequence[int], **options: Any) -> Stream[Any]:
        """Continue a text or its token ids as they are, with no chat template."""
        prompts = self._session.prompts
        if not isinstance(text, str):
            text = prompts.check_ids(text, "A prompt that is not a string")
        size = text if isinstance(text, str) else " " * len(text)
        return self._continue(size, options, partial(prompts.completion, text))

    def reset(self) -> None:
        """Forget everything but the system prompt."""

        def forget(history: History) -> None:
            history.messages = [m for m in history.messages[:1] if m["role"] == "system"]
            history.tokens, history.task, history.tool_options = [], None, {}

        self._between_turns(forget)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The messages and their KV cache, for `Session.resume`."""
        messages, tokens = self._between_turns(lambda history: (history.messages, history.tokens))
        self._session.engine.save(Path(path).expanduser(), storable(messages), tokens)

    def _turn(self, prompt: Input, options: dict[str, Any]) -> Turn:
        continues = isinstance(prompt, str) or are_results(prompt, self.messages)
        if continues:
            self._refuse_own_tools()
        return Turn(self._session, self._history if continues else None, prompt, options)

    def _continue(self, text: Input, options: dict[str, Any], build: Raw) -> Stream[Any]:
        """With the prompt that `build` makes. `text` is of its size, for the memory it takes."""
        if options.get("images"):
            raise UsageError("A picture needs the chat template. Use chat or stream.")
        turn = Turn(self._session, None, text, options, build)
        turn.prepare()
        return turn.start()

    def _between_turns(self, work: Callable[[History], T]) -> T:
        """After the turns that were asked for before."""
        self._refuse_own_tools()
        history = self._history

        async def in_turn() -> T:
            await asyncio.sleep(0)  # As a turn does before it joins the line.
            history.waiting += 1
            async with history.lock:
                history.waiting -= 1
                return work(history)

        return self._session.start(in_turn()).result()

    def _refuse_own_tools(self) -> None:
        if inside_a_tool_of(self._history):
            raise UsageError(
                "A tool can't use the conversation that is waiting for it. "
                "Pass a list of messages, or use session.conversation()."
            )
