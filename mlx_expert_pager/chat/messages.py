"""The one form of conversation that every API is turned into.

A message has a `role` (system, user, assistant or tool) and its `content` as one string. An
assistant's may have `reasoning_content` and `tool_calls`, whose arguments are a dict. A user's or a
tool's may have `images`, each of which has a mark in the content where it stands.
"""

import json
import re
from itertools import takewhile
from typing import Any

from ..errors import UsageError
from ..pictures import Picture
from .replies import ToolCall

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


def given_messages(prompt: Any, images: Any = None) -> list[Message]:
    """A caller's string or messages. `images` go in front of the last question."""
    messages = check_messages(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    )
    if images is None:
        return messages
    pictures = list(map(Picture.open, images if isinstance(images, (list, tuple)) else [images]))
    questions = [message for message in messages if message["role"] == "user"]
    if pictures and not questions:
        raise UsageError("images go with a question, and there is no message from the user.")
    if pictures:
        last = questions[-1]
        last["content"] = "".join(picture.mark for picture in pictures) + last["content"]
        last["images"] = pictures + last.get("images", [])
    return messages


def storable(messages: list[Message]) -> list[Message]:
    """As JSON can hold them. `check_messages` reads them back."""
    return [
        m | {"images": [picture.to_base64() for picture in m["images"]]} if "images" in m else m
        for m in messages
    ]


def assistant_message(text: str, reasoning: str, calls: list[ToolCall]) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [call_entry(call.id, call.name, call.arguments) for call in calls]
    return message


def open_calls(messages: list[Message]) -> list[str]:
    """The ids of the last reply's calls that have no result yet."""
    results = list(takewhile(lambda message: message["role"] == "tool", reversed(messages)))
    asking = messages[-len(results) - 1] if len(results) < len(messages) else {}
    answered = {result.get("tool_call_id") for result in results}
    return [call["id"] for call in asking.get("tool_calls", ()) if call["id"] not in answered]


def are_results(given: Any, history: list[Message]) -> bool:
    """Whether a list is meant to continue a conversation, and is not one by itself."""
    listed = given if isinstance(given, (list, tuple)) else ()
    results = [isinstance(message, dict) and message.get("role") == "tool" for message in listed]
    return bool(results and results[0] and (all(results) or open_calls(history)))


def check_results(history: list[Message], given: list[Message]) -> None:
    """`given` must start with a result for each open call. Those with no id get one, in order."""
    if not (waiting := open_calls(history)):
        raise UsageError(
            "No call is waiting for these results. Send them to the conversation that made the "
            "calls, or after the messages that hold the calls."
        )
    results = list(takewhile(lambda message: message["role"] == "tool", given))
    named = [result["tool_call_id"] for result in results if "tool_call_id" in result]
    unnamed = iter([id for id in waiting if id not in named])
    ids = [result.get("tool_call_id") or next(unnamed, None) for result in results]
    if sorted(map(str, ids)) != sorted(map(str, waiting)):
        raise UsageError(f"Send one result for each call, with these as tool_call_id: {waiting}.")
    for result, id in zip(results, ids):
        result["tool_call_id"] = id


def text_of(content: Any, result: bool = False, pictures: list[Picture] | None = None) -> str:
    """Pictures are added to `pictures`, if that is given, and leave their marks. A tool's `result`
    is not the caller's choice, so what can't be read there becomes a note."""
    if isinstance(content, list):
        parts = [_part(part, result, pictures is not None) for part in content]
        content = "".join(
            part.mark if isinstance(part, Picture) else "\n" * isinstance(before, str) + part
            for before, part in zip([None, *parts], parts)
        )
        if pictures is not None:
            pictures += [part for part in parts if isinstance(part, Picture)]
    if not isinstance(content, (str, type(None))):
        raise UsageError("A message's content must be a string, or a list of parts.")
    # Lone surrogates come from JSON and from terminals, and the tokenizer can't take them.
    return (content or "").encode(errors="replace").decode()


def left_out(reason: str) -> str:
    """The note in the place of a picture that can't be shown."""
    return f"[An image was left out here. {reason}]"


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
    message = {k: v for k, v in given.items() if v is not None}
    listed, sees = message.pop("images", []), role in ("user", "tool")
    if not isinstance(listed, (list, tuple)) or (listed and not sees):
        raise UsageError(f"{where}.images must be a list, in a message from the user or a tool.")
    parts = [_part({"type": "image", "image": image}, role == "tool", sees) for image in listed]
    pictures = [part for part in parts if isinstance(part, Picture)]
    content = text_of(given.get("content"), role == "tool", pictures if sees else None)
    notes = "".join(part for part in parts if isinstance(part, str))
    content = "".join(p.mark for p in pictures if p.mark not in content) + notes + content
    message |= {"role": role, "content": content} | ({"images": pictures} if pictures else {})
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


def _part(part: Any, result: bool, sees: bool) -> str | Picture:
    if isinstance(part, dict) and isinstance(text := part.get("text", part.get("refusal")), str):
        return text
    kind = part.get("type") if isinstance(part, dict) else None
    if sees and kind in ("image", "image_url"):
        given = part.get(kind)
        try:
            return _picture(given.get("url") if isinstance(given, dict) else given)
        except UsageError as error:
            if not result:
                raise
            return left_out(str(error))
    if result and isinstance(part, dict):
        return f"[{'An image' if 'image' in str(kind) else 'A file'} was left out here.]"
    if kind in (None, "text"):
        raise UsageError('A part of a message must look like {"type": "text", "text": "..."}.')
    raise UsageError(
        "mep reads text only, and pictures from the user or a tool. Remove the parts of type "
        f"{kind!r:.60} from the messages."
    )


def _picture(given: Any) -> Picture:
    """A string is never a path here, since messages may come from a client of the server."""
    return Picture.from_base64(given) if isinstance(given, str) else Picture.open(given)
