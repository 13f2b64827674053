"""A conversation, and the ways to ask for its next reply."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from ..chat.messages import Message, are_results, check_messages, storable
from ..chat.replies import Reply
from ..errors import UsageError
from .calls import inside_a_tool_of
from .loop import caller_is_async
from .stream import Stream
from .turn import History, Turn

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
        return await self.stream(prompt, **options).aresult()

    @overload
    def stream(self, prompt: Input, *, schema: type[T], **options: Any) -> Stream[T]: ...
    @overload
    def stream(self, prompt: Input, **options: Any) -> Stream[Any]: ...
    def stream(self, prompt: Input, **options: Any) -> Stream[Any]:
        """A bad request is refused here. In an async function, where building the prompt would
        block the loop, it is refused when the stream is read."""
        continues = isinstance(prompt, str) or are_results(prompt, self.messages)
        if continues:
            self._refuse_own_tools()
        turn = Turn(self._session, self._history if continues else None, prompt, options)
        return turn.start(prepared=not caller_is_async())

    def complete(self, text: str | Sequence[int], **options: Any) -> Stream[Any]:
        """Continue a text or its token ids as they are, with no chat template."""
        prompts = self._session.prompts
        if not isinstance(text, str):
            text = prompts.check_ids(text, "A prompt that is not a string")
        size = text if isinstance(text, str) else " " * len(text)
        turn = Turn(self._session, None, size, options, partial(prompts.completion, text))
        return turn.start(prepared=not caller_is_async())

    def reset(self) -> None:
        """Forget everything but the system prompt. Turns under way go on, and are forgotten."""
        self._history = History([m for m in self.messages[:1] if m["role"] == "system"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """The messages and their KV cache, for `Session.resume`. It waits for turns under way."""
        self._refuse_own_tools()
        engine = self._session.engine
        with self._history.loops.blocking():
            messages, tokens = self._session.start(self._history.settled()).result()
        engine.save(Path(path).expanduser(), storable(messages), tokens)

    def _refuse_own_tools(self) -> None:
        if inside_a_tool_of(self._history):
            raise UsageError(
                "A tool can't use the conversation that is waiting for it. "
                "Pass a list of messages, or use session.conversation()."
            )
