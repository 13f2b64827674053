"""Fitting a conversation to a chat template, so that nothing in it is refused or lost.

What a template can take is found by trying it on small conversations. Text that it would write
wrongly goes in with a placeholder, which `History.fix_prompt` replaces in the rendered prompt.
"""

import json
import re
import uuid
from collections.abc import Callable, Iterator
from itertools import groupby

from .formats.base import Format, Style
from .messages import Message, call_entry, first_turn, joined
from .request import Request
from .schemas import Json, flattened

Render = Callable[..., str]  # From messages, tools and the template's own arguments.
# Random, so that no message holds them.
_SHIELD, _SYSTEM, _PREAMBLE = (f"z{uuid.uuid4().hex}z" for _ in range(3))
# Qwen's templates drop reasoning before a new question. A message in these tags isn't one.
_DISGUISE = (f"<tool_response>{_SYSTEM}", f"{_SYSTEM}</tool_response>")
_RESULT = re.compile(r"\s*<tool_response>.*</tool_response>\s*", re.DOTALL)
_SYSTEM_HEADERS = {
    "<|im_start|>user\n": "<|im_start|>system\n",
    "<|start|>user<|message|>": "<|start|>developer<|message|>",
}


class Abilities:
    """Which kinds of message one template can write. It doesn't change once it is made."""

    def __init__(self, render: Render):
        def attempt(*messages: Message) -> str:
            try:
                return render(list(messages), tools, enable_thinking=True)
            except Exception:  # Templates raise what they like.
                return ""

        def result(id: str) -> Message:
            return {"role": "tool", "tool_call_id": id, "name": "probe", "content": "[result]"}

        parameters = {"type": "object", "properties": {"key": {"type": "string"}}}
        function = {"name": "probe", "description": "[tool]", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        system, user, answer = (
            {"role": role, "content": f"[{role}]"} for role in ("system", "user", "assistant")
        )
        # Mistral's templates take only ids of nine characters.
        one, two = (call_entry(f"probe000{n}", "probe", {"key": f"[call{n}]"}) for n in (1, 2))
        calling = {"role": "assistant", "content": "", "tool_calls": [one]}
        plain, called = attempt(user), attempt(user, calling, result(one["id"]))
        self.tools = "[tool]" in plain
        self.system = "[system]" in attempt(system, user)
        self.later_system = "[system]" in attempt(user, answer, system, user)
        self.needs_user = not attempt(system)
        self.alternates = not attempt(user, user)
        self.calls, self.results = "[call1]" in called, "[result]" in called
        self.stray_results = "[result]" in attempt(user, answer, result(one["id"]))
        both = calling | {"tool_calls": [one, two]}
        self.several_calls = "[call2]" in attempt(user, both, result(one["id"]), result(two["id"]))
        self.text_by_calls = "[assistant]" in attempt(user, calling | answer, result(one["id"]))
        self.user_header = next((h for h in _SYSTEM_HEADERS if f"{h}[user]" in plain), None)
        null = {"tool_calls": [call_entry(one["id"], "probe", {"key": None})]}
        self.python = "\nNone\n" in attempt(user, calling | null, result(one["id"]))
        self.reasoned = attempt(
            user, calling | answer | {"reasoning_content": "[thought]"}, result(one["id"])
        )

    def style(self, think_start: str | None, think_end: str | None) -> Style:
        if not (think_start and think_end):
            return Style(python=self.python)
        found = re.search(rf"\[thought\](\s*){re.escape(think_end)}(\s*)", self.reasoned)
        before, after = found.groups() if found else ("\n", "")
        return Style(think_start, think_end, before, after, self.python)


class History:
    """One conversation on its way through a template. One thread uses it."""

    def __init__(self, can: Abilities, format: Format, style: Style):
        self._can, self._format = can, format
        # Templates cut an answer at these, or refuse it.
        markers = filter(None, (style.think_start, style.think_end))
        self._markers = {marker[: marker.find(">") + 1] or marker for marker in markers}

    def tools(self, request: Request) -> list[Json] | None:
        tools = request.listed if self._can.tools else []
        if self._format.own_notation:
            functions = (tool["function"] for tool in tools)
            nests = self._format.notation_nests
            flat = (f | {"parameters": flattened(f["parameters"], nests)} for f in functions)
            tools = [{"type": "function", "function": function} for function in flat]
        return tools or None

    def messages(self, messages: list[Message], request: Request) -> list[Message]:
        can = self._can
        first = first_turn(messages)
        system = joined(
            *(m["content"] for m in messages[:first]), self._tools_note(messages, request)
        )
        rest = list(self._turns(messages[first:]))
        if not can.later_system:
            rest = [self._disguised(m) if m["role"] == "system" else m for m in rest]
        if system and not can.system:
            rest.insert(0, {"role": "user", "content": system})
        no_question = can.needs_user and not any(map(_is_question, messages))
        if no_question or (can.alternates and rest and rest[0]["role"] != "user"):
            rest.insert(0, {"role": "user", "content": ""})
        if can.alternates or not can.system:
            rest = list(_merged(rest, "user"))
        if can.system and (first or system):
            rest.insert(0, (messages[0] if first else {"role": "system"}) | {"content": system})
        return rest

    def fix_prompt(self, text: str) -> str:
        format, header = self._format, self._can.user_header
        if header:
            text = text.replace(header + _DISGUISE[0], _SYSTEM_HEADERS[header])
            text = text.replace(_DISGUISE[1], "")
        if format.call_header:

            def place(found: re.Match[str]) -> str:
                said = format.write_preamble(bytes.fromhex(found[2]).decode())
                return said + found[1] if found[1] else ""

            pattern = f"({re.escape(format.call_header)})?{_PREAMBLE}([0-9a-f]*){_PREAMBLE}"
            text = re.sub(pattern, place, text) if _PREAMBLE in text else text
        return format.fix_prompt(text).replace(_SHIELD, "")

    def _tools_note(self, messages: list[Message], request: Request) -> str:
        if not request.listed or (self._can.tools and self._format.explains_calls(messages)):
            return ""
        lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in request.listed]
        listing = "" if self._can.tools else "\n".join(["You have these tools:", *lines])
        return joined(listing, self._format.how_to_call())

    def _disguised(self, system: Message) -> Message:
        """A later system message stays in its place, so that all before it can be reused."""
        tags = _DISGUISE if self._can.user_header else ("<system>\n", "\n</system>")
        return {"role": "user", "content": system["content"].join(tags)}

    def _turns(self, messages: list[Message]) -> Iterator[Message]:
        messages, at = list(_merged(messages, "assistant")), 0
        while at < len(messages):
            message, at = messages[at], at + 1
            if "tool_calls" in message:
                end = next(
                    (i for i in range(at, len(messages)) if messages[i]["role"] != "tool"), None
                )
                results = messages[at:end]
                at += len(results)
                yield from self._round(message, results)
            elif message["role"] == "tool":
                yield self._result(message, self._can.stray_results)
            else:
                yield self._assistant(message) if message["role"] == "assistant" else message

    def _round(self, message: Message, results: list[Message]) -> Iterator[Message]:
        """Most templates write no ids, so the results must come in the order of the calls."""
        can, calls = self._can, message["tool_calls"]
        pairs = _paired(calls, results)
        if can.calls and not can.text_by_calls and message["content"]:
            yield self._assistant({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        for group in [pairs] if can.several_calls or not can.calls else [[p] for p in pairs]:
            yield self._assistant(message | {"tool_calls": [call for call, _ in group]})
            yield from (self._result(result, can.results) for _, result in group if result)
            message = {"role": "assistant", "content": ""}
        yield from (self._result(stray, can.stray_results) for stray in results)

    def _result(self, message: Message, as_tool: bool) -> Message:
        if not as_tool:
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            return {"role": "user", "content": text}
        return message if self._can.calls else message | {"role": self._format.result_role}

    def _assistant(self, message: Message) -> Message:
        message, text = dict(message), message["content"]
        if reasoning := message.get("reasoning_content"):
            names = ("reasoning_content", "reasoning", "thinking")  # Each template reads one.
            message |= dict.fromkeys(names, self._shielded(reasoning))
        if "tool_calls" in message and not self._can.calls:
            text += self._format.write_calls(message.pop("tool_calls"))
        elif "tool_calls" in message and text and self._format.call_header:
            first, *others = message["tool_calls"]
            name = text.encode().hex().join([_PREAMBLE] * 2) + first["function"]["name"]
            first = call_entry(first["id"], name, first["function"]["arguments"])
            message["tool_calls"], text = [first, *others], ""
        return message | {"content": self._shielded(text)}

    def _shielded(self, text: str) -> str:
        for marker in self._markers:
            text = text.replace(marker, marker[0] + _SHIELD + marker[1:])
        return text


def _is_question(message: Message) -> bool:
    return message["role"] == "user" and not _RESULT.fullmatch(message["content"])


def _merged(messages: list[Message], role: str) -> Iterator[Message]:
    """Each run of messages in this role as one."""
    for matches, group in groupby(messages, key=lambda message: message["role"] == role):
        run = list(group)
        if not matches or len(run) == 1:
            yield from run
            continue
        texts = {
            key: joined(*(m.get(key) for m in run)) for key in ("content", "reasoning_content")
        }
        parts = texts | {"tool_calls": [call for m in run for call in m.get("tool_calls", ())]}
        yield {"role": role, "content": ""} | {key: part for key, part in parts.items() if part}


def _paired(calls: list[Json], results: list[Message]) -> list[tuple[Json, Message | None]]:
    """By id, or else in order. The results that are used are taken out of `results`."""
    places = {str(r.get("tool_call_id")): i for i, r in reversed(list(enumerate(results)))}
    found = [places.pop(str(call["id"]), None) if call["id"] else None for call in calls]
    unclaimed = iter(sorted(set(range(len(results))) - set(found)))
    pairs: list[tuple[Json, Message | None]] = []
    for number, (call, place) in enumerate(zip(calls, found)):
        place = next(unclaimed, None) if place is None else place
        call = call | {"id": call["id"] or f"call{number:05}"}
        names = {"tool_call_id": call["id"], "name": call["function"]["name"]}
        pairs.append((call, None if place is None else results[place] | names))
    results[:] = [results[place] for place in unclaimed]
    return pairs
