"""Anthropic's messages."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from ..agent.replies import Chunk, Reply
from ..agent.request import Message, text_of
from ..agent.session import Session
from ..agent.stream import Stream
from ..errors import UsageError
from .guard import Refusal
from .protocol import Body, Exchange, event, optional, required

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOPS = {"length": "max_tokens", "tool_calls": "tool_use"}


class Messages(Exchange):
    keep_alive = event({"type": "ping"}, "ping")

    def __init__(self, body: Body, model: str):
        super().__init__(body, model)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._index, self._open = -1, ""

    def messages(self) -> list[Message]:
        system = text_of(self.body.get("system"))
        messages = [{"role": "system", "content": system}] if system else []
        turns = required(self.body, "messages", list)
        if not turns:
            raise UsageError("`messages` must not be empty.")
        return messages + [message for turn in turns for message in _translate(turn)]

    def options(self) -> Body:
        body, choice = self.body, optional(self.body, "tool_choice", dict) or {"type": "auto"}
        kind = required(choice, "type", str)
        thinking = optional(body, "thinking", dict) or {"type": "disabled"}
        shape = optional(optional(body, "output_config", dict) or {}, "format", dict)
        shape = shape or optional(body, "output_format", dict)
        return self.sampling() | {
            "continue_last": True,
            "stop": optional(body, "stop_sequences", list),
            "tools": optional(body, "tools", list),
            "tool_choice": required(choice, "name", str)
            if kind == "tool"
            else {"any": "required"}.get(kind, kind),
            "thinking": required(thinking, "type", str) != "disabled",
            "schema": shape and required(shape, "schema", dict),
        }

    def start(self, session: Session) -> Stream:
        limit = required(self.body, "max_tokens", int)
        return session.stream(self.messages(), max_tokens=limit, **self.options())

    def whole(self, reply: Reply) -> Body:
        content: list[Body] = []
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
    def error(refusal: Refusal) -> Body:
        default = "api_error" if refusal.status >= 500 else "invalid_request_error"
        return {
            "type": "error",
            "error": {"type": _ERRORS.get(refusal.status, default), "message": str(refusal)},
        }

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal), "error")

    def _message(self, content: list[Body], ending: Body, usage: Body) -> Body:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **ending, "usage": usage}

    def _begin(self, block: Body) -> Iterator[str]:
        yield from self._end()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Body) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _end(self) -> Iterator[str]:
        if self._open:
            yield _event("content_block_stop", index=self._index)


def _event(name: str, **data: Any) -> str:
    return event({"type": name, **data}, name)


def _translate(turn: Any) -> Iterator[Message]:
    """Tool results are blocks of a user's turn there, and messages of their own here."""
    role, blocks = required(turn, "role", str), turn.get("content")
    if not isinstance(blocks, list):
        yield {"role": role, "content": blocks}
        return
    message: Message = {"role": role, "content": []}
    for block in blocks:
        kind = required(block, "type", str)
        if kind == "tool_result":
            yield {
                "role": "tool",
                "tool_call_id": block.get("tool_use_id"),
                "content": block.get("content"),
            }
        elif kind == "tool_use":
            function = {
                "name": required(block, "name", str),
                "arguments": required(block, "input", dict),
            }
            call = {"id": block.get("id"), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif kind == "thinking":
            message["reasoning_content"] = required(block, "thinking", str)
        elif kind != "redacted_thinking":
            message["content"].append(block)
    if message["content"] or "tool_calls" in message:
        yield message


def _ending(reply: Reply) -> Body:
    reason = _STOPS.get(reply.finish_reason, "stop_sequence" if reply.stop_sequence else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_sequence}


def _usage(reply: Reply) -> Body:
    stats = reply.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
    }
