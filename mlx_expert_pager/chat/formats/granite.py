"""Granite 3's calls."""

import json

from ..messages import Message
from ..request import Request
from ..schemas import Json
from .base import Format, Job
from .events import Events
from .reader import Parse
from .rules import SPACE, Rules, either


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
