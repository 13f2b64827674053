"""From messages to a prompt that fits the context."""

import bisect
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import ContextError, UsageError
from ..placement.classifier import classify
from . import grammar
from .parser import State
from .request import Message, Request
from .template import ChatTemplate

# With Granite's tokenizer the peaks were 325 bytes, and 348 for a schema of 3,000 enums.
TOKENIZER_BYTES = 600  # For each token.
SCHEMA_BYTES = 400  # For each character of a schema, compiled and then followed.


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    task: str
    grammar: str | None = None
    state: State = State.TEXT  # What the reply starts as.
    raw: bool = False  # No template made it, so the reply has no markup to parse.
    prefilled: bool = False  # It ends in the first words of the answer.
    marks: list[int] = field(
        default_factory=list
    )  # Where a later prompt is likely to part from it.
    dropped: int = 0  # Old messages that were left out.

    @property
    def continues(self) -> bool:
        """Whether the reply goes on from text that the caller gave."""
        return self.raw or self.prefilled


def shared_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(np.not_equal(a[:length], b[:length]))
    return int(differing[0]) if len(differing) else length


class PromptBuilder:
    """It runs on the caller's thread, so that a bad request is refused without waiting its turn."""

    def __init__(self, template: ChatTemplate, context: int, needs_marks: bool):
        self._template, self._context, self._needs_marks = template, context, needs_marks

    def cost(self, messages: list[Message], request: Request) -> tuple[int, int]:
        """Bytes that building takes for a moment, and that the request holds until it ends."""
        tools, schema = _size(request.schemas), _size(grammar.schema_for(request))
        length = sum(len(message["content"]) + 16 for message in messages) + tools
        tokens = min(length, self._context)
        # The rendered text is joined, cleaned and cut, at up to four bytes a character.
        return TOKENIZER_BYTES * tokens + 12 * length, 40 * tokens + SCHEMA_BYTES * schema

    def completion(self, text: str, request: Request, task: str | None) -> Prompt:
        compiled = self._grammar(request)
        self._check_length(self._template.overflow(text, self._context), "At least ")
        if not (tokens := self._template.encode(text, special=True)):
            raise UsageError("The prompt is empty. Write something to continue.")
        self._check_length(len(tokens))
        return Prompt(tokens, task or classify(text), compiled, raw=True)

    def chat(
        self,
        messages: list[Message],
        request: Request,
        task: str | None,
        may_drop: bool = False,
        previous_task: str | None = None,
    ) -> Prompt:
        template, compiled, kept = self._template, self._grammar(request), messages
        text, tokens, length = self._render(messages, request)
        room = min(request.max_tokens or self._context, self._context // 4)
        if may_drop and length > self._context - room:
            kept = self._latest_turns(messages, request)
            text, tokens, length = self._render(kept, request)
        self._check_length(length, "" if tokens else "At least ")
        state = State.REASONING if template.thinks_at_start(text) else State.TEXT
        if state is State.REASONING and compiled:
            tokens, state = tokens + template.encode(f"\n{template.think_end}\n\n"), State.TEXT
            self._check_length(len(tokens))
        asked = next((m["content"] for m in reversed(kept) if m["role"] == "user"), "")
        begun = kept[-1]["role"] == "assistant" and bool(kept[-1]["content"])
        return Prompt(
            tokens,
            task or ("tools" if compiled else classify(asked, previous_task)),
            compiled,
            state if request.tool_choice in ("auto", "none") else State.FORCED_CALL,
            prefilled=request.continue_last and begun,
            marks=self._marks(kept, request, tokens) if self._needs_marks else [],
            dropped=len(messages) - len(kept),
        )

    def count(self, messages: list[Message], request: Request) -> int:
        text, tokens, _ = self._render(messages, request)
        return len(tokens) or self._template.count(text)

    def _grammar(self, request: Request) -> str | None:
        schema = grammar.schema_for(request)
        return None if schema is None else grammar.compile_schema(schema)

    def _render(self, messages: list[Message], request: Request) -> tuple[str, list[int], int]:
        """The text, its tokens and their number. Far too long a text gets a lower bound only."""
        text = self._template.render(messages, request)
        enormous = self._template.overflow(text, self._context)
        tokens = [] if enormous else self._template.encode(text)
        return text, tokens, enormous or len(tokens)

    def _latest_turns(self, messages: list[Message], request: Request) -> list[Message]:
        """Those that fit half the context, or else the last. So many go because what is left has
        to be prefilled again."""
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if len(starts) < 2:
            return messages

        def since(start: int) -> list[Message]:
            return messages[: starts[0]] + messages[start:]

        def fits(start: int) -> bool:
            return self._render(since(start), request)[2] <= self._context // 2

        return since(starts[bisect.bisect_left(starts, True, 1, len(starts) - 1, key=fits)])

    def _check_length(self, tokens: int, about: str = "") -> None:
        if tokens >= self._context:
            raise ContextError(
                f"{about}{tokens} tokens of prompt leave no room for a reply in the context of "
                f"{self._context}. Shorten the prompt, or load the model with a larger --context."
            )

    def _marks(self, messages: list[Message], request: Request, tokens: list[int]) -> list[int]:
        """Where the system prompt ends, and where the last message starts and ends."""
        other = {"role": "user", "content": "\u2603"}  # Unlike the start of any real message.
        systems = next((i for i, m in enumerate(messages) if m["role"] != "system"), 0)
        marks = []
        for variant, reply in (
            ([*messages[:systems], other], True),
            ([*messages[:-1], other], True),
            (messages, False),
        ):
            try:
                text = self._template.render(variant, request, reply)
            except UsageError:
                continue
            marks.append(shared_length(tokens, self._template.encode(text)))
        return sorted(set(marks))


def _size(value: Any) -> int:
    try:
        return len(json.dumps(value, default=str)) if value else 0
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"The JSON schema can't be used: {error}") from error
