"""Sorting generated text into answer, reasoning and tool calls as it arrives."""

import json
from enum import IntEnum
from typing import Any

from .replies import Chunk, ToolCall
from .request import Request
from .template import ChatTemplate, as_calls


class State(IntEnum):
    TEXT = 0
    REASONING = 1
    CALL = 2
    FORCED_CALL = 3  # The whole reply is one call, in plain JSON.


class Parser:
    """Text that may be the start of a marker is held back until it turns out not to be."""

    def __init__(self, template: ChatTemplate, request: Request, state: State, raw: bool = False):
        self._template, self._request, self._state = template, request, state
        self.text = self.reasoning = self._held = self._call = self._opener = ""
        self.calls: list[ToolCall] = []
        self.stopped_by: str | None = None
        self._fresh = False  # Whitespace that only separates the parts is dropped.
        exits: dict[str | None, State | None] = {}
        if not raw and request.schema is None:
            exits = {
                template.think_start: State.REASONING,
                **dict.fromkeys(template.noise, State.TEXT),
            }
            if request.tools and request.tool_choice != "none":
                exits.update(dict.fromkeys(template.call_starts, State.CALL))
        exits.update(dict.fromkeys(request.stop))
        tables: list[dict[Any, State | None]] = [
            exits,
            {template.think_end: State.TEXT},
            {template.call_end: State.TEXT},
            {},
        ]
        self._exits = [{marker: to for marker, to in t.items() if marker} for t in tables]

    def feed(self, piece: str, last: bool = False) -> Chunk:
        text, reasoning = len(self.text), len(self.reasoning)
        self._held += piece
        while self.stopped_by is None:
            exits = self._exits[self._state]
            found = [(self._held.find(marker), -len(marker), marker) for marker in exits]
            at, _, marker = min((hit for hit in found if hit[0] >= 0), default=(0, 0, ""))
            if not marker:
                keep = 0 if last else max((_overlap(self._held, m) for m in exits), default=0)
                self._take(len(self._held) - keep)
                break
            self._take(at)
            self._held = self._held[len(marker) :]
            self._leave(marker)
            if (state := exits[marker]) is None:
                self.stopped_by = marker
            else:
                self._state, self._fresh, self._opener = state, True, marker
        if last:
            self._leave("")
        return Chunk(self.text[text:], self.reasoning[reasoning:])

    def _take(self, count: int) -> None:
        part, self._held = self._held[:count], self._held[count:]
        if self._state in (State.CALL, State.FORCED_CALL):
            self._call += part
            return
        part = part.lstrip() if self._fresh else part
        self._fresh &= not part
        if self._state == State.TEXT:
            self.text += part
        else:
            self.reasoning += part

    def _leave(self, marker: str) -> None:
        call, self._call = self._call, ""
        if self._state == State.CALL:
            calls, call = self._template.parse_calls(call, self._request), self._opener + call
        elif self._state == State.FORCED_CALL:
            try:
                calls = as_calls(json.loads(call), self._request.names)
            except ValueError:
                calls = None
        else:
            return
        self._state = State.TEXT
        self.calls += calls or []
        if not calls:
            self.text += call + marker


def _overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins `marker`."""
    longest = min(len(text), len(marker) - 1)
    return next((n for n in range(longest, 0, -1) if text.endswith(marker[:n])), 0)
