"""What most models' replies share: reasoning between two markers, then text and calls."""

import json
import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ..messages import Message
from ..request import Request
from ..schemas import Json, Schema
from .events import Events, Finished
from .markdown import ends_in_code
from .reader import END, Malformed, Marker, Parse, Reader
from .rules import ANYTHING, SPACE, Rules, either, literal
from .values import converted, quoted, read_container, read_key, read_string, read_value

_NAME = re.compile(r"(?:\w[\w.:/-]{0,200})?")


class State(Enum):
    OPEN = auto()  # Reasoning may yet begin.
    REASONING = auto()
    ANSWER = auto()
    PLAIN = auto()  # No template made the prompt, so the reply has no markup.


@dataclass(frozen=True)
class Style:
    """How one template writes reasoning and values."""

    think_start: str | None = None
    think_end: str = ""
    before_end: str = ""  # The whitespace that it puts on each side of `think_end`.
    after_end: str = ""
    python: bool = False  # It writes True and None, not true and null.


@dataclass
class Job:
    """One reply that is being parsed, on one thread."""

    request: Request
    style: Style
    state: State
    out: Events
    begun: str = ""  # The start of the answer, where the prompt holds it.
    reader: Reader = field(default_factory=Reader)
    stopped_by: str | None = None

    def schema(self, tool: str) -> Schema:
        return Schema(self.request.parameters.get(tool, {}))

    def read_name(self) -> Parse[str]:
        odd = sorted((n for n in self.request.names if not _NAME.fullmatch(n)), key=len)
        yield from self.reader.skip_space()
        name = (yield from self.reader.take(*reversed(odd))) or (yield from self.reader.run(_NAME))
        if not name:
            raise Malformed
        return str(name)

    def read_text(self, *markers: Marker, calls: tuple[Marker, ...] = ()) -> Parse[Marker]:
        """The answer, up to one of `markers`, or one of `calls` that is not shown as code. A stop
        string ends the reply."""
        stops, reader = sorted(filter(None, self.request.stop), key=len), self.reader
        while True:
            found = yield from reader.until((*stops, *calls, *markers), self.out.say)
            follows_text = found in calls and not self.out.at_break  # And not another call.
            if not (follows_text and self.is_in_code(self.begun + self.out.text)):
                break
            self.out.say(reader.marker)
        if found in stops and found != END:
            self.stopped_by = str(found)
            raise Finished
        return found

    def is_in_code(self, before: str) -> bool:
        """Whether the marker that was just read is Markdown code, after the text `before`."""
        marker = self.reader.marker
        return ends_in_code(before + marker.removesuffix(marker.lstrip()))


