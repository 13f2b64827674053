"""What each API's adapter provides."""

import base64
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shard_tools import report

from ...api.session import Session
from ...api.stream import Stream
from ...chat.messages import Message
from ...chat.replies import Chunk, Reply
from ...chat.schemas import Json
from ...errors import UsageError
from ..guard import Refusal
from .bodies import Body
from .store import ResponseStore

_SEAL = "mep1:"


@dataclass(frozen=True)
class Site:
    """What all of a server's requests share."""

    session: Session
    defaults: Json  # Request options, for what a request leaves unsaid.
    store: ResponseStore


class Adapter:
    """One request. It turns the body into a Stream, and the Stream into the API's shapes.

    `start`, `count_tokens` and `finish` run on a worker thread, and the rest on the event loop.
    """

    keep_alive = ": keep-alive\n\n"
    body: Body

    def __init__(self, body: Json, site: Site):
        self.site, self.body = site, self.parse(body)
        named = self.body.model if self.body.model in site.session.adapters else None
        self.adapter = self.body.adapter or named
        self.model, self.streamed = self.adapter or site.session.name, bool(self.body.stream)

    def parse(self, body: Json) -> Body:
        raise NotImplementedError

    def conversation(self) -> tuple[list[Message], Json]:
        """The messages, and the options of a Session's request."""
        raise NotImplementedError

    def start(self) -> Stream:
        messages, options = self.conversation()
        return self.site.session.stream(messages, **self.with_defaults(options))

    def count_tokens(self) -> int:
        messages, options = self.conversation()
        return self.site.session.count_tokens(messages, **self.with_defaults(options))

    def with_defaults(self, options: Json) -> Json:
        given = self.body.options() | options | {"adapter": self.adapter}
        given = {name: value for name, value in given.items() if value is not None}
        if type(given.get("max_tokens")) is int and given["max_tokens"] == 0:
            given |= {"max_tokens": None, "prefill_only": True}
        # So that the server's default for one of these can't contradict the request's other.
        if "reasoning_effort" in given:
            given.setdefault("thinking", None)
        elif given.get("thinking") is False:
            given["reasoning_effort"] = None
        return self.site.defaults | given

    def finish(self, reply: Reply) -> None:
        """Before the reply's end is sent."""

    def response(self, reply: Reply) -> Json:
        """For a request that is not streamed."""
        raise NotImplementedError

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield from ()

    def events(self, chunk: Chunk) -> Iterator[str]:
        raise NotImplementedError

    def streams_refusal(self, refusal: Refusal) -> bool:
        """Whether the API sends it as an event, though it comes before the reply."""
        return False

    @staticmethod
    def error(refusal: Refusal) -> Json:
        raise NotImplementedError

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal))


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def without_hosted(tools: list[Any], is_hosted: Callable[[str], bool]) -> list[Any]:
    """Clients offer the tools that their maker's servers run, such as web search, unasked."""
    kept = []
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if isinstance(kind, str) and is_hosted(kind):
            report.inform(
                f"The tool {kind!r:.60} is left out: only its maker's servers can run it."
            )
        else:
            kept.append(tool)
    return kept


def sealed(reasoning: str) -> str:
    """For the opaque fields in which clients carry reasoning back. It is encoded, and no secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(token: str | None) -> str:
    """Empty for another server's."""
    if not token or not token.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(token.removeprefix(_SEAL)).decode()
    except ValueError:
        raise UsageError("A piece of reasoning came back damaged. Leave it out.") from None
