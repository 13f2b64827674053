"""What a Session returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from ..counters import Stats
from ..errors import AnswerError, Cancelled
from .typed import AnswerFormat

T = TypeVar("T")
_NO_ANSWER = {
    "length": "The answer was cut short by max_tokens or by the context. Allow it more tokens.",
    "cancelled": "The reply was cancelled before its answer was whole.",
    "tool_calls": "The reply ended in a call, and has no answer yet. Send back the call's result.",
}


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


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """The model's own log probability of a token, before temperature, penalties and schemas."""

    token: int
    bytes: bytes  # A token may be only a part of a character.
    logprob: float | None = None  # None for the first token of a text, which nothing predicts.
    top: tuple["TokenLogprob", ...] = ()  # The likeliest tokens in its place, the best first.

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


class Score(float):
    """A continuation's log probability, which is the sum over its `tokens`."""

    tokens: list[TokenLogprob]

    @classmethod
    def of(cls, reply: "Reply[Any]") -> "Score":
        if reply.finish_reason == "cancelled":
            raise Cancelled("The scoring was cancelled.")
        score = cls(sum(token.logprob or 0.0 for token in reply.prompt_logprobs))
        score.tokens = reply.prompt_logprobs
        return score

    @property
    def is_greedy(self) -> bool:
        """Whether each token was the likeliest."""
        return all(token.logprob == token.top[0].logprob for token in self.tokens)


@dataclass
class Reply(Generic[T]):
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]
    finish_reason: str  # "stop", "length", "tool_calls" or "cancelled".
    stop_sequence: str | None
    stats: ReplyStats
    dropped_messages: int = 0  # The oldest, left out so that the rest fit the context.
    messages: list[dict[str, Any]] = field(default_factory=list)  # What it adds to a conversation.
    logprobs: list[TokenLogprob] = field(default_factory=list)  # One for each of `tokens`.
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    answer_format: AnswerFormat | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    @cached_property
    def parsed(self) -> T:
        """The answer, checked against its `schema`. Raises AnswerError if it is cut or broken."""
        if self.answer_format is None:
            raise AnswerError("No schema was given, so there is nothing to parse. Pass schema=.")
        if self.finish_reason in _NO_ANSWER:
            raise AnswerError(_NO_ANSWER[self.finish_reason])
        return self.answer_format.parse(self.text)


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
    """A piece of a reply: of its text, its reasoning or a call, or a call that has been run. The
    last has the whole `reply`."""

    text: str = ""
    reasoning: str = ""
    reply: Reply[Any] | None = None
    call: CallDelta | None = None
    tool_result: ToolCall | None = None
    logprobs: tuple[TokenLogprob, ...] = ()  # Of the tokens since the last chunk that had any.
    prompt_logprobs: tuple[TokenLogprob, ...] = ()
