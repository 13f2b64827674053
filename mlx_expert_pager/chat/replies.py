"""What a Session returns."""

from dataclasses import dataclass, field
from typing import Any

from ..counters import Stats


@dataclass(frozen=True)
class ReplyStats(Stats):
    """The counters are this reply's own."""

    prompt_tokens: int
    task: str
    cached_tokens: int = 0
    generated_tokens: int = 0
    accepted_draft_tokens: int = 0
    prefill_tps: float = 0.0
    decode_tps: float = 0.0


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    result: str | None = None  # Set once the Session has run it.


@dataclass
class Reply:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]
    finish_reason: str  # "stop", "length", "tool_calls" or "cancelled".
    stop_sequence: str | None
    stats: ReplyStats
    dropped_messages: int = 0  # The oldest, left out so that the rest fit the context.
    messages: list[dict[str, Any]] = field(default_factory=list)  # What it adds to a conversation.

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Chunk:
    """A piece of a reply. The last one carries the whole `reply`."""

    text: str = ""
    reasoning: str = ""
    reply: Reply | None = None
