"""A model's way of writing conversations, reasoning and tool calls."""

import json
import math
import threading
import uuid
from collections.abc import Container
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from .replies import ToolCall
from .request import Message, Request

PIECE = 32768  # Characters.
GRANITE_CALL = "<|tool_call|>"
HARMONY_ANALYSIS, HARMONY_FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


class ChatTemplate:
    """Any thread may call it."""

    def __init__(self, tokenizer: Any):
        self.tokenizer, self._lock = tokenizer, threading.Lock()
        template = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else ""
        self.call_starts, self.call_end = [tokenizer.tool_call_start], tokenizer.tool_call_end
        self._parse = tokenizer.tool_parser
        if self._parse is None and GRANITE_CALL in template:
            # The small Granites often write the second, though their template asks for the first.
            self.call_starts, self.call_end = [GRANITE_CALL, "<tool_call>"], "</tool_call>"
        # Granite 3's template drops an assistant's calls, so they go into its text.
        self._inline_calls = GRANITE_CALL in self.call_starts and "tool_calls" not in template
        self.think_start, self.think_end = tokenizer.think_start, tokenizer.think_end
        self.noise: list[str] = list(tokenizer.structural_markers or ())
        if self.think_start is None and "<|channel|>analysis" in template:
            self.think_start, self.think_end = HARMONY_ANALYSIS, "<|end|>"
            self.noise += ["<|start|>assistant", HARMONY_FINAL]

    @property
    def end_tokens(self) -> Container[int]:
        return self.tokenizer.eos_token_ids

    def detokenizer(self, continues: bool) -> Any:
        """mlx-lm's drops the space that a text starts with, which a continuation must keep."""
        detokenizer = self.tokenizer.detokenizer
        if continues:
            for token in self.encode("a"):
                detokenizer.add_token(token)
            detokenizer.last_segment  # noqa: B018  Reading it consumes it.
        return detokenizer

    def encode(self, text: str, special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can carry lone surrogates.
        with self._lock:  # The tokenizer takes hundreds of bytes a token, so one text at a time.
            return self.tokenizer.encode(text, add_special_tokens=special)

    def count(self, text: str, enough: float = math.inf) -> int:
        """In pieces, which bounds memory and may be off by a token for each."""
        total = 0
        for start in range(0, len(text), PIECE):
            if (total := total + len(self.encode(text[start : start + PIECE]))) > enough:
                break
        return total

    def overflow(self, text: str, context: int) -> int:
        """Zero, unless the text is far too long to be worth tokenising at once."""
        enough = context + 64
        count = self.count(text, enough) if len(text) > max(PIECE, enough) else 0
        return count if count > enough else 0

    def render(self, messages: list[Message], request: Request, reply: bool = True) -> str:
        """With `reply`, up to where the model's answer starts."""
        if request.continue_last and len(messages) > 1 and messages[-1]["role"] == "assistant":
            return (
                self.render(messages[:-1], replace(request, continue_last=False))
                + messages[-1]["content"]
            )
        if not self.tokenizer.has_chat_template:
            lines = [f"{m['role']}: {m['content']}\n" for m in messages]
            return (self.tokenizer.bos_token or "") + "".join(lines) + "assistant:" * reply
        extra = {} if request.thinking is None else {"enable_thinking": request.thinking}
        try:
            return self.tokenizer.apply_chat_template(
                [self._for_template(message) for message in messages],
                tools=request.schemas or None,
                add_generation_prompt=reply,
                tokenize=False,
                **extra,
            )
        except Exception as error:  # Templates raise what they like.
            raise UsageError(
                f"The model's chat template refuses these messages: {error}"
            ) from error

    def thinks_at_start(self, prompt: str) -> bool:
        return bool(self.think_start) and prompt.rstrip().endswith(self.think_start)

    def parse_calls(self, text: str, request: Request) -> list[ToolCall] | None:
        """None unless all of `text` is calls of the tools that were offered."""
        try:
            found = self._parse(text, request.schemas) if self._parse else json.loads(text)
        except Exception:  # Each of mlx-lm's parsers fails in its own way.
            return None
        return as_calls(found, request.names)

    def _for_template(self, message: Message) -> Message:
        calls = []
        for call in message.get("tool_calls") or ():
            function = dict(call["function"])
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
            calls.append({**call, "function": function})
        if calls and self._inline_calls:
            text = GRANITE_CALL + json.dumps([call["function"] for call in calls])
            return {"role": "assistant", "content": message["content"] + text}
        if message["role"] == "tool" and self._inline_calls:
            return {**message, "role": "tool_response"}
        return {**message, "tool_calls": calls} if calls else message


def as_calls(found: Any, names: list[str]) -> list[ToolCall] | None:
    calls = []
    for call in found if isinstance(found, list) else [found]:
        if not isinstance(call, dict) or call.get("name") not in names:
            return None
        arguments = call.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return None
        if not isinstance(arguments, dict):
            return None
        calls.append(
            ToolCall(call.get("id") or f"call_{uuid.uuid4().hex[:24]}", call["name"], arguments)
        )
    return calls or None
