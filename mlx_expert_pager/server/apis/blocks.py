"""What Anthropic's API takes in: its turns and their blocks as messages, and its tools."""

import json
from collections.abc import Iterator
from typing import Any

from ...chat.messages import Message, call_entry, joined, text_of
from ...chat.schemas import Json
from ...chat.tools import schema_of
from ...errors import UsageError
from .bodies import Block, Document, ImageBlock, Thinking, ToolChange, ToolUse, Turn
from .handler import unsealed, without_hosted

_FILES = ("document", "container_upload")
_UNREADABLE = ("redacted_thinking", "fallback", "mcp_tool_listing")  # For Anthropic's servers only.


class Transcript:
    """One request's turns. Reading them adds to its `tools`, and takes from them."""

    def __init__(self, given: list[Any]):
        tools = _own(given)
        if len(tools) < len(given):
            # Anthropic's own search may have been the only way to find those that are deferred.
            tools = [t | {"defer_loading": False} if isinstance(t, dict) else t for t in tools]
        self._known = {_function(tool)["name"]: tool for tool in tools}
        self._removed: set[str] = set()

    @property
    def tools(self) -> list[Any]:
        return [tool for name, tool in self._known.items() if name not in self._removed]

    def messages(self, turns: list[Turn]) -> Iterator[Message]:
        last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            content = turn.content
            if turn.clear_at == "next_user_message" and index < last_user:
                blocks = content if isinstance(content, list) else []
                content = [block for block in blocks if Block.of(block).type != "text"]
            if isinstance(content, list):
                yield from self._translate(turn.role, content)
            elif content is not None or turn.role != "system":
                yield {"role": turn.role, "content": content}

    def _translate(self, role: str, blocks: list[Any]) -> Iterator[Message]:
        """Tool results are blocks of a user's turn there, and messages of their own here."""
        message: Message = {"role": role, "content": []}
        for block in blocks:
            kind = Block.of(block).type
            if kind == "tool_result":
                content = block.get("content")
                content = self._parts(content) if isinstance(content, list) else content
                result = {
                    "tool_call_id": block.get("tool_use_id"),
                    "is_error": block.get("is_error"),
                }
                yield {"role": "tool", "content": content, **result}
            elif kind == "tool_use":
                use = ToolUse.of(block)
                message.setdefault("tool_calls", []).append(call_entry(use.id, use.name, use.input))
            elif kind == "thinking":
                thought = Thinking.of(block)
                text = thought.thinking or unsealed(thought.signature)
                message["reasoning_content"] = joined(message.get("reasoning_content"), text)
            else:
                message["content"] += self._parts([block])
        if message["content"] or "tool_calls" in message or message.get("reasoning_content"):
            yield message

    def _parts(self, blocks: list[Any]) -> list[Any]:
        """Every block but the media becomes text."""
        parts = []
        for block in blocks:
            if (kind := Block.of(block).type) == "image":
                # What isn't base64, such as an address, is refused when it is decoded.
                data = ImageBlock.of(block).source.get("data")
                parts.append({"type": "image", "image": data if isinstance(data, str) else "-"})
            elif (text := self._text(kind, block)) is None:
                parts.append(block)
            elif text:
                parts.append({"type": "text", "text": text})
        return parts

    def _text(self, kind: str, block: Json) -> str | None:
        if kind == "tool_reference":
            return self._offer(str(block.get("tool_name")))
        if kind in ("tool_addition", "tool_removal"):
            return self._change(ToolChange.of(block.get("tool")), kind == "tool_addition")
        if kind == "compaction":
            changes = block.get("tool_changes")
            notes = self._parts(changes if isinstance(changes, list) else [])
            return joined(text_of(block.get("content")), text_of(notes))
        if kind in ("document", "search_result"):
            document = Document.of(block)
            if (text := document.text()) is not None:
                return joined(document.title, document.context, text_of(text))
        if kind in _UNREADABLE:
            return ""
        if kind == "text" or kind in _FILES or "audio" in kind or "image" in kind:
            return None
        # Such as the calls and results of Anthropic's own tools, in a session that began there.
        plain = json.loads(json.dumps(block), object_hook=_readable)
        return json.dumps(plain, ensure_ascii=False)

    def _change(self, change: ToolChange, added: bool) -> str:
        name = change.name or ""
        if change.type.startswith("mcp_") or (change.definition and not _own([change.definition])):
            return ""  # Only Anthropic's servers could run it.
        if change.definition:
            name = _function(change.definition)["name"]
            deferred = self._known[name].get("defer_loading") if name in self._known else True
            self._known[name] = change.definition | {"defer_loading": deferred}
        if not added:
            self._removed.add(name)
            return f"You can no longer call the tool {name}."
        if name not in self._known:
            raise UsageError(f"A `tool_addition` names {name!r:.60}, which is not among the tools.")
        self._removed.discard(name)
        return self._offer(name)

    def _offer(self, name: str) -> str:
        """The tool is described in the message, so that the cached prompt before it still holds."""
        described = _function(self._known[name]) if name in self._known else {"name": name}
        return f"You can now call this tool: {json.dumps(described, ensure_ascii=False)}"


def _own(tools: list[Any]) -> list[Any]:
    return without_hosted(tools, ("custom", "function"))


def _function(tool: Any) -> Json:
    return schema_of(tool)["function"]


def _readable(members: Json) -> Json:
    return {k: v for k, v in members.items() if not k.startswith(("encrypted_", "cache_control"))}
