"""What each API's adapter provides."""

import json
from collections.abc import Iterator
from typing import Any

from ..api.session import Session
from ..api.stream import Stream
from ..chat.replies import Chunk, Reply
from .guard import Refusal

Json = dict[str, Any]


class Adapter:
    """One request. It turns the body into a Stream, and the Stream into the API's shapes.

    `start` runs on a worker thread, and the rest on the event loop.
    """

    keep_alive = ": keep-alive\n\n"
    streamed: bool

    def __init__(self, body: Json, model: str):
        self.model = model

    def start(self, session: Session) -> Stream:
        raise NotImplementedError

    def response(self, reply: Reply) -> Json:
        """For a request that is not streamed."""
        raise NotImplementedError

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield from ()

    def events(self, chunk: Chunk) -> Iterator[str]:
        raise NotImplementedError

    @staticmethod
    def error(refusal: Refusal) -> Json:
        raise NotImplementedError

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal))


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"
