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
    reasoning_tokens: int = 0  # Among those generated.


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    result: str | None = None  # Set once the Session has run it.
    # The same arguments as JSON, with numbers spelled as the model wrote them.
    arguments_json: str = field(default="", repr=False, compare=False)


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
class CallDelta:
    """A piece of a call. One whose `last` piece never comes was cut off or malformed."""

    index: int  # Among the reply's calls.
    id: str
    name: str
    arguments: str  # The pieces join into a JSON object.
    first: bool
    last: bool


@dataclass(frozen=True)
class Chunk:
    """A piece of a reply: of its text, its reasoning or a call. The last has the whole `reply`."""

    text: str = ""
    reasoning: str = ""
    reply: Reply | None = None
    call: CallDelta | None = None
