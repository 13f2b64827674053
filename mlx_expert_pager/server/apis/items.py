"""What the Responses API takes in: its items as messages, and its tools as functions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...chat.messages import Message, call_entry, joined, text_of
from ...chat.schemas import Json
from ...errors import UsageError
from .bodies import Item, ResponsesTool, flat_name
from .handler import unsealed, without_hosted

CUSTOM_INPUT = "input"  # A custom tool is shown to the model as a function of this one string.
_OURS = ("function", "custom", "namespace")


@dataclass(frozen=True)
class Offered:
    name: str
    namespace: str | None
    custom: bool
    function: Json  # As a Session takes it.


def offered(tools: list[Any], namespace: str | None = None) -> Iterator[Offered]:
    for tool in map(ResponsesTool.of, without_hosted(tools, _OURS)):
        if tool.type == "namespace":
            yield from offered(tool.tools or [], tool.name)
            continue
        description, parameters = tool.description, tool.parameters
        if tool.type == "custom":
            properties = {CUSTOM_INPUT: {"type": "string", "description": "Plain text, not JSON."}}
            parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
            if tool.format and tool.format.definition:
                rules = f"The input must follow this {tool.format.syntax} grammar:"
                description = joined(description, rules, tool.format.definition)
        function: Json = {"name": flat_name(tool.name, namespace), "description": description}
        function |= {"parameters": parameters, "strict": tool.strict}
        yield Offered(tool.name, namespace, tool.type == "custom", function)


def messages_of(items: Iterable[Any], look_up: Callable[[str], Json]) -> Iterator[Message]:
    """Each item becomes a message. An assistant's in a row are joined later, for the template."""
    for given in items:
        item = Item.of(given)
        kind = item.type or ("message" if item.role else "item_reference")
        if kind == "item_reference":
            yield from messages_of([look_up(item.id or "")], look_up)
        elif kind == "message":
            yield {"role": item.role, "content": _parts(item.content)}
        elif kind == "reasoning":
            text = unsealed(item.encrypted_content) or text_of(item.content or item.summary)
            if text:
                yield {"role": "assistant", "content": "", "reasoning_content": text}
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item.arguments if kind == "function_call" else {CUSTOM_INPUT: item.input}
            call = call_entry(item.call_id, flat_name(item.name, item.namespace), arguments)
            if item.status != "incomplete":
                yield {"role": "assistant", "content": "", "tool_calls": [call]}
        elif kind in ("function_call_output", "custom_tool_call_output"):
            yield {"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)}
        else:
            raise UsageError(
                f"An input item of type {kind!r:.60} is not supported. Send messages, reasoning, "
                "and the calls and outputs of function and custom tools."
            )


def _parts(content: Any) -> Any:
    """The content, with its pictures in the form of chat completions. A picture that is given by
    a file's id has no URL, and is refused when it is decoded."""
    if not isinstance(content, list):
        return content
    return [
        {"type": "image_url", "image_url": str(part.get("image_url") or "-")}
        if isinstance(part, dict) and part.get("type") == "input_image"
        else part
        for part in content
    ]
