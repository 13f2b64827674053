"""What each API's adapter provides, and the helpers that they share."""

import json
from collections.abc import Iterator
from typing import Any, TypeVar

from ..agent.replies import Chunk, Reply
from ..agent.session import Session
from ..agent.stream import Stream
from ..errors import UsageError
from .guard import Refusal

Body = dict[str, Any]
T = TypeVar("T")
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "task")
_KINDS = {str: "string", list: "list", dict: "object", bool: "boolean", int: "whole number"}


class Exchange:
    """One request. It turns the body into a Stream, and the Stream into the API's shapes."""

    keep_alive = ": keep-alive\n\n"

    def __init__(self, body: Body, model: str):
        self.body, self.model = body, model
        self.streamed = optional(body, "stream", bool) or False

    def start(self, session: Session) -> Stream:
        raise NotImplementedError

    def whole(self, reply: Reply) -> Body:
        raise NotImplementedError

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield from ()

    def events(self, chunk: Chunk) -> Iterator[str]:
        raise NotImplementedError

    @staticmethod
    def error(refusal: Refusal) -> Body:
        raise NotImplementedError

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal))

    def sampling(self, *more: str) -> Body:
        given = {name: self.body.get(name) for name in (*SAMPLING, *more)}
        return given | ({"temperature": 1.0} if given["temperature"] is None else {})


def event(data: Body, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def optional(body: Any, name: str, kind: type[T]) -> T | None:
    if not isinstance(body, dict):
        raise UsageError(f"Expected an object with `{name}`.")
    value = body.get(name)
    if value is not None and type(value) is not kind:
        raise UsageError(f"`{name}` must be a {_KINDS[kind]}.")
    return value


def required(body: Any, name: str, kind: type[T]) -> T:
    value = optional(body, name, kind)
    if value is None:
        raise UsageError(f"`{name}` is required.")
    return value
