"""Gemma 4: `<|tool_call>call:NAME{KEY:<|"|>text<|"|>,KEY:1}<tool_call|>`"""

from ..request import Request
from ..schemas import Schema, constants, kinds_of
from .base import Format, Job
from .events import Events
from .reader import Parse
from .rules import Rules, either, is_plain, literal, plain_members
from .values import GEMMA_QUOTE, quoted, read_container

_MAX_DEPTH = 4  # Deeper values are held to their schema as JSON, which the parser reads as well.


class Gemma(Format):
    openers, closer = ("<|tool_call>",), "<tool_call|>"
    enders = ("<|tool_response>", "<turn|>")
    think_markers = ("<|channel>thought", "<channel|>")
    own_notation = True
    # The template puts text after the results of the calls beside it, and ends the turn there.
    call_header = "<|tool_call>call:"

    def read_call(self, job: Job, out: Events) -> Parse[None]:
        reader = job.reader
        if not (yield from reader.take("call:")):
            return (yield from super().read_call(job, out))
        name = yield from job.read_name()
        yield from reader.expect("{")
        out.open_call(name)
        yield from read_container(reader, out.add_arguments, job.schema(name), "{")
        yield from reader.take(self.closer)
        out.close_call()

    def fix_prompt(self, prompt: str) -> str:
        """Its earlier templates leave the model's turn open when a message follows a result."""
        return prompt.replace("<tool_response|><|turn>", "<tool_response|><turn|>\n<|turn>")

    def call_rule(self, rules: Rules, request: Request, name: str) -> str:
        head = literal(f"call:{name}")
        if not request.enforces(name):
            return f'{head} "{{" {rules.up_to(self.closer)}'
        schema = Schema(request.parameters[name] | {"type": "object"})
        native = _object_rule(rules, schema, name in request.strict_tools, 0)
        arguments = native or self.arguments_rule(rules, request, name)
        return f"{head} {arguments} {literal(self.closer)}"

    def calls_rule(self, rules: Rules, request: Request) -> str:
        return either(self.call_rule(rules, request, name) for name in request.callable)


def _object_rule(rules: Rules, schema: Schema, strict: bool, depth: int) -> str | None:
    if (members := plain_members(schema)) is None:
        return None
    entries = [
        (name, f"{literal(name + ':')} {_value_rule(rules, member, strict, depth + 1)}", needed)
        for name, member, needed in members
    ]
    orders = []
    # The template sorts an object's members, and a model may also follow the schema's order.
    for order in (sorted(entries, key=lambda entry: entry[0].lower()), entries):
        # What may follow from each member on: after an earlier one, and with none before it.
        later = first = ""
        for _, entry, needed in reversed(order):
            taken = f"{entry} {later}"
            first = rules.add(taken if needed else f"{taken} | {first}" if first else f"({taken})?")
            later = rules.add(f'("," {entry}){"" if needed else "?"} {later}')
        orders.append(f'"{{" {first} "}}"')
    return rules.add(either(dict.fromkeys(orders)))


def _value_rule(rules: Rules, schema: Schema, strict: bool, depth: int) -> str:
    options = []
    for branch in schema.branches:
        kinds, listed, one = kinds_of(branch), constants(branch), Schema(branch, root=schema.root)
        native: str | None = None
        if listed and is_plain(branch):
            texts = (v.join([GEMMA_QUOTE] * 2) if isinstance(v, str) else quoted(v) for v in listed)
            native = either(map(literal, texts))
        elif "string" in kinds and is_plain(branch):
            native = f"{literal(GEMMA_QUOTE)} {rules.up_to(GEMMA_QUOTE)}"
            if others := sorted(kinds - {"string"}):
                native += f" | {rules.json({'type': others})}"
        elif depth < _MAX_DEPTH and kinds == {"array"} and is_plain(branch, "items"):
            item = _value_rule(rules, one.item(0), strict, depth + 1)
            native = f'"[" ({item} ("," {item})*)? "]"'
        elif depth < _MAX_DEPTH and kinds == {"object"} and one.names:
            native = _object_rule(rules, one, strict, depth)
        options.append(native or rules.json(branch, schema.root, strict))
    return rules.add(either(options))
