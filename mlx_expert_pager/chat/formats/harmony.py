"""gpt-oss. A reply is a series of messages, each with a header that names its channel or a tool:
`<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>`"""

import re
from typing import Any

from ..request import Request
from .base import Format, Job, State, Style
from .reader import END, Malformed, Parse
from .rules import ANYTHING, Rules, either, literal
from .values import quoted, read_container

START, CHANNEL, MESSAGE, BREAK = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
ANALYSIS, COMMENTARY, FINAL = (
    f"{CHANNEL}{c}{MESSAGE}" for c in ("analysis", "commentary", "final")
)
RECIPIENT = " to=functions."
_HEADER_STARTS = ("<|start|>", CHANNEL, MESSAGE, "<|constrain|>", "to=")
_TOOL = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Harmony(Format):
    enders = ("<|call|>", "<|return|>")
    think_markers = (ANALYSIS, BREAK)
    efforts = ("low", "medium", "high")
    own_notation, notation_nests, reasons_again = True, False, True
    # The template takes text beside a call for reasoning, and drops it after the next answer.
    call_header = START + RECIPIENT

    def read(self, job: Job) -> Parse[None]:
        reader, out = job.reader, job.out
        # An answer may speak of these markers, so it ends only at one that is in its place.
        headers = (BREAK, "<|start|>"), (BREAK, CHANNEL)
        header = ANALYSIS if job.state is State.REASONING else ""
        while True:
            if job.state is State.OPEN and (yield from reader.sees(*_HEADER_STARTS)):
                header, found = yield from reader.collect((MESSAGE,))
                if found == END:
                    return
                out.paragraph()
            job.state = State.ANSWER
            if tool := _TOOL.search(header):
                yield from self._read_arguments(job, tool[1])
                found = yield from reader.until((BREAK, START, *self.enders), len)
            elif f"{CHANNEL}analysis" in header:
                job.state = State.REASONING
                found = yield from reader.until((BREAK, START, FINAL, *self.enders), out.think)
            elif job.request.schema is None:
                found = yield from job.read_text((BREAK, END), calls=(*headers, *self.enders))
            else:
                found = yield from job.read_text()
            if found in (END, *self.enders):
                return
            job.state, header, reader.at = State.OPEN, "", reader.marker_start
            yield from reader.take(BREAK)

    def _read_arguments(self, job: Job, name: str) -> Parse[None]:
        reader, out, start = job.reader, job.out, job.reader.at
        ends = (BREAK, *self.enders)
        out.open_call(name)
        try:
            if (yield from reader.take("{")):
                yield from read_container(reader, out.add_arguments, job.schema(name), "{")
            else:  # It writes bare text for tools such as its own `python`.
                text, _ = yield from reader.collect(ends)
                reader.at = reader.marker_start
                reader.check_whole()
                key = [*job.schema(name).names, "input"][0]
                out.add_arguments(f"{{{quoted(key)}: {quoted(text)}}}" if text.strip() else "{}")
        except Malformed:
            if not reader.cut:
                reader.at = start
                yield from job.read_text(*ends)
                reader.at = reader.marker_start
            return
        out.close_call()

    def state_after(self, prompt: str, style: Style) -> State:
        return State.REASONING if prompt.endswith(ANALYSIS) else State.OPEN

    def may_be_rewritten_after(self, reply: str) -> bool:
        """The template names a call's tool before its channel, and the model after it."""
        return reply.endswith(START)

    def end_of_reasoning(self, style: Style, answer_next: bool) -> str:
        return BREAK + START + (FINAL if answer_next else "")

    def start_of_answer(self, prompt: str, reasoning: str, style: Style) -> str:
        return (ANALYSIS + reasoning + BREAK + START if reasoning else "") + FINAL

    def reply_rule(self, rules: Rules, request: Request, style: Style, state: State) -> str:
        def named(between: str) -> str:
            return either(
                f"{literal(name)} {between} {self.arguments_rule(rules, request, name)}"
                for name in request.callable
            )

        typed = rules.add(f'" "? ("<|constrain|>"? "json")? {literal(MESSAGE)}')
        channel = literal(f"{CHANNEL}commentary")
        if not request.structured:
            return f"({rules.up_to(RECIPIENT)} {named(f'{channel}? {typed}')})* {ANYTHING}"
        rest = f"{rules.up_to(BREAK)} {literal(START)}"
        options = []
        if request.callable:
            recipient = literal(RECIPIENT)
            call = (
                f"{channel} {recipient} {named(typed)} | {recipient} {named(f'{channel} {typed}')}"
            )
            options.append(call)
        if request.schema is not None and not request.must_call:
            answer = rules.json(request.schema, strict=request.strict)
            options.append(f"{literal(f'{CHANNEL}final')} {typed} {answer}")
        return f"({literal(ANALYSIS)} {rest})? {either(options)}"

    def write_preamble(self, text: str) -> str:
        return START + COMMENTARY + text + BREAK

    def template_arguments(self, request: Request) -> dict[str, Any]:
        """It always reasons, so the nearest to not doing so is its least effort."""
        return {"reasoning_effort": "low"} if request.thinks is False else {}
