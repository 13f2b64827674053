"""Granite 3's calls, and those of the families that only mlx-lm parses."""

import json
from collections.abc import Callable
from typing import Any

from ..messages import Message
from ..request import Request
from ..schemas import Json
from .base import Format, Job
from .events import Events
from .reader import END, Malformed, Parse
from .rules import SPACE, Rules, either
from .values import converted


class Granite(Format):
    """`<|tool_call|>[{"name": ..., "arguments": {...}}]`"""

    # The small Granites often write the second, though their template asks for the first.
    openers = ("<|tool_call|>", "<tool_call>")
    result_role = "tool_response"

    def read_call(self, job: Job, out: Events) -> Parse[None]:
        reader = job.reader
        listed = yield from reader.take("[")
        while True:
            yield from self.read_json_call(job, out)
            if not (listed and (yield from reader.sees((",", "{")))):
                break
            out.close_call()
            yield from reader.take(",")
        yield from reader.take("]")
        out.close_call()
        yield from reader.take(self.closer)

    def calls_rule(self, rules: Rules, request: Request) -> str:
        call = rules.add(either(self.call_rule(rules, request, name) for name in request.callable))
        several = request.parallel_tool_calls and not request.must_call
        more = f'(", " {call})*' if several else ""
        return f'{SPACE} "[" {call} {more} "]"'

    def write_calls(self, calls: list[Json]) -> str:
        return self.openers[0] + json.dumps([c["function"] for c in calls], ensure_ascii=False)

    def explains_calls(self, messages: list[Message]) -> bool:
        """Only in the system prompt that it writes when there is none."""
        return messages[0]["role"] != "system"


class Delegated(Format):
    """A call is parsed by mlx-lm once it is whole, so its arguments don't stream."""

    def __init__(self, opener: str, closer: str, parse: Callable[..., Any], noise: tuple[str, ...]):
        self.openers, self.closer, self._parse, self.noise = (opener,), closer, parse, noise

    def read_call(self, job: Job, out: Events) -> Parse[None]:
        text, found = yield from job.reader.collect((self.closer or END,))
        if found == END:
            job.reader.check_whole()
        try:
            plain = text.lstrip().startswith('{"name"')
            parsed = json.loads(text) if plain else self._parse(text, job.request.schemas)
            calls = []
            for call in parsed if isinstance(parsed, list) else [parsed]:
                given = call.get("arguments") or {}
                arguments = json.dumps(dict(json.loads(given) if isinstance(given, str) else given))
                name = str(call["name"])
                calls.append((name, converted(arguments, job.schema(name)), call.get("id")))
        except Exception as error:  # Each of mlx-lm's parsers fails in its own way.
            raise Malformed from error
        if not calls:
            raise Malformed
        for call in calls:
            out.add_call(*call)
