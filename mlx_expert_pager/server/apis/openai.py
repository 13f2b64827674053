"""OpenAI's chat completions and completions."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from ...api.stream import Stream
from ...chat.messages import Message, call_entry
from ...chat.replies import Chunk, Reply
from ...chat.schemas import Json
from ...chat.tools import schema_of
from ...errors import UsageError
from ..guard import Refusal
from .bodies import ChatBody, CompletionBody, OpenAiBody, ResponseFormat, ToolChoice
from .protocol import Adapter, Site, event

_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Completion(Adapter):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body_class: type[OpenAiBody] = CompletionBody
    body: OpenAiBody

    def __init__(self, body: Json, site: Site):
        super().__init__(body, site)
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._with_usage = self.body.stream_options and self.body.stream_options.include_usage

    def parse(self, body: Json) -> OpenAiBody:
        parsed = self.body_class.of(body)
        if parsed.n not in (None, 1):
            raise UsageError("`n` must be 1. Send a request for each choice.")
        parsed.refuse("logprobs", "logit_bias", "echo", "suffix")
        return parsed

    def limits(self) -> Json:
        body = self.body
        newer = body.max_completion_tokens
        return {"stop": body.stop, "max_tokens": body.max_tokens if newer is None else newer}

    def start(self) -> Stream:
        assert isinstance(self.body, CompletionBody)
        prompt = self.body.prompt
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        if not isinstance(prompt, str):
            raise UsageError("`prompt` must be one string.")
        options = {"max_tokens": 16} | self.with_defaults(self.limits())
        return self.site.session.complete(prompt, **options)

    def response(self, reply: Reply) -> Json:
        return self.envelope(self.kind, {"text": reply.text}, reply) | {"usage": _usage(reply)}

    def events(self, chunk: Chunk) -> Iterator[str]:
        yield from (event(self.envelope(self.chunk_kind, *part)) for part in self.parts(chunk))
        if chunk.reply and self._with_usage:
            usage = {"choices": [], "usage": _usage(chunk.reply)}
            yield event(self.envelope(self.chunk_kind, {}, None) | usage)
        if chunk.reply:
            yield "data: [DONE]\n\n"

    def parts(self, chunk: Chunk) -> Iterator[tuple[Json, Reply | None]]:
        yield {"text": chunk.text}, chunk.reply

    def envelope(self, kind: str, content: Json, reply: Reply | None) -> Json:
        finish = reply and self.finish_reasons().get(reply.finish_reason, reply.finish_reason)
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return {**self._head, "object": kind, "model": self.model, "choices": [choice]}

    def finish_reasons(self) -> dict[str, str]:
        """Those that the API names otherwise."""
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


class ChatCompletion(Completion):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body_class = ChatBody
    body: ChatBody
    start = Adapter.start

    @property
    def _legacy(self) -> bool:
        """`functions` came before `tools`, and allows one call, in a shape of its own."""
        return bool(self.body.functions and not self.body.tools)

    def conversation(self) -> tuple[list[Message], Json]:
        body = self.body
        options = self.limits() | format_options(
            body.response_format, "response_format.json_schema"
        )
        options |= choice_options(
            body.tools or body.functions, body.tool_choice or body.function_call
        )
        return body.messages, options | {
            "parallel_tool_calls": False if self._legacy else body.parallel_tool_calls,
            "reasoning_effort": body.reasoning_effort,
        }

    def finish_reasons(self) -> dict[str, str]:
        return super().finish_reasons() | ({"tool_calls": "function_call"} if self._legacy else {})

    def response(self, reply: Reply) -> Json:
        calls = [call_entry(c.id, c.name, c.arguments_json) for c in reply.tool_calls]
        message: Json = {"role": "assistant", "content": reply.text or (None if calls else "")}
        message |= {"refusal": None} | (self._calls(calls) if calls else {})
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        return self.envelope(self.kind, {"message": message}, reply) | {"usage": _usage(reply)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield event(
            self.envelope(self.chunk_kind, {"delta": {"role": "assistant", "content": ""}}, None)
        )

    def parts(self, chunk: Chunk) -> Iterator[tuple[Json, Reply | None]]:
        if chunk.reasoning:
            yield {"delta": {"reasoning_content": chunk.reasoning}}, None
        if chunk.text:
            yield {"delta": {"content": chunk.text}}, None
        if call := chunk.call:
            whole = call_entry(call.id, call.name, call.arguments)
            delta = whole if call.first else {"function": {"arguments": call.arguments}}
            yield {"delta": self._calls([{"index": call.index, **delta}])}, None
        if chunk.reply:
            yield {"delta": {}}, chunk.reply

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
    if wanted is None or wanted.type == "text":
        return {}
    if wanted.type == "json_object":
        return {"schema": {"type": "object"}}
    if (shape := wanted.json_schema or wanted).value is None:
        raise UsageError(f"`{where}.schema` is required.")
    return {"schema": shape.value, "strict": shape.strict}


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
    }
