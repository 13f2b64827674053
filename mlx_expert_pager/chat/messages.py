"""The one form of conversation that every API is turned into.

A message has a `role` (system, user, assistant or tool) and its `content` as one string. An
assistant's may have `reasoning_content` and `tool_calls`, whose arguments are a dict.
"""

import json
import re
from typing import Any

from ..errors import UsageError

Message = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "function": "tool"}
# Claude Code starts its system prompt with this, and a part of it changes with every request.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;?)* *\n*")
# How clients that know no field for reasoning send it back.
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def check_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise UsageError("Give a string, or a list of at least one message.")
    return [_checked(message, f"messages[{i}]") for i, message in enumerate(messages)]


def text_of(content: Any, result: bool = False) -> str:
    """A tool's `result` is not the caller's choice, so what isn't text there becomes a note."""
    if isinstance(content, list):
        content = "\n".join(_part_text(part, result) for part in content)
    if not isinstance(content, (str, type(None))):
        raise UsageError("A message's content must be a string, or a list of text parts.")
    # Lone surrogates come from JSON and from terminals, and the tokenizer can't take them.
    return (content or "").encode(errors="replace").decode()


def joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def first_turn(messages: list[Message]) -> int:
    """Where the leading system messages end."""
    return next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))


def call_entry(id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    """One of a message's `tool_calls`."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _checked(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or given.get("role") not in (*ROLES, *_OTHER_NAMES):
        raise UsageError(f"Each message must be a dict whose role is {', '.join(ROLES)}.")
    role = _OTHER_NAMES.get(given["role"], given["role"])
    content = text_of(given.get("content"), result=role == "tool")
    message = {k: v for k, v in given.items() if v is not None} | {"role": role, "content": content}
    if role == "system" and (header := _BILLING_HEADER.match(content)):
        message["content"] = content[header.end() :]
    if role == "tool" and message.pop("is_error", False):
        message["content"] = f"Error: {content}"
    calls, legacy = message.pop("tool_calls", []), message.pop("function_call", None)
    if role != "assistant":
        return message
    thoughts = [message.pop(key, None) for key in ("reasoning_content", "reasoning", "thinking")]
    reasoning = next((thought for thought in thoughts if thought and isinstance(thought, str)), "")
    if not reasoning and (inline := _INLINE_REASONING.match(content)):
        reasoning, message["content"] = inline[1].strip(), content[inline.end() :]
    if reasoning:
        message["reasoning_content"] = text_of(reasoning)
    if not isinstance(calls, (list, tuple)):
        raise UsageError(f"{where}.tool_calls must be a list.")
    if calls := [*calls, *([{"function": legacy}] if legacy else [])]:
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return message


def _call(given: Any, where: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where} must have a function with a name.")
    arguments = function.get("arguments") or {}
    problem = f"The arguments of {where}, a call of {function['name']}, must be a JSON object"
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{problem}: {error}. Mend the call, or leave it out.") from None
    if not isinstance(arguments, dict):
        raise UsageError(f"{problem}. Mend the call, or leave it out.")
    return call_entry(given.get("id"), function["name"], arguments)


def _part_text(part: Any, result: bool) -> str:
    if isinstance(part, dict) and isinstance(text := part.get("text", part.get("refusal")), str):
        return text
    if result and isinstance(part, dict):
        kind = "An image" if "image" in str(part.get("type")) else "A file"
        return f"[{kind} was left out here: this model reads text only.]"
    if not isinstance(part, dict) or part.get("type") in (None, "text"):
        raise UsageError('A part of a message must look like {"type": "text", "text": "..."}.')
    raise UsageError(
        f"mep runs text only. Remove the parts of type {part['type']!r:.60} from the messages."
    )
