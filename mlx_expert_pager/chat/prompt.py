"""From messages to a prompt that fits the context."""

import bisect
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shard_tools import report

from ..errors import ContextError, PagerError, UsageError
from ..pictures import Placed, without_marks
from ..placement.classifier import GENERAL, classify
from . import grammar
from .formats.base import State
from .grammar import Grammar
from .messages import Message, first_turn, joined
from .pictures import Sight, pictures_in, showable, tokens_with
from .request import Request
from .template import ChatTemplate, continues

# With Granite's tokenizer the peaks were 325 bytes, and 348 for a schema of 3,000 enums.
TOKENIZER_BYTES = 600  # For each token.
SCHEMA_BYTES = 400  # For each character of a schema, compiled and then followed.
LOGPROB_BYTES = 300  # For each token that is scored, and each of its alternatives.
REPEATS = 3


class PromptTooLong(ContextError):
    def __init__(self, tokens: int, context: int, exact: bool = True):
        super().__init__(
            f"{'' if exact else 'At least '}{tokens} tokens of prompt leave no room for a reply in "
            f"the context of {context}. Shorten the prompt, or load the model with a larger "
            "--context."
        )
        self.tokens, self.context = tokens, context


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    task: str
    grammar: Grammar | None = None
    state: State = State.OPEN  # What the reply starts as.
    # Lengths at which a later prompt is likely to diverge, and so worth a checkpoint.
    marks: list[int] = field(default_factory=list)
    dropped: int = 0  # Old messages that were left out.
    begun: str = ""  # The start of the answer, where the prompt holds it.
    scored_from: int | None = None  # The first of its tokens whose log probability is wanted.
    pictures: list[Placed] = field(default_factory=list)

    @property
    def continues(self) -> bool:
        """Whether the reply goes on from text that the caller gave."""
        return self.state in (State.ANSWER, State.PLAIN)


