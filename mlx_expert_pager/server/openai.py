"""OpenAI's chat completions and completions."""

import json
import time
import uuid
from collections.abc import Iterator

from ..api.session import Session
from ..api.stream import Stream
from ..chat.replies import Chunk, Reply
from ..errors import UsageError
from .bodies import ChatBody, CompletionBody, FunctionChoice, OpenAiBody, ResponseFormat
from .guard import Refusal
from .protocol import Adapter, Json, event

_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Completion(Adapter):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body_class: type[OpenAiBody] = CompletionBody

    def __init__(self, body: Json, model: str):
        super().__init__(body, model)
        self.body = asked = self.body_class.of(body)
        self.streamed = bool(asked.stream)
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time())}
        self._with_usage = asked.stream_options and asked.stream_options.include_usage
        if asked.n not in (None, 1):
            raise UsageError("`n` must be 1. Send a request for each choice.")
        for name in ("logprobs", "logit_bias", "echo", "suffix"):
            if getattr(asked, name):
                raise UsageError(f"`{name}` is not supported. Leave it out.")

    def options(self, default_limit: int | None = None) -> Json:
        body = self.body
        limits = (body.max_completion_tokens, body.max_tokens)
        names = ("stop", "repetition_penalty", "presence_penalty", "frequency_penalty")
        limit = next((limit for limit in limits if limit is not None), default_limit)
        return (
            body.sampling() | {name: getattr(body, name) for name in names} | {"max_tokens": limit}
        )

    def start(self, session: Session) -> Stream:
        assert isinstance(self.body, CompletionBody)
        prompt = self.body.prompt
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        if not isinstance(prompt, str):
            raise UsageError("`prompt` must be one string.")
        return session.complete(prompt, **self.options(default_limit=16))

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
        finish = reply and {"cancelled": "stop"}.get(reply.finish_reason, reply.finish_reason)
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish}
        return {**self._head, "object": kind, "model": self.model, "choices": [choice]}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        default = "server_error" if refusal.status >= 500 else "invalid_request_error"
        kind = _ERRORS.get(refusal.status, default)
        return {
            "error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}
        }


class ChatCompletion(Completion):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body_class = ChatBody

    def start(self, session: Session) -> Stream:
        body = self.body
        assert isinstance(body, ChatBody)
        choice = body.tool_choice
        thinking = body.chat_template_kwargs and body.chat_template_kwargs.enable_thinking
        return session.stream(
            body.messages,
            **self.options(),
            tools=body.tools,
            tool_choice=choice.function.name if isinstance(choice, FunctionChoice) else choice,
            schema=_schema(body.response_format),
            thinking=body.reasoning_effort != "none" if body.reasoning_effort else thinking,
        )

    def response(self, reply: Reply) -> Json:
        calls = _calls(reply)
        message: Json = {"role": "assistant", "content": reply.text or (None if calls else "")}
        message |= {"refusal": None} | ({"tool_calls": calls} if calls else {})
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
        if chunk.reply:
            for index, call in enumerate(_calls(chunk.reply)):
                yield {"delta": {"tool_calls": [{"index": index, **call}]}}, None
            yield {"delta": {}}, chunk.reply


def _schema(wanted: ResponseFormat | None) -> Json | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None or wanted.json_schema.value is None:
        raise UsageError("`response_format.json_schema.schema` is required.")
    return wanted.json_schema.value


def _calls(reply: Reply) -> list[Json]:
    return [
        {
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": json.dumps(c.arguments)},
        }
        for c in reply.tool_calls
    ]


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }
