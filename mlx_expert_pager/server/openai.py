"""OpenAI's chat completions and completions."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from ..agent.replies import Chunk, Reply
from ..agent.session import Session
from ..agent.stream import Stream
from ..errors import UsageError
from .guard import Refusal
from .protocol import Body, Exchange, event, optional, required

_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Completion(Exchange):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Body, model: str):
        super().__init__(body, model)
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        wishes = optional(body, "stream_options", dict) or {}
        self._with_usage = optional(wishes, "include_usage", bool)
        if body.get("n") not in (None, 1):
            raise UsageError("`n` must be 1. Send a request for each choice.")
        for name in ("logprobs", "logit_bias", "echo", "suffix"):
            if body.get(name):
                raise UsageError(f"`{name}` is not supported. Leave it out.")

    def options(self) -> Body:
        limits = (self.body.get(name) for name in ("max_completion_tokens", "max_tokens"))
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        return self.sampling("stop", *penalties) | {
            "max_tokens": next((limit for limit in limits if limit is not None), None)
        }

    def start(self, session: Session) -> Stream:
        prompt = self.body.get("prompt")
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        if not isinstance(prompt, str):
            raise UsageError("`prompt` must be one string.")
        options = self.options()
        return session.complete(
            prompt, **options | ({"max_tokens": 16} if options["max_tokens"] is None else {})
        )

    def whole(self, reply: Reply) -> Body:
        return self.envelope(self.kind, {"text": reply.text}, reply) | {"usage": _usage(reply)}

    def events(self, chunk: Chunk) -> Iterator[str]:
        yield from (event(self.envelope(self.chunk_kind, *part)) for part in self.parts(chunk))
        if chunk.reply and self._with_usage:
            usage = {"choices": [], "usage": _usage(chunk.reply)}
            yield event(self.envelope(self.chunk_kind, {}, None) | usage)
        if chunk.reply:
            yield "data: [DONE]\n\n"

    def parts(self, chunk: Chunk) -> Iterator[tuple[Body, Reply | None]]:
        yield {"text": chunk.text}, chunk.reply

    def envelope(self, kind: str, content: Body, reply: Reply | None) -> Body:
        finish = reply and {"cancelled": "stop"}.get(reply.finish_reason, reply.finish_reason)
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return {**self._head, "object": kind, "model": self.model, "choices": [choice]}

    @staticmethod
    def error(refusal: Refusal) -> Body:
        default = "server_error" if refusal.status >= 500 else "invalid_request_error"
        kind = _ERRORS.get(refusal.status, default)
        return {
            "error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}
        }


class ChatCompletion(Completion):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def start(self, session: Session) -> Stream:
        body, choice = self.body, self.body.get("tool_choice")
        if isinstance(choice, dict):
            choice = required(required(choice, "function", dict), "name", str)
        thinking = optional(
            optional(body, "chat_template_kwargs", dict) or {}, "enable_thinking", bool
        )
        if effort := optional(body, "reasoning_effort", str):
            thinking = effort != "none"
        return session.stream(
            required(body, "messages", list),
            **self.options(),
            tools=optional(body, "tools", list),
            tool_choice=choice,
            schema=_schema(optional(body, "response_format", dict)),
            thinking=thinking,
        )

    def whole(self, reply: Reply) -> Body:
        calls = _calls(reply)
        message: Body = {"role": "assistant", "content": reply.text or (None if calls else "")}
        message |= {"refusal": None} | ({"tool_calls": calls} if calls else {})
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        return self.envelope(self.kind, {"message": message}, reply) | {"usage": _usage(reply)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield event(
            self.envelope(self.chunk_kind, {"delta": {"role": "assistant", "content": ""}}, None)
        )

    def parts(self, chunk: Chunk) -> Iterator[tuple[Body, Reply | None]]:
        if chunk.reasoning:
            yield {"delta": {"reasoning_content": chunk.reasoning}}, None
        if chunk.text:
            yield {"delta": {"content": chunk.text}}, None
        if chunk.reply:
            for index, call in enumerate(_calls(chunk.reply)):
                yield {"delta": {"tool_calls": [{"index": index, **call}]}}, None
            yield {"delta": {}}, chunk.reply


def _schema(wanted: Body | None) -> Any:
    kind = required(wanted, "type", str) if wanted else "text"
    if kind == "json_schema":
        return required(required(wanted, "json_schema", dict), "schema", dict)
    if kind not in ("text", "json_object"):
        raise UsageError("`response_format.type` must be text, json_object or json_schema.")
    return {"type": "object"} if kind == "json_object" else None


def _calls(reply: Reply) -> list[Body]:
    return [
        {
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": json.dumps(c.arguments)},
        }
        for c in reply.tool_calls
    ]


def _usage(reply: Reply) -> Body:
    stats = reply.stats
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }
