"""A model's way of writing conversations, reasoning and tool calls."""

import inspect
import math
import re
import threading
from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .formats import format_of
from .formats.base import State, Style
from .history import Abilities, History
from .messages import Message
from .parser import Parser
from .request import EFFORTS, Request
from .sampling import model_sampling
from .schemas import Json

PIECE = 32768  # Characters.
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}


class ChatTemplate:
    """Any thread may call it."""

    def __init__(self, tokenizer: Any):
        self.tokenizer, self._lock = tokenizer, threading.Lock()
        self._source = tokenizer.chat_template if isinstance(tokenizer.chat_template, str) else ""
        self.format = format_of(tokenizer, self._source)
        self.think_start, self.think_end = tokenizer.think_start, tokenizer.think_end
        if self.format.think_markers:
            self.think_start, self.think_end = self.format.think_markers
        elif self.think_start is None and "</think>" in self._source:
            self.think_start, self.think_end = "<think>", "</think>"
        for ender in tokenizer.get_added_vocab().keys() & set(self.format.enders):
            tokenizer.add_eos_token(ender)
        # mlx-lm's wrapper would turn thinking on where the template's own default is off.
        jinja = self._source and tokenizer._chat_template is None
        self._renderer = unwrapped(tokenizer) if jinja else tokenizer
        self._abilities = Abilities(self._apply)

    @property
    def style(self) -> Style:
        return self._abilities.style(self.think_start, self.think_end)

    @cached_property
    def sampling(self) -> dict[str, Any]:
        """What the model's makers ask for, as request options."""
        return model_sampling(Path(self.tokenizer.name_or_path))

    @property
    def end_tokens(self) -> Container[int]:
        return self.tokenizer.eos_token_ids

    def detokenizer(self, continues: bool) -> Any:
        """mlx-lm's drops the space that a text starts with, which a continuation must keep."""
        detokenizer = self.tokenizer.detokenizer
        if continues:
            for token in self._letter:
                detokenizer.add_token(token)
            detokenizer.last_segment  # noqa: B018  Reading it consumes it.
        return detokenizer

    def encode(self, text: str, special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can carry lone surrogates.
        with self._lock:  # The tokenizer takes hundreds of bytes a token, so one text at a time.
            return self.tokenizer.encode(text, add_special_tokens=special)

    def bytes_of(self, token: int) -> bytes:
        """What one token adds to a text. Empty for an id that the tokenizer doesn't have."""
        words = self.tokenizer.backend_tokenizer
        if (piece := words.id_to_token(token)) is None:
            return b""
        # After a letter, since a decoder may drop the space that a text starts with.
        letter = self._letter
        text = words.decode([*letter, token], False).removeprefix(words.decode(letter, False))
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if found := re.fullmatch("<0x(..)>", piece):  # A part of a character, in SentencePiece.
            return bytes.fromhex(found[1])
        return bytes(_BYTE_LEVEL.get(character, ord("?")) for character in piece)

    @cached_property
    def _letter(self) -> list[int]:
        return self.encode("a")

    def count(self, text: str, enough: float = math.inf) -> int:
        """In pieces, which bounds memory and may be off by a token for each."""
        total = 0
        for start in range(0, len(text), PIECE):
            if (total := total + len(self.encode(text[start : start + PIECE]))) > enough:
                break
        return total

    def overflow(self, text: str, context: int) -> int:
        """A lower bound on its tokens if they are far more than the context, and otherwise 0.
        Tokenising such a text at once would take too much memory."""
        enough = context + 64
        count = self.count(text, enough) if len(text) > max(PIECE, enough) else 0
        return count if count > enough else 0

    def parser(self, request: Request, state: State, begun: str = "") -> Parser:
        return Parser(self.format, self.style, request, state, begun)

    def render(self, messages: list[Message], request: Request) -> str:
        """The prompt's text, up to where the model goes on writing."""
        if continues(messages, request):
            begun, reasoning = messages[-1]["content"], messages[-1].get("reasoning_content", "")
            plain = replace(request, continue_last=False)
            if not (begun or reasoning):
                return self.render(messages[:-1], plain)
            if not (reasoning or self.format.efforts):
                plain = replace(plain, thinking=False)  # The template then closes the reasoning.
            text = self.render(messages[:-1], plain)
            return text + self.format.start_of_answer(text, reasoning, self.style) + begun
        history = History(self._abilities, self.format, self.style)
        fitted, arguments = history.messages(messages, request), self._arguments(request)
        try:
            return history.fix_prompt(self._apply(fitted, history.tools(request), **arguments))
        except Exception as error:  # Templates raise what they like.
            raise UsageError(
                f"The model's chat template refuses these messages: {error}"
            ) from error

    def state_after(self, prompt: str) -> State:
        return self.format.state_after(prompt, self.style)

    def end_of_reasoning(self, answer_next: bool) -> list[int]:
        return self.encode(self.format.end_of_reasoning(self.style, answer_next))

    @property
    def reasons(self) -> bool:
        """Whether it reasons. Some models have the markers as tokens, and never use them."""
        return bool(self.think_end) and (self.think_end in self._source or not self._source)

    def may_reason(self, prompt: str, request: Request) -> bool:
        """Whether the model may open its reasoning itself after this prompt."""
        closed = self.think_end and prompt.rstrip().endswith(self.think_end)
        return self.reasons and not (closed or request.thinks is False)

    def _apply(self, messages: list[Message], tools: list[Json] | None, /, **more: Any) -> str:
        if not self.tokenizer.has_chat_template:
            lines = [f"{m['role']}: {m['content']}\n" for m in messages]
            return (self.tokenizer.bos_token or "") + "".join(lines) + "assistant:"
        return self._renderer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, **more
        )

    def _arguments(self, request: Request) -> dict[str, Any]:
        given = request.chat_template_kwargs or {}
        if taken := given.keys() & self._reserved:
            raise UsageError(f"chat_template_kwargs can't set {min(taken)}. Leave it out.")
        arguments = self.format.template_arguments(request)
        if request.reasoning_effort in EFFORTS and self._efforts:
            # The nearest that the template knows, and the higher of two that are as near.
            wanted = EFFORTS.index(request.reasoning_effort) + 0.1
            nearest = min(self._efforts, key=lambda effort: abs(EFFORTS.index(effort) - wanted))
            arguments["reasoning_effort"] = nearest
        return arguments | given

    @cached_property
    def _reserved(self) -> set[str]:
        """The names that steer the tokenizer, and not the template."""
        names = inspect.signature(unwrapped(self.tokenizer).apply_chat_template).parameters
        return {*names, "messages", "self", "conversations"} - {"documents"}

    @cached_property
    def _efforts(self) -> tuple[str, ...]:
        def accepted(effort: str) -> bool:
            try:
                self._apply([{"role": "user", "content": "Hi"}], None, reasoning_effort=effort)
            except Exception:
                return False
            return True

        return self.format.efforts or tuple(filter(accepted, EFFORTS))


def unwrapped(tokenizer: Any) -> Any:
    """transformers' tokenizer, from inside mlx-lm's wrapper."""
    return tokenizer._tokenizer


def continues(messages: list[Message], request: Request) -> bool:
    """Whether the reply goes on with the last message."""
    last = messages[-1]
    unfinished = last["role"] == "assistant" and "tool_calls" not in last
    return request.continue_last and len(messages) > 1 and unfinished
