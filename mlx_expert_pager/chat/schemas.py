"""What a JSON schema says of a value's type. Schemas come unchecked, so any shape may be met."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]
KINDS = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_MAX_BRANCHES, _MAX_DEPTH = 256, 16
_MAX_GROWTH = 8  # Of a schema whose references are filled in. They can multiply it without end.
_KIND_OF_TYPE = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}


def kind_of(value: Any) -> str:
    return "null" if value is None else _KIND_OF_TYPE.get(type(value), "object")


class Schema:
    """A value that may follow any of `nodes`. Its `branches` have no unions and no references."""

    def __init__(self, *nodes: Any, root: Any = None):
        self.nodes, self.root = nodes, nodes[0] if root is None and nodes else root
        found = (branch for node in nodes for branch in self._branches(node, 0))
        self.branches = list(islice(found, _MAX_BRANCHES)) or [{}]
        self.kinds = frozenset().union(*map(kinds_of, self.branches))

    def allows(self, kind: str) -> bool:
        return kind in self.kinds or (kind == "integer" and "number" in self.kinds)

    def lists(self, text: str) -> bool:
        """Whether an enum or a const names this string."""
        return any(text in (constants(branch) or ()) for branch in self.branches)

    @property
    def names(self) -> list[str]:
        return [name for branch in self.branches for name in properties(branch)]

    def member(self, name: str) -> "Schema":
        """The schema of a member. In a union, only the branches that describe it count."""
        objects = [branch for branch in self.branches if "object" in kinds_of(branch)]
        found = [properties(b).get(name, b.get("additionalProperties")) for b in objects]
        nodes = [node for i, node in enumerate(found) if node not in (None, False, *found[:i])]
        return Schema(*nodes, root=self.root)

    def item(self, index: int) -> "Schema":
        nodes = []
        for branch in (branch for branch in self.branches if "array" in kinds_of(branch)):
            first = branch.get("prefixItems", branch.get("items"))
            listed = isinstance(first, list) and index < len(first)
            nodes.append(first[index] if listed else branch.get("items"))  # type: ignore[index]
        return Schema(*nodes, root=self.root)

    def _branches(self, node: Any, depth: int) -> Iterator[Json]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            yield {}
            return
        key = next((k for k in ("$ref", "allOf", "anyOf", "oneOf") if node.get(k)), None)
        if key is None:
            yield node
            return
        value, rest = node[key], {k: v for k, v in node.items() if k != key}
        members = value if isinstance(value, list) else [self.resolve(value)]
        if key == "allOf":
            rest, members = rest | {"allOf": members[1:]}, members[:1]
        for member in members:
            for branch in self._branches(member, depth + 1):
                yield from self._branches(_merged(branch, rest), depth + 1)

    def resolve(self, reference: Any) -> Any:
        node = self.root
        for step in unquote(str(reference)).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            node = node.get(step) if isinstance(node, dict) else None
        return node if str(reference).startswith("#") else None


def properties(branch: Json) -> Json:
    found = branch.get("properties")
    return found if isinstance(found, dict) else {}


def required(branch: Json) -> list[str]:
    found = branch.get("required")
    return [name for name in found if isinstance(name, str)] if isinstance(found, list) else []


def constants(branch: Json) -> list[Any] | None:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) and listed else None


def kinds_of(branch: Json) -> frozenset[str]:
    named = branch.get("type")
    if listed := constants(branch):
        named = list({kind_of(value) for value in listed})
    elif named is None:
        named = "object" if "properties" in branch else "array" if "items" in branch else None
    kinds = KINDS.intersection(map(str, named if isinstance(named, list) else [named])) or KINDS
    return kinds | {"null"} if branch.get("nullable") else kinds


def flattened(parameters: Json, nests: bool) -> Json:
    """For templates that write schemas in a notation of their own, and know only single types.

    References are filled in, and what such a notation can't say goes into the description. Unless
    it `nests`, that is also what a parameter's items and members look like.
    """
    unsaid = ["prefixItems", "additionalProperties", "patternProperties"]
    unsaid += [] if nests else ["items", "properties"]

    def flat(schema: Schema, depth: int) -> Json:
        branches = [b for b in schema.branches if kinds_of(b) != {"null"}] or schema.branches
        branch, kinds = branches[0], sorted(schema.kinds - {"null"}) or ["null"]
        node: Json = {"type": kinds[0]} if len(kinds) == 1 else {}
        notes = [str(branch.get("description") or "")]
        shapes = [{k: v for k, v in b.items() if k != "description"} for b in branches]
        listed = constants(branch)
        if len(branches) > 1 or (len(kinds) > 1 and schema.kinds != KINDS):
            notes.append(f"One of: {json.dumps(shapes, ensure_ascii=False)}")
        elif listed and kinds == ["string"]:
            node["enum"] = [value for value in listed if value is not None]
        elif listed:
            notes.append(f"One of: {json.dumps(listed, ensure_ascii=False)}")
        elif depth < _MAX_DEPTH // 2:
            if (nests or depth == 1) and any(_says_more(branch, key) for key in unsaid):
                notes.append(f"Schema: {json.dumps(shapes[0], ensure_ascii=False)}")
            if members := properties(branch):
                node["properties"] = {
                    name: flat(schema.member(name), depth + 1) for name in members
                }
                node["required"] = required(branch)
            if kinds == ["array"] and isinstance(branch.get("items"), dict):
                node["items"] = flat(Schema(branch["items"]), depth + 1)
        if "null" in schema.kinds != KINDS:
            node["nullable"] = True
        if "default" in branch:
            # gpt-oss's template joins an enum's default to a string as it is.
            default = branch["default"]
            as_text = "enum" in node and not isinstance(default, str)
            node["default"] = json.dumps(default) if as_text else default
        return node | ({"description": " ".join(filter(None, notes))} if any(notes) else {})

    # No notation has a place for a union of whole objects, so all their members are listed.
    root = Schema(_filled(parameters))
    members = {name: flat(root.member(name), 1) for name in dict.fromkeys(root.names)}
    needed = [name for name in members if all(name in required(b) for b in root.branches)]
    return {"type": "object", "properties": members, "required": needed}


def _says_more(branch: Json, key: str) -> bool:
    """Whether `key` holds a schema, beyond the mere type of an array's items."""
    inner = branch.get(key)
    if key == "items" and isinstance(inner, dict):
        return bool(inner.keys() - {"type"})
    return isinstance(inner, (dict, list)) and bool(inner)


def _filled(parameters: Json) -> Json:
    """With its references inlined. One that is cyclic, or too large, keeps only its type."""
    root, room = Schema(parameters), _MAX_GROWTH * len(json.dumps(parameters))

    def fill(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal room
        if not isinstance(node, dict):
            return [fill(item, within) for item in node] if isinstance(node, list) else node
        if not isinstance(reference := node.get("$ref"), str):
            return {key: fill(value, within) for key, value in node.items()}
        target = target if isinstance(target := root.resolve(reference), dict) else {}
        if reference in within or room <= 0:
            target = {"type": target["type"]} if isinstance(target.get("type"), str) else {}
        room -= len(json.dumps(target))
        rest = {key: value for key, value in node.items() if key != "$ref"}
        return fill(_merged(target, rest), (*within, reference))

    return fill({k: v for k, v in parameters.items() if k not in ("$defs", "definitions")}, ("#",))


def _merged(branch: Json, rest: Json) -> Json:
    """What both ask for. The members of `rest` come first, and it wins where they differ."""
    both = {
        "properties": properties(rest) | properties(branch) | properties(rest),
        "required": list(dict.fromkeys(required(rest) + required(branch))),
    }
    return branch | rest | {key: part for key, part in both.items() if part}
