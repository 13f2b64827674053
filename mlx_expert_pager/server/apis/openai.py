"""OpenAI's chat completions, and what its other APIs share with them."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from ...chat.messages import Message, call_entry
from ...chat.replies import Chunk, Reply
from ...chat.schemas import Json
from ...chat.tools import schema_of
from ...errors import UsageError
from ..refusals import Refusal
from .bodies import ChatBody, OpenAiBody, ResponseFormat, ToolChoice
from .handler import MAX_REPLIES, ApiHandler, Caller, event, score_entry

_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Choices(ApiHandler):
    """An answer that is a list of choices: `n` for each of its prompts."""

    prefix: str
    kind: str
    chunk_kind: str
    body: OpenAiBody

    def __init__(self, body: Json, caller: Caller):
        super().__init__(body, caller)
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self.n = 1 if self.body.n is None else self.body.n
        if not 1 <= self.n <= MAX_REPLIES:
            raise UsageError(f"`n` must be from 1 to {MAX_REPLIES}.")

    def whole(self, index: int, reply: Reply) -> Json:
        """The fields of one choice, for a request that is not streamed."""
        raise NotImplementedError

    def parts(self, index: int, chunk: Chunk) -> Iterator[tuple[Json, Reply | None]]:
        """The fields of each event that a chunk makes, with the reply if the event ends it."""
        raise NotImplementedError

    def limits(self) -> Json:
        body = self.body
        newer = body.max_completion_tokens
        limit = body.max_tokens if newer is None else newer
        return {"stop": body.stop, "max_tokens": limit, "logit_bias": body.logit_bias}

    def variants(self, options: Json) -> Iterator[Json]:
        yield options  # Starting this reply checks the seed, before it is added to.
        for offset in range(1, self.n):
            seed = options.get("seed")
            yield options | {"seed": seed if seed is None else (seed + offset) % 2**64}

    def response(self) -> Json:
        choices = [self.choice(i, self.whole(i, r), r) for i, r in enumerate(self.replies)]
        return self.envelope(self.kind, choices) | {"usage": self._usage()}

    def events(self, chunk: Chunk) -> Iterator[str]:
        index = len(self.replies) - bool(chunk.reply)
        for part in self.parts(index, chunk):
            yield event(self.envelope(self.chunk_kind, [self.choice(index, *part)]))
        if chunk.reply and len(self.replies) == len(self.streams):
            if self.body.stream_options and self.body.stream_options.include_usage:
                ours = vars(chunk.reply.stats) | {"tokens": chunk.reply.tokens}  # For `mep chat`.
                totals = {"usage": self._usage(), "mep": ours}
                yield event(self.envelope(self.chunk_kind, []) | totals)
            yield "data: [DONE]\n\n"

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "model": self.model, "choices": choices}

    def choice(self, index: int, fields: Json, reply: Reply | None) -> Json:
        finish = reply and self.finish_reasons().get(reply.finish_reason, reply.finish_reason)
        return {"index": index, "logprobs": None, **fields, "finish_reason": finish}

    def finish_reasons(self) -> dict[str, str]:
        """The finish reasons that this API spells differently from a Session."""
        return {"cancelled": "stop"}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        default = "server_error" if refusal.status >= 500 else "invalid_request_error"
        error = {"message": str(refusal), "type": _ERRORS.get(refusal.status, default)}
        if long := refusal.too_long:  # Clients look for these words.
            error["message"] = (
                f"This model's maximum context length is {long.context} tokens. However, your "
                f"messages resulted in {long.tokens} tokens. Shorten them, or start the server "
                "with a larger --context."
            )
        return {"error": {**error, "param": "messages" if long else None, "code": refusal.code}}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        every = [reply.stats for reply in self.replies]
        prompt = sum(stats.prompt_tokens for stats in every[:: self.n])
        cached = sum(stats.cached_tokens for stats in every[:: self.n])
        generated = sum(stats.generated_tokens for stats in every)
        reasoning = sum(stats.reasoning_tokens for stats in every)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


class ChatCompletion(Choices):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body_class = ChatBody
    body: ChatBody

    @property
    def _legacy(self) -> bool:
        """`functions` came before `tools`, and allows one call, in a shape of its own."""
        return bool(self.body.functions and not self.body.tools)

    def conversation(self) -> tuple[list[Message], Json]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise UsageError("`top_logprobs` needs `logprobs` to be true.")
        options = self.limits() | format_options(
            body.response_format, "response_format.json_schema"
        )
        options |= choice_options(
            body.tools or body.functions, body.tool_choice or body.function_call
        )
        options |= {
            "parallel_tool_calls": False if self._legacy else body.parallel_tool_calls,
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "continue_last": self._continues(),
            "prefill_only": body.prefill_only,
            "unfinished": body.unfinished,
        }
        return body.messages, options | body.reasoning_options()

    def finish_reasons(self) -> dict[str, str]:
        return super().finish_reasons() | ({"tool_calls": "function_call"} if self._legacy else {})

    def whole(self, index: int, reply: Reply) -> Json:
        calls = [call_entry(c.id, c.name, c.arguments_json) for c in reply.tool_calls]
        message: Json = {"role": "assistant", "content": reply.text or (None if calls else "")}
        message |= {"refusal": None} | (self._calls(calls) if calls else {})
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        return {"message": message, **self._logprobs(self.scores[index])}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for index in range(self.n):
            choice = self.choice(index, {"delta": {"role": "assistant", "content": ""}}, None)
            yield event(self.envelope(self.chunk_kind, [choice]))

    def parts(self, index: int, chunk: Chunk) -> Iterator[tuple[Json, Reply | None]]:
        if chunk.reasoning:
            yield {"delta": {"reasoning_content": chunk.reasoning}}, None
        if chunk.text or self.new_scores:
            yield {"delta": {"content": chunk.text}, **self._logprobs(self.new_scores)}, None
        if call := chunk.call:
            whole = call_entry(call.id, call.name, call.arguments)
            delta = whole if call.first else {"function": {"arguments": call.arguments}}
            yield {"delta": self._calls([{"index": call.index, **delta}])}, None
        if chunk.reply:
            yield {"delta": {}}, chunk.reply

    def _continues(self) -> bool:
        """Whether to go on with the assistant's last message. vLLM has two fields for that,
        DeepSeek and Mistral mark the message as `prefix`, and Moonshot and Qwen as `partial`."""
        body = self.body
        last = body.messages[-1] if body.messages and isinstance(body.messages[-1], dict) else {}
        marks = {name: last.get(name) for name in ("prefix", "partial")}
        marks["continue_final_message"] = body.continue_final_message
        if not (asked := next(filter(marks.get, marks), None)):
            if body.add_generation_prompt is False:
                raise UsageError(
                    "`add_generation_prompt` is false only with `continue_final_message`."
                )
            return False
        if body.add_generation_prompt:
            raise UsageError(f"`{asked}` contradicts `add_generation_prompt`.")
        if len(body.messages) < 2 or last.get("role") != "assistant" or last.get("tool_calls"):
            raise UsageError(
                f"`{asked}` needs a question, and then an assistant's message with no tool calls."
            )
        return True

    def _logprobs(self, scores: Any) -> Json:
        content = {"content": list(map(score_entry, scores)), "refusal": None}
        return {"logprobs": content if self.body.logprobs else None}

    def _calls(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._legacy else {"tool_calls": calls}


def choice_options(tools: list[Any] | None, choice: ToolChoice | str | None) -> Json:
    if not isinstance(choice, ToolChoice):
        return {"tools": tools, "tool_choice": choice}
    if choice.type != "allowed_tools":
        if not choice.tool:
            raise UsageError("`tool_choice` must name a function.")
        return {"tools": tools, "tool_choice": choice.tool}
    allowed = choice.allowed_tools or choice
    by_name = {schema_of(tool)["function"]["name"]: tool for tool in tools or ()}
    names = {tool.tool for tool in allowed.tools or () if tool.tool}
    if unknown := names - by_name.keys():
        raise UsageError(f"`tool_choice` allows {unknown.pop()!r}, which is not among the tools.")
    kept = [tool for name, tool in by_name.items() if name in names]
    return {"tools": kept, "tool_choice": allowed.mode}


def format_options(wanted: ResponseFormat | None, where: str) -> Json:
    if wanted is None:
        return {}
    if (shape := wanted.json_schema or wanted).value is None:
        if wanted.type == "json_schema":
            raise UsageError(f"`{where}.schema` is required.")
        return {"schema": {"type": "object"}} if wanted.type == "json_object" else {}
    if wanted.type == "text":
        raise UsageError(f'`{where}.schema` needs the `type` "json_schema".')
    return {"schema": shape.value, "strict": shape.strict}