def shared_length(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(np.not_equal(a[:length], b[:length]))
    return int(differing[0]) if len(differing) else length


class PromptBuilder:
    """It doesn't use the engine's thread, so a bad request is refused without waiting its turn."""

    def __init__(
        self, template: ChatTemplate, context: int, vocabulary: int, needs_marks: bool, sight: Sight
    ):
        self._template, self._context, self._needs_marks = template, context, needs_marks
        self._vocabulary, self._sight = vocabulary, sight

    @property
    def model_sampling(self) -> dict[str, Any]:
        return self._template.sampling

    @property
    def reasons(self) -> bool:
        return self._template.reasons

    def cost(self, messages: list[Message], request: Request) -> tuple[int, int]:
        """Bytes that building takes for a moment, and that the request holds until it ends."""
        tools, schema = _size(request.schemas), _size(grammar.enforced(request))
        length = tools + sum(
            len(m["content"])
            + len(m.get("reasoning_content", ""))
            + _size(m.get("tool_calls"))
            + 16
            for m in messages
        )
        tokens = min(length, self._context)
        # The rendered text is joined, cleaned and cut, at up to four bytes a character.
        building, held = TOKENIZER_BYTES * tokens + 12 * length, 40 * tokens + SCHEMA_BYTES * schema
        if (pictures := pictures_in(messages)) and not self._sight.problem:
            building += max(picture.checking_bytes for picture in pictures)
            held += 3 * 40 * sum(self._sight.place(p, 0).grid.tokens for p in pictures)
        scored = tokens if request.prompt_logprobs else 0
        if request.logprobs is not None and not request.prefill_only:
            scored += min(request.max_tokens or self._context, self._context)
        return building, held + LOGPROB_BYTES * scored * (1 + (request.logprobs or 0))

    def rough_count(self, messages: list[Message], request: Request, most: float = math.inf) -> int:
        """Without the template, and in pieces that take little memory. It stops past `most`."""
        calls = (json.dumps(m["tool_calls"]) for m in messages if "tool_calls" in m)
        total = 0
        for text in (*(m["content"] for m in messages), *calls, *map(json.dumps, request.listed)):
            if (total := total + self._template.count(text, most - total)) > most:
                break
        return total

    def check_rough_length(self, messages: list[Message], request: Request) -> None:
        """For a request that there is no memory to build."""
        if (length := self.rough_count(messages, request, 4 * self._context)) >= self._context:
            raise PromptTooLong(length, self._context, exact=False)

    def check_ids(self, ids: Any, what: str) -> list[int]:
        size = self._vocabulary
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(listed, (list, tuple)) or not all(
            type(token) is int and 0 <= token < size for token in listed
        ):
            raise UsageError(f"{what} takes token ids, which are from 0 to {size - 1}.")
        return list(listed)

    def completion(self, text: str | Sequence[int], request: Request, task: str | None) -> Prompt:
        compiled, tokens = grammar.for_answer(request), self._raw_tokens(text)
        if not tokens:
            raise UsageError("The prompt is empty. Write something to continue.")
        task = task or (classify(text) if isinstance(text, str) else GENERAL)
        return Prompt(tokens, task, compiled, State.PLAIN, scored_from=_scored_from(request))

    def scoring(
        self, context: str | list[Message], continuation: str, request: Request, task: str | None
    ) -> Prompt:
        """The two are tokenised as one text, as the model would have written them. A token that
        spans their border is the continuation's."""
        if isinstance(context, str):
            text = context
        else:  # It starts the answer, and not the reasoning that some templates open.
            messages = [*context, {"role": "assistant", "content": continuation}]
            text = self._template.render(messages, replace(request, continue_last=True))
            text = text.removesuffix(continuation)
        raw = isinstance(context, str)
        tokens = self._raw_tokens(text + continuation, special=raw)
        if not (start := shared_length(self._template.encode(text, raw), tokens)):
            raise UsageError("The context must hold a whole token, or nothing predicts the first.")
        task, marks = task or classify(text), [start - 1] if self._needs_marks else []
        return Prompt(tokens, task, state=State.PLAIN, marks=marks, scored_from=start)

    def _raw_tokens(self, text: str | Sequence[int], special: bool = True) -> list[int]:
        if not isinstance(text, str):
            tokens = list(text)
            self._check_length("", tokens, len(tokens))
            return tokens
        enormous = self._template.overflow(text, self._context)
        tokens = [] if enormous else self._template.encode(text, special)
        self._check_length(text, tokens, enormous or len(tokens))
        return tokens

    def chat(
        self,
        messages: list[Message],
        request: Request,
        task: str | None,
        may_drop: bool = False,
        previous_task: str | None = None,
    ) -> Prompt:
        messages = kept = self._with_schema(showable(messages, self._sight), request)
        template = self._template
        text, tokens, length = self._render(kept, request)
        room = min(request.max_tokens or self._context, self._context // 4)
        if may_drop and length > self._context - room:
            kept = self._latest_turns(kept, request)
            text, tokens, length = self._render(kept, request)
        self._check_length(text, tokens, length)
        if not tokens:
            raise PagerError(
                "The model's chat template gives an empty prompt. Put its own chat_template.jinja "
                "in its folder."
            )
        if request.unfinished:
            tokens = tokens[: self._settled_length(kept, request, tokens) + 1]
        state = template.state_after(text)
        last = kept[-1]
        if continues(kept, request) and (last["content"] or "reasoning_content" in last):
            state, compiled = State.ANSWER, grammar.for_answer(request, last["content"])
        else:
            free = state is State.REASONING or template.may_reason(text, request)
            start = state if free else State.ANSWER
            compiled = grammar.for_reply(
                _without_repeated_tools(kept, request), template.format, template.style, start
            )
        asked = next((m["content"] for m in reversed(kept) if m["role"] == "user"), "")
        return Prompt(
            tokens,
            task
            or (
                "tools" if request.structured else classify(without_marks(asked, ""), previous_task)
            ),
            compiled,
            state,
            marks=self._marks(kept, request, tokens) if self._needs_marks else [],
            dropped=len(messages) - len(kept),
            pictures=self._encode(text, kept)[1] if pictures_in(kept) else [],
            begun=last["content"] if continues(kept, request) else "",
            scored_from=_scored_from(request),
        )

    def count(self, messages: list[Message], request: Request) -> int:
        messages = self._with_schema(showable(messages, self._sight), request)
        text, tokens, _ = self._render(messages, request)
        return len(tokens) or self._template.count(text)

    def _with_schema(self, messages: list[Message], request: Request) -> list[Message]:
        """The model is shown the schema in the last question, so all before that is reused. With
        tools it goes in the system prompt: in the question it makes models answer at once."""
        if request.schema is None or request.must_call:
            return messages
        shape, most = json.dumps(request.schema, ensure_ascii=False), self._context // 4
        form = f"JSON that follows this schema:\n{shape}"
        if self._template.count(shape, most) > most:
            report.warn("The JSON schema is enforced, but too long to be shown to the model.")
            form = "JSON."
        if request.callable:
            note = f"Once you have what you need from the tools, give your final answer as {form}"
            at = first_turn(messages)
            return [*messages[:at], {"role": "system", "content": note}, *messages[at:]]
        at = _last_question(messages)
        told = messages[at] | {"content": joined(messages[at]["content"], f"Answer in {form}")}
        return [*messages[:at], told, *messages[at + 1 :]]

    def _render(self, messages: list[Message], request: Request) -> tuple[str, list[int], int]:
        """The text, its tokens and their number. Far too long a text gets a lower bound only."""
        text = self._template.render(messages, request)
        enormous = self._template.overflow(text, self._context)
        tokens = [] if enormous else self._encode(text, messages)[0]
        return text, tokens, enormous or len(tokens)

    def _encode(self, text: str, messages: list[Message]) -> tuple[list[int], list[Placed]]:
        return tokens_with(pictures_in(messages), text, self._template.encode, self._sight)

    def _latest_turns(self, messages: list[Message], request: Request) -> list[Message]:
        """The latest turns that fit half the context, or else the last one. Dropping any means
        prefilling the rest again, so many are dropped at once."""
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if len(starts) < 2:
            return messages

        def since(start: int) -> list[Message]:
            return messages[: starts[0]] + messages[start:]

        def fits(start: int) -> bool:
            return self._render(since(start), request)[2] <= self._context // 2

        return since(starts[bisect.bisect_left(starts, True, 1, len(starts) - 1, key=fits)])

    def _check_length(self, text: str, tokens: list[int], length: int) -> None:
        if length >= self._context:
            enough = 4 * self._context  # Agents shorten a history by how far over it is.
            length = len(tokens) or self._template.count(text, enough)
            raise PromptTooLong(length, self._context, bool(tokens) or length <= enough)

    def _settled_length(self, messages: list[Message], request: Request, tokens: list[int]) -> int:
        """How many of `tokens` stay the same if more words are added to the last message."""
        longer = messages[-1] | {"content": f"{messages[-1]['content']} \u2603".lstrip(" ")}
        length = shared_length(tokens, self._render([*messages[:-1], longer], request)[1])
        # A sliding window rounds a lone token differently, so these are read at least two at once.
        return length - length % 2 * self._needs_marks

    def _marks(self, messages: list[Message], request: Request, tokens: list[int]) -> list[int]:
        """Where the prompts that may come next diverge from this one. They are: a new conversation;
        the next round of calls, or this question edited; and the next question, after which most
        templates write the turn before it differently.
        """
        # A snowman, with which no real message starts.
        question, answer = ({"role": role, "content": "\u2603"} for role in ("user", "assistant"))
        asked, marks = _last_question(messages), set()
        in_round = any("tool_calls" in message for message in messages[asked:])
        for variant in (
            [*messages[: first_turn(messages)], question],
            [*messages, answer] if in_round else [*messages[:asked], question],
            [*messages, answer, question],
        ):
            try:
                text = self._template.render(variant, replace(request, continue_last=False))
            except UsageError:
                continue
            marks.add(shared_length(tokens, self._encode(text, variant)[0]))
        return sorted(mark for mark in marks if mark < len(tokens))


def _without_repeated_tools(messages: list[Message], request: Request) -> Request:
    """A small model that has its answer, but must call a tool, makes its last call for ever. So
    after the same round of calls and results so many times, it must choose another tool. That
    would also stop a model that is rightly polling, which is why it is opt-in."""
    if not (request.break_loops and request.tool_choice == "required"):
        return request
    rounds: list[tuple[list[Any], list[str]]] = []
    for message in messages[_last_question(messages) :]:
        if calls := message.get("tool_calls"):
            rounds.append(([call["function"] for call in calls], []))
        elif rounds and message["role"] == "tool":
            rounds[-1][1].append(message["content"])
    if not rounds or rounds[-REPEATS:] != rounds[-1:] * REPEATS:
        return request
    repeated = {function["name"] for function in rounds[-1][0]}
    others = [tool for tool, name in zip(request.tools, request.names) if name not in repeated]
    if others:
        report.inform(f"A forced call gave the same result {REPEATS} times, so another is forced.")
    return replace(request, tools=others or request.tools)


def _scored_from(request: Request) -> int | None:
    return 0 if request.prompt_logprobs else None


def _last_question(messages: list[Message]) -> int:
    return max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)


def _size(value: Any) -> int:
    try:
        return len(json.dumps(value, default=str)) if value else 0
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"The JSON schema can't be used: {error}") from error
