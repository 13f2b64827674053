"""What a parser finds: reasoning, text and calls, as chunks and as a whole."""

import json
import uuid

from ..replies import CallDelta, Chunk, ToolCall

# A call is announced once it is whole or its arguments are this long. So one that turns out to be
# malformed has seldom reached a client, and a long one still streams.
ANNOUNCED_AT = 80


class Finished(Exception):
    """The reply ends here, whatever the model would write next."""


class Events:
    """Owns one reply's parts. One thread uses it."""

    def __init__(self, most_calls: int | None = None):
        self.text = self.reasoning = ""
        self.calls: list[ToolCall] = []
        self._most_calls, self._chunks = most_calls, list[Chunk]()
        self.at_break = False  # What comes next starts a paragraph.
        self._call, self._announced, self._index = ToolCall("", "", {}), False, -1

    def take(self) -> list[Chunk]:
        chunks, self._chunks = self._chunks, []
        return chunks

    def paragraph(self) -> None:
        self.at_break = True

    def say(self, piece: str) -> None:
        self.text += (piece := self._apart(self.text, piece))
        self._chunks.append(Chunk(text=piece))

    def think(self, piece: str) -> None:
        self.reasoning += (piece := self._apart(self.reasoning, piece))
        self._chunks.append(Chunk(reasoning=piece))

    def open_call(self, name: str, id: str | None = None) -> None:
        """One that is never closed is not among `calls`."""
        if self._most_calls == 0:
            raise Finished
        self._call = ToolCall(id or f"call_{uuid.uuid4().hex[:24]}", name, {})
        self._announced = False

    def add_arguments(self, piece: str) -> None:
        self._call.arguments_json += piece
        if piece and len(self._call.arguments_json) >= ANNOUNCED_AT:
            self._announce(piece, False)

    def close_call(self) -> None:
        self._call.arguments = json.loads(self._call.arguments_json)
        self.calls.append(self._call)
        self._announce("", True)
        if len(self.calls) == self._most_calls:
            raise Finished

    def add_call(self, name: str, arguments: str, id: str | None = None) -> None:
        self.open_call(name, id)
        self.add_arguments(arguments)
        self.close_call()

    def _announce(self, piece: str, last: bool) -> None:
        call, first, self._announced = self._call, not self._announced, True
        self._index += first
        piece = call.arguments_json if first else piece
        if self._chunks and (before := self._chunks[-1].call) and not first:
            piece, first = before.arguments + piece, before.first
            self._chunks.pop()
        delta = CallDelta(self._index, call.id, call.name, piece, first, last)
        self._chunks.append(Chunk(call=delta))

    def _apart(self, before: str, piece: str) -> str:
        apart, self.at_break = self.at_break and before, False
        return f"\n\n{piece}" if apart else piece
