"""Anthropic's messages."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from ..api.session import Session
from ..api.stream import Stream
from ..chat.replies import Chunk, Reply
from ..chat.request import Message, text_of
from ..errors import UsageError
from .bodies import Block, CountBody, MessagesBody, Thinking, ToolUse, Turn
from .guard import Refusal
from .protocol import Adapter, Json, event

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOPS = {"length": "max_tokens", "tool_calls": "tool_use"}


class Messages(Adapter):
    keep_alive = event({"type": "ping"}, "ping")

    def __init__(self, body: Json, model: str):
        super().__init__(body, model)
        self.body = MessagesBody.of(body)
        self.streamed = bool(self.body.stream)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._index, self._open = -1, ""

    def start(self, session: Session) -> Stream:
        body = self.body
        return session.stream(_messages(body), max_tokens=body.max_tokens, **_options(body))

    def response(self, reply: Reply) -> Json:
        content: list[Json] = []
        if reply.reasoning:
            content.append({"type": "thinking", "thinking": reply.reasoning, "signature": ""})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments}
            for c in reply.tool_calls
        ]
        return self._message(content, _ending(reply), _usage(reply))

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        yield _event("message_start", message=message)

    def events(self, chunk: Chunk) -> Iterator[str]:
        for kind, text in (("thinking", chunk.reasoning), ("text", chunk.text)):
            if text:
                if self._open != kind:
                    yield from self._begin(
                        {"type": kind, kind: ""} | ({"signature": ""} if kind != "text" else {})
                    )
                yield self._delta({"type": f"{kind}_delta", kind: text})
        if reply := chunk.reply:
            for call in reply.tool_calls:
                yield from self._begin(
                    {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
                )
                yield self._delta(
                    {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
                )
            yield from self._end()
            yield _event("message_delta", delta=_ending(reply), usage=_usage(reply))
            yield _event("message_stop")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        default = "api_error" if refusal.status >= 500 else "invalid_request_error"
        return {
            "type": "error",
            "error": {"type": _ERRORS.get(refusal.status, default), "message": str(refusal)},
        }

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal), "error")

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **ending, "usage": usage}

    def _begin(self, block: Json) -> Iterator[str]:
        yield from self._end()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _end(self) -> Iterator[str]:
        if self._open:
            yield _event("content_block_stop", index=self._index)


def _event(name: str, **data: Any) -> str:
    return event({"type": name, **data}, name)


def count_tokens(session: Session, body: Json) -> int:
    asked = CountBody.of(body)
    return session.count_tokens(_messages(asked), **_options(asked))


def _messages(body: CountBody) -> list[Message]:
    system = text_of(body.system)
    messages = [{"role": "system", "content": system}] if system else []
    return messages + [message for turn in body.messages for message in _translate(turn)]


def _options(body: CountBody) -> Json:
    choice = (body.tool_choice and body.tool_choice.type) or "auto"
    if body.tool_choice and choice == "tool" and not (choice := body.tool_choice.name or ""):
        raise UsageError("`tool_choice.name` is required.")
    shape = (body.output_config and body.output_config.format) or body.output_format
    if shape and shape.value is None and shape.type:
        raise UsageError("`output_config.format.schema` is required.")
    return body.sampling() | {
        "continue_last": True,
        "stop": body.stop_sequences,
        "tools": body.tools,
        "tool_choice": "required"
        if body.tool_choice and body.tool_choice.type == "any"
        else choice,
        "thinking": body.thinking is not None and body.thinking.type not in (None, "disabled"),
        "schema": shape and shape.value,
    }


def _translate(turn: Turn) -> Iterator[Message]:
    """Tool results are blocks of a user's turn there, and messages of their own here."""
    if not isinstance(turn.content, list):
        yield {"role": turn.role, "content": turn.content}
        return
    message: Message = {"role": turn.role, "content": []}
    for block in turn.content:
        kind = Block.of(block).type
        if kind == "tool_result":
            result = {"tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
            yield {"role": "tool", **result}
        elif kind == "tool_use":
            use = ToolUse.of(block)
            function = {"name": use.name, "arguments": use.input}
            call = {"id": use.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            message["reasoning_content"] = Thinking.of(block).thinking
        elif kind != "redacted_thinking":
            message["content"].append(block)
    if message["content"] or "tool_calls" in message:
        yield message


def _ending(reply: Reply) -> Json:
    reason = _STOPS.get(reply.finish_reason, "stop_sequence" if reply.stop_sequence else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_sequence}


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
    }
