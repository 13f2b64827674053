"""Anthropic's messages."""

import uuid
from collections.abc import Iterator
from typing import Any

from ...api.session import Session
from ...chat.messages import Message, text_of
from ...chat.replies import Chunk, Reply
from ...chat.schemas import Json
from ...errors import UsageError
from ..refusals import Refusal
from .blocks import Transcript
from .bodies import ContextEdit, CountBody, MessagesBody, Trigger
from .handler import ApiHandler, TokenCount, event, sealed

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_ALL = ("all", {"type": "all"})
# How templates are told to keep the reasoning of earlier turns: Qwen's, GLM's and Nemotron's.
_KEEPING = {"preserve_thinking": True, "clear_thinking": False, "truncate_history_thinking": False}


class Messages(ApiHandler):
    body_class: type[CountBody] = MessagesBody
    body: CountBody
    _index, _open, _thought = -1, "", ""  # Of the block that is being streamed.

    def prompt(self, session: Session) -> tuple[list[Message], Json]:
        for edit in self._edits:
            trigger = edit.trigger or Trigger()
            never = trigger.type == "input_tokens" and trigger.value >= session.context
            if not (edit.type.startswith("clear_thinking") or never):
                raise UsageError(
                    "`context_management` can't clear or compact a history here. Leave it out, "
                    "and shorten the history yourself."
                )
        return super().prompt(session)

    def conversation(self) -> tuple[list[Message], Json]:
        body, transcript = self.body, Transcript(self.body.tools or [])
        system = text_of(body.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += transcript.messages(body.messages)
        configs = [*(turn.output_config for turn in reversed(body.messages)), body.output_config]
        effort = next((config.effort for config in configs if config and config.effort), None)
        shape = (body.output_config and body.output_config.format) or body.output_format
        if shape and shape.value is None and shape.type:
            raise UsageError("`output_config.format.schema` is required.")
        choice, thinking = body.tool_choice, body.thinking
        if choice and choice.type == "tool" and not choice.name:
            raise UsageError("`tool_choice.name` is required.")
        choices = {"any": "required", "tool": choice and choice.name}
        options = {
            "max_tokens": body.max_tokens,
            "continue_last": True,
            "stop": body.stop_sequences,
            "tools": transcript.tools,
            "tool_choice": choice and choices.get(choice.type or "", choice.type),
            "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
            "thinking": self._thinks(),
            "reasoning_budget": thinking and thinking.budget_tokens,
            "reasoning_effort": effort,
            "schema": shape and shape.value,
            "strict": shape and shape.strict is not False,  # This API promises a match.
        }
        if any(e.type.startswith("clear_thinking") and e.keep in _ALL for e in self._edits):
            options["chat_template_kwargs"] = _KEEPING | body.options()["chat_template_kwargs"]
        return messages, options

    def response(self) -> Json:
        (reply,) = self.replies
        content: list[Json] = []
        if reply.reasoning:
            shown = reply.reasoning if self._shows_thinking else ""
            signature = self._signature(reply.reasoning)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments}
            for c in reply.tool_calls
        ]
        return self._message(content, self._ending(reply), _usage(reply))

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        yield _event("message_start", message=message)

    def events(self, chunk: Chunk) -> Iterator[str]:
        if chunk.reasoning:
            if self._open != "thinking":
                yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
            self._thought += chunk.reasoning
            if self._shows_thinking:
                yield self._delta("thinking", thinking=chunk.reasoning)
        if chunk.text:
            if self._open != "text":
                yield from self._begin({"type": "text", "text": ""})
            yield self._delta("text", text=chunk.text)
        if call := chunk.call:
            if call.first:
                use = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
                yield from self._begin(use)
            yield self._delta("input_json", partial_json=call.arguments)
            if call.last:
                yield from self._end()
        if reply := chunk.reply:
            yield from self._end()
            yield _event("message_delta", delta=self._ending(reply), usage=_usage(reply))
            yield _event("message_stop")

    def keep_alive(self) -> str:
        return _event("ping")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        default = "api_error" if refusal.status >= 500 else "invalid_request_error"
        message = str(refusal)
        if long := refusal.too_long:  # Claude Code compacts its history at these words.
            most = min(long.context, long.tokens - 1)
            message = f"prompt is too long: {long.tokens} tokens > {most} maximum"
        kind = _ERRORS.get(refusal.status, default)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_event(self, refusal: Refusal) -> str:
        return event(self.error(refusal), "error")

    @property
    def _edits(self) -> list[ContextEdit]:
        return self.body.context_management.edits if self.body.context_management else []

    def _thinks(self) -> bool | None:
        """In this API, thinking is off unless the request or a setting turns it on."""
        if self.body.thinking and self.body.thinking.type:
            return self.body.thinking.type != "disabled"
        if (asked := self.body.options()["thinking"]) is not None:
            return asked
        defaults = self.settings.reply
        return defaults.get("thinking", defaults.get("reasoning_effort", "none") != "none")

    @property
    def _shows_thinking(self) -> bool:
        return not (self.body.thinking and self.body.thinking.display == "omitted")

    def _signature(self, reasoning: str) -> str:
        """Clients drop a thinking block that has none."""
        return sealed("" if self._shows_thinking else reasoning)

    def _ending(self, reply: Reply) -> Json:
        reason = "stop_sequence" if reply.stop_sequence else "end_turn"
        if reply.finish_reason == "tool_calls":
            reason = "tool_use"
        elif reply.finish_reason == "length":
            full = reply.stats.generated_tokens < (self.body.max_tokens or 0)
            reason = "model_context_window_exceeded" if full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": reply.stop_sequence}

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        return {**head, "model": self.model, "content": content, **ending, "usage": usage}

    def _begin(self, block: Json) -> Iterator[str]:
        yield from self._end()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **delta: str) -> str:
        delta = {"type": f"{kind}_delta", **delta}
        return _event("content_block_delta", index=self._index, delta=delta)

    def _end(self) -> Iterator[str]:
        if self._open == "thinking":
            yield self._delta("signature", signature=self._signature(self._thought))
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._open = self._thought = ""


class MessagesCount(TokenCount, Messages):
    body_class = CountBody


def _event(name: str, **data: Any) -> str:
    return event({"type": name, **data}, name)


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
    }