class Format:
    """One family's way of writing replies. It has no state.

    This one is Qwen3's, Hermes's and Granite 4's: a call is a JSON object between tags. Every
    format accepts such an object, and a grammar asks for it where the format's own notation can't
    express a schema.
    """

    openers: tuple[str, ...] = ("<tool_call>",)
    closer = "</tool_call>"
    enders: tuple[str, ...] = ()  # They end a turn, whether or not the model's config says so.
    noise: tuple[str, ...] = ()  # Markers that mean nothing to a reader.
    think_markers: tuple[str, str] | None = None  # Where the tokenizer doesn't name them.
    efforts: tuple[str, ...] = ()  # The values of `reasoning_effort`, if the template takes any.
    own_notation = False  # Its template rewrites schemas, and needs them flattened.
    notation_nests = True  # That notation can describe a parameter's items and members.
    call_header = ""  # What its template writes before a call's name, if it misplaces text there.
    result_role = "tool"
    reasons_again = False  # Reasoning may follow text or a call.

    # Reading a reply.

    def read(self, job: Job) -> Parse[None]:
        reader, start = job.reader, job.style.think_start
        if job.state is State.OPEN and start and (yield from reader.take(start)):
            job.state = State.REASONING
        drafts, meant = Events(), False
        if job.state is State.REASONING:
            meant = yield from self._read_reasoning(job, drafts)
            job.state = State.ANSWER
            yield from reader.skip_space()
        job.state = State.ANSWER
        yield from self._read_answer(job)
        if not reader.cut and (meant or not (job.out.text or job.out.calls)):
            for call in drafts.calls:
                if all((c.name, c.arguments) != (call.name, call.arguments) for c in job.out.calls):
                    job.out.add_call(call.name, call.arguments_json)

    def read_call(self, job: Job, out: Events) -> Parse[None]:
        """From after the opener to after the closer."""
        yield from self.read_json_call(job, out)
        yield from job.reader.take(self.closer)
        out.close_call()

    def read_json_call(self, job: Job, out: Events) -> Parse[None]:
        """Reads `{"name": ..., "arguments": ...}`. The caller closes the call."""
        reader, name, written = job.reader, list[str](), False
        unknown = False  # A key that may hold its arguments, or be one of them.
        early: list[str] = []  # Arguments that can't be passed on as they come.
        yield from reader.expect("{")
        while not (yield from reader.take("}")):
            if written and (yield from reader.sees(self.closer, END)):
                break
            key = yield from read_key(reader, Schema())
            arguments = key in ("arguments", "parameters") and not (written or early)
            if key == "name" and not name:
                yield from read_string(
                    reader, name.append, str((yield from reader.expect('"', "'")))
                )
            elif arguments and name and (yield from reader.take("{")):
                out.open_call(tool := "".join(name))
                yield from read_container(reader, out.add_arguments, job.schema(tool), "{")
                written = True
            else:
                unknown |= not (arguments or key in ("id", "type"))
                yield from read_value(reader, early.append if arguments else len, Schema())
            yield from reader.take(",")
        if not written:
            value = json.loads("".join(early) or "{}") or {}
            text = value.strip() if isinstance(value, str) else json.dumps(value)
            if not name or not text.startswith("{") or (unknown and not early):
                raise Malformed
            out.open_call(tool := "".join(name))
            out.add_arguments(converted(text, job.schema(tool)))

    def _read_reasoning(self, job: Job, drafts: Events) -> Parse[bool]:
        """A call inside reasoning may be only a plan, so it goes to `drafts`. Returns whether the
        reasoning ended with such calls, which shows that they were meant."""
        reader, style = job.reader, job.style
        ends = (style.before_end + style.think_end, style.think_end, *self.enders, END)
        yield from reader.skip_space()
        while (yield from reader.until((*ends, *self._starts(job)), job.out.think)) not in ends:
            # Under a grammar that asks for a call, one that is opened here is the whole reply.
            if not job.request.structured and job.is_in_code(job.out.reasoning):
                job.out.think(reader.marker)
                continue
            start, resume, job.state = reader.marker_start, reader.at, State.ANSWER
            try:
                yield from self.read_call(job, drafts)
                while (yield from reader.take(*self.openers)):
                    resume = reader.at
                    yield from self.read_call(job, drafts)
                if (yield from reader.take(*ends[1:])):
                    return True
            except Malformed:
                reader.at = resume
            job.state = State.REASONING
            job.out.think(reader.text[start : reader.at])
        return False

    def _read_answer(self, job: Job) -> Parse[None]:
        reader, out, starts = job.reader, job.out, self._starts(job)
        if job.request.schema is not None and not (yield from reader.sees(*starts)):
            yield from job.read_text()  # A marker in JSON is part of a string.
            return
        # An end token never arrives as text, so the whitespace before it is dropped at END.
        ends = tuple(("", ender) for ender in (*self.enders, END) if self.enders)
        while True:
            found = yield from job.read_text(*ends, *self.noise, calls=starts)
            if found in (END, *ends):
                return
            start, resume = reader.marker_start, reader.at
            if found in starts:
                try:
                    yield from self.read_call(job, out)
                    out.paragraph()
                except Malformed:
                    if reader.cut:
                        return
                    reader.at = resume
                    out.say(reader.text[start:resume])
                    continue
            yield from reader.skip_space()

    def _starts(self, job: Job) -> tuple[Marker, ...]:
        """A call's start, with the whitespace before it, which the template will write again."""
        return tuple(("", opener) for opener in self.openers) if job.request.names else ()

    # Steering a reply.

    def state_after(self, prompt: str, style: Style) -> State:
        thinks = style.think_start and prompt.rstrip().endswith(style.think_start)
        return State.REASONING if thinks else State.OPEN

    def may_be_rewritten_after(self, reply: str) -> bool:
        """Whether the template may write what comes next otherwise than the model does: a call's
        arguments in another order, say. The next prompt would then part from the reply here."""
        return reply.endswith(self.openers)

    def end_of_reasoning(self, style: Style, answer_next: bool) -> str:
        """Without `answer_next`, a call may follow it too."""
        return style.before_end + style.think_end + style.after_end

    def start_of_answer(self, prompt: str, reasoning: str, style: Style) -> str:
        """What leads from the end of `prompt`, through `reasoning`, to the answer's first word."""
        if self.state_after(prompt, style) is State.REASONING:
            return reasoning + self.end_of_reasoning(style, True)
        if reasoning and style.think_start:
            opening = style.think_start + style.before_end
            return opening + reasoning + self.end_of_reasoning(style, True)
        return ""

    def reply_rule(self, rules: Rules, request: Request, style: Style, state: State) -> str:
        """The grammar of a whole reply. A `state` of ANSWER rules reasoning out."""
        call = self.calls_rule(rules, request) if request.callable else ""
        if not request.structured:
            return f"({rules.up_to(*self.openers)} {call})* {ANYTHING}"
        options = []
        if call:
            call = rules.add(call)
            opened = f"{either(map(literal, self.openers))} {call}"
            several = request.parallel_tool_calls and not request.must_call
            options.append(f"{opened} ({SPACE} {opened})*" if several else opened)
        if request.schema is not None and not request.must_call:
            options.append(rules.json(request.schema, strict=request.strict))
        answer = rules.add(either(options))
        if state is State.ANSWER or not style.think_start:
            return f"{SPACE} {answer}" if call else answer
        reasoning = f"{rules.up_to(style.think_end)} {SPACE} {answer}"
        if call:
            reasoning = f"{reasoning} | {rules.up_to(*self.openers)} {call}"
        if state is State.REASONING:
            return reasoning
        return f"{literal(style.think_start)} ({reasoning}) | {answer}"

    def calls_rule(self, rules: Rules, request: Request) -> str:
        """What follows an opener."""
        calls = either(self.call_rule(rules, request, name) for name in request.callable)
        return f"{SPACE} {calls} {SPACE} {literal(self.closer)}"

    def call_rule(self, rules: Rules, request: Request, name: str) -> str:
        head = literal(f'{{"name": {quoted(name)}, "arguments": ')
        return f'{head} {self.arguments_rule(rules, request, name)} "}}"'

    def arguments_rule(self, rules: Rules, request: Request, name: str) -> str:
        parameters = request.parameters[name] if request.enforces(name) else {}
        return rules.json({"type": "object", **parameters}, strict=name in request.strict_tools)

    # Writing a conversation.

    def write_calls(self, calls: list[Json]) -> str:
        """For a template that doesn't write them."""
        objects = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
        return "\n".join(f"{self.openers[0]}\n{text}\n{self.closer}" for text in objects)

    def how_to_call(self) -> str:
        """For a template that doesn't say it."""
        example = {"function": {"name": "the tool's name", "arguments": {"a parameter": "..."}}}
        return f"To use a tool, answer in this form:\n{self.write_calls([example])}"

    def explains_calls(self, messages: list[Message]) -> bool:
        """Whether a template that lists the tools also says how to call them."""
        return True

    def write_preamble(self, text: str) -> str:
        """Text that comes before a call, for a format with a `call_header`."""
        return text

    def fix_prompt(self, prompt: str) -> str:
        return prompt

    def template_arguments(self, request: Request) -> dict[str, Any]:
        return {} if request.thinks is None else {"enable_thinking": request.thinks}
