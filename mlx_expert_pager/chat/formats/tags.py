"""Formats that put each argument between tags, unquoted, so only its schema gives its type."""

import re

from ..request import Request
from ..schemas import Schema, constants, kinds_of
from .base import Format, Job
from .events import Events
from .reader import END, Malformed, Marker, Parse
from .rules import SPACE, Rules, either, is_plain, literal, plain_members
from .values import Unquoted, quoted

_LINE_BREAK = re.compile(r"\n?")


class Tagged(Format):
    """A value ends only where the rest of the call can follow, so it may hold any one tag."""

    name_tags: tuple[str, str]
    key_tags: tuple[str, str]
    value_tags: tuple[str, str]
    padding = ""  # On each side of a value.
    last_tags: tuple[str, ...]

    def read_call(self, job: Job, out: Events) -> Parse[None]:
        reader = job.reader
        if (yield from reader.sees("{")):
            return (yield from super().read_call(job, out))
        yield from reader.expect(self.name_tags[0])
        yield from self._read_function(job, out, (yield from job.read_name()))

    def _read_function(self, job: Job, out: Events, name: str) -> Parse[None]:
        """From after its name."""
        reader = job.reader
        yield from reader.expect(self.name_tags[1])
        key_start, schema, count = self.key_tags[0], job.schema(name), 0
        # Models sometimes leave closing tags out.
        closings = (self.last_tags, (self.closer,), (*self.last_tags[:-1], END))
        found = yield from reader.expect(key_start, *closings)
        ends = self._value_ends(closings)
        out.open_call(name)
        out.add_arguments("{")
        while found[-1] == key_start or found == key_start:
            key, found = yield from reader.collect((self.key_tags[1], "\n"))
            if found != self.key_tags[1]:
                raise Malformed
            if self.padding:
                yield from reader.run(_LINE_BREAK)
            else:
                yield from reader.expect(self.value_tags[0])
            out.add_arguments(f"{', ' if count else ''}{quoted(key)}: ")
            value = Unquoted(out.add_arguments, schema.member(key), job.style.python)
            if (found := (yield from reader.until(ends, value.feed))) == END:
                raise Malformed
            value.close()
            count += 1
        if found[-1] == END:
            reader.check_whole()
        out.add_arguments("}")
        out.close_call()

    def _value_ends(self, closings: tuple[tuple[str, ...], ...]) -> tuple[Marker, ...]:
        end = self.value_tags[1]
        followers = ((self.key_tags[0],), *closings, (END,))
        proper = [(pad + end, *rest) for pad in (self.padding, "") for rest in followers]
        return (
            *dict.fromkeys(proper),
            (self.padding + self.last_tags[0], *self.last_tags[1:], END),
        )

    def call_rule(self, rules: Rules, request: Request, name: str) -> str:
        head = literal(name.join(self.name_tags))
        tail = " ".join(f"{SPACE} {literal(tag)}" for tag in self.last_tags[:-1])
        end = self.padding + self.value_tags[1]
        if not request.enforces(name):
            member = f"{SPACE} {literal(self.key_tags[0])} {rules.up_to(self.value_tags[1])}"
            return f"{head} ({member})* {tail}"
        members, parts = plain_members(Schema(request.parameters[name] | {"type": "object"})), []
        for key, schema, needed in members or ():
            if (
                value := self._value_rule(rules, schema, end, name in request.strict_tools)
            ) is None:
                break
            start = literal(key.join(self.key_tags) + self.padding)
            if self.value_tags[0]:
                start += f" {SPACE} {literal(self.value_tags[0])}"
            parts.append(f"({SPACE} {start} {value}){'' if needed else '?'}")
        if members is None or len(parts) < len(members):
            return super().call_rule(rules, request, name)
        return f"{head} {' '.join(parts)} {tail}"

    def _value_rule(self, rules: Rules, schema: Schema, end: str, strict: bool) -> str | None:
        """With its closing tag. None for a string that has a pattern or the like to follow."""
        options = []
        for branch in schema.branches:
            if "string" not in kinds_of(branch):
                options.append(f"{rules.json(branch, schema.root, strict)} {literal(end)}")
            elif not is_plain(branch):
                return None
            elif listed := constants(branch):
                options += [literal((v if isinstance(v, str) else quoted(v)) + end) for v in listed]
            else:
                return rules.up_to(end)
        python = {"boolean": ("True", "False"), "null": ("None",)}
        unlisted = [kinds_of(b) for b in schema.branches if not constants(b)]
        words = [w for kind in python if any(kind in k for k in unlisted) for w in python[kind]]
        if not schema.allows("string"):
            options += [literal(word + end) for word in words]
        return either(options)


class QwenXml(Tagged):
    """Qwen3-Coder, Qwen3.5 and 3.6, Nemotron 3:
    `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`"""

    name_tags, key_tags, value_tags = (
        ("<function=", ">"),
        ("<parameter=", ">"),
        ("", "</parameter>"),
    )
    padding, last_tags = "\n", ("</function>", "</tool_call>")

    def _starts(self, job: Job) -> tuple[Marker, ...]:
        """Qwen3-Coder often leaves the opener out."""
        return (*super()._starts(job), ("", self.name_tags[0])) if job.request.names else ()

    def read_call(self, job: Job, out: Events) -> Parse[None]:
        reader, request = job.reader, job.request
        if reader.text.endswith(self.openers, 0, reader.at):
            return (yield from super().read_call(job, out))
        failed_already = reader.text.endswith(self.openers, 0, reader.marker_start)
        name = yield from job.read_name()
        # A grammar holds only the calls that have their opener.
        if failed_already or name not in request.names or name in request.strict_tools:
            raise Malformed
        yield from self._read_function(job, out, name)


class Glm(Tagged):
    """GLM-4.5 and later, Laguna:
    `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`"""

    name_tags, key_tags = ("", ""), ("<arg_key>", "</arg_key>")
    value_tags, last_tags = ("<arg_value>", "</arg_value>"), ("</tool_call>",)
    enders = ("<|observation|>",)


class Laguna(Glm):
    enders = ("</assistant>",)
