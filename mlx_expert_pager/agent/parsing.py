"""Sorting generated text into answer, reasoning and tool calls as it arrives."""

import json
from typing import Any

from .dialect import Dialect, as_calls
from .replies import Chunk, ToolCall
from .request import Request

TEXT, REASONING, CALL, FORCED_CALL = range(4)


class Parser:
    """Text that may be the start of a marker is held back until it turns out not to be."""

    def __init__(self, dialect: Dialect, request: Request, state: int, raw: bool = False):
        self._dialect, self._request, self._state = dialect, request, state
        self.text = self.reasoning = self._held = self._call = self._opener = ""
        self.calls: list[ToolCall] = []
        self.stopped_by: str | None = None
        self._fresh = False  # Whitespace that only separates the parts is dropped.
        d = dialect
        exits: dict[str | None, int | None] = {}
        if not raw and request.schema is None:
            exits = {d.think_start: REASONING, **dict.fromkeys(d.noise, TEXT)}
            if request.tools and request.tool_choice != "none":
                exits.update(dict.fromkeys(d.call_starts, CALL))
        exits.update(dict.fromkeys(request.stop))
        tables: list[dict[Any, int | None]] = [exits, {d.think_end: TEXT}, {d.call_end: TEXT}, {}]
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
        if self._state in (CALL, FORCED_CALL):
            self._call += part
            return
        part = part.lstrip() if self._fresh else part
        self._fresh &= not part
        if self._state == TEXT:
            self.text += part
        else:
            self.reasoning += part

    def _leave(self, marker: str) -> None:
        call, self._call = self._call, ""
        if self._state == CALL:
            calls, call = self._dialect.parse_calls(call, self._request), self._opener + call
        elif self._state == FORCED_CALL:
            try:
                calls = as_calls(json.loads(call), self._request.names)
            except ValueError:
                calls = None
        else:
            return
        self._state = TEXT
        self.calls += calls or []
        if not calls:
            self.text += call + marker


def _overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins `marker`."""
    longest = min(len(text), len(marker) - 1)
    return next((n for n in range(longest, 0, -1) if text.endswith(marker[:n])), 0)
