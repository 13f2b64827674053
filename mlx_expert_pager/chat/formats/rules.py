"""Writing a grammar in llguidance's Lark notation."""

import json
import re
from collections.abc import Iterable

from ..schemas import Json, Schema, constants, kinds_of, properties, required

ANYTHING, SPACE = "ANYTHING", "SPACE?"
# With free whitespace a weak model can pad for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NOTES = {
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$comment",
    "$defs",
    "definitions",
}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


class Rules:
    """Owns the rules so far. Each method returns an expression for further rules to use."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        lines = [f"{name}{option}: {body}" for (body, option), name in self._names.items()]
        terminals = ["ANYTHING: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
        return "\n".join([f"start: {start}", *lines, *terminals])

    def add(self, body: str, option: str = "") -> str:
        return self._names.setdefault((body, option), f"rule_{len(self._names)}")

    def up_to(self, *markers: str) -> str:
        """Any text, and the first of `markers` in it."""
        return self.add(f"{ANYTHING} {either(map(literal, markers))}", "[lazy]")

    def json(self, node: Json, root: Json | None = None, strict: bool = False) -> str:
        """Unless `strict`, keywords that can't be enforced are passed over, with a warning."""
        if root and "$ref" in json.dumps(node):
            node = {key: root[key] for key in ("$defs", "definitions") if key in root} | node
        return self.add(
            f"%json {json.dumps(node | {'x-guidance': _STYLE | {'lenient': not strict}})}"
        )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def is_plain(branch: Json, *keywords: str) -> bool:
    """Whether it asks for nothing but a type, listed values and these `keywords`."""
    return branch.keys() <= {"type", "enum", "const", "nullable", *keywords, *_NOTES}


def plain_members(schema: Schema) -> list[tuple[str, Schema, bool]] | None:
    """Each member's name, schema and whether it is required, if an object asks for no more."""
    branch = schema.branches[0]
    plain = is_plain(branch, "properties", "required", "additionalProperties")
    if len(schema.branches) > 1 or not plain or branch.get("additionalProperties"):
        return None
    needed = set(required(branch))
    if constants(branch) or kinds_of(branch) != {"object"} or needed - properties(branch).keys():
        return None
    if _OTHER_REFERENCE.search(json.dumps(branch)):
        return None  # It would lead elsewhere once a member's schema stands alone.
    return [(name, schema.member(name), name in needed) for name in properties(branch)]
