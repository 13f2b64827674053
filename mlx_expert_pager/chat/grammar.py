"""Holding the output to schemas, through llguidance.

It is imported on first use, so that a chat without schemas keeps that memory for slots.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shard_tools import report

from ..errors import UsageError
from .formats.base import Format, State, Style
from .formats.rules import Rules
from .request import Request
from .schemas import Json, properties, required
from .template import unwrapped

# For each word of a vocabulary: while llguidance builds its own (measured: 900), and afterwards.
BUILDING_BYTES, VOCABULARY_BYTES = 1200, 400
MAX_OPTIONAL = 490  # Properties of one object. llguidance gives up at 499, in mid-reply.
_UNUSABLE = "The JSON schema can't be used"
_UNENFORCED = "A part of the JSON schema is not enforced"
# llguidance knows these keywords, and so fails on a value that it can't follow, such as a pattern
# that looks ahead or a bound of 64 bits.
_VALUED = ("pattern", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_UNFOLLOWED = (
    *("format", "uniqueItems", "contains", "minContains", "maxContains", "oneOf", "not", "if"),
    *("minProperties", "maxProperties", "propertyNames", "patternProperties", "unevaluatedItems"),
    *("unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
)
# Matches a JSON string, to keep it, or whitespace outside one, which the grammar would refuse.
_PADDING = re.compile(r'("(?:\\.?|[^"\\])*"?)|(?<![\w\s])\s+|\s+(?=[,}\]])')


@dataclass(frozen=True)
class Grammar:
    rules: str
    begun: str = ""  # The start of the answer, where the prompt holds it.


def enforced(request: Request) -> list[Json]:
    """The schemas that the reply is held to."""
    answer = [] if request.schema is None or request.must_call else [request.schema]
    return answer + [
        request.parameters[name] for name in request.callable if request.enforces(name)
    ]


def for_reply(request: Request, format: Format, style: Style, state: State) -> Grammar | None:
    if not enforced(request):
        return None
    return _checked(request, lambda rules, asked: format.reply_rule(rules, asked, style, state))


def for_answer(request: Request, begun: str = "") -> Grammar | None:
    """For a reply that can be nothing but the answer, or the rest of it."""
    if request.must_call:
        raise UsageError("A reply that continues a text can't be a call. Leave tool_choice out.")
    if request.schema is None:
        return None
    begun = _PADDING.sub(r"\1", begun)
    return _checked(
        request, lambda rules, asked: rules.json(asked.schema or {}, strict=asked.strict), begun
    )


def _checked(request: Request, start: Callable[[Rules, Request], str], begun: str = "") -> Grammar:
    import llguidance

    _check_width(enforced(request))
    rules, failed, notes = _compiled(lambda rules: start(rules, request))
    if failed:
        rules, failed, notes = _compiled(lambda rules: start(rules, _loosened(request)))
    if failed:
        raise UsageError(f"{_UNUSABLE}: {_brief(notes[0])!r}")
    for note in notes:
        # A note may quote the schema, and a log must hold nothing of a request.
        keywords = ", ".join(key for key in _UNFOLLOWED if _names(note, key))
        report.warn(f"{_UNENFORCED}: {keywords or 'a keyword'} can't be followed.")
    if begun:
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), rules, log_level=0)
        if not matcher.consume_tokens(list(begun.encode())):
            raise UsageError("The answer to continue doesn't start as its JSON schema demands.")
    return Grammar(rules, begun)


def _compiled(start: Callable[[Rules], str]) -> tuple[str, bool, list[str]]:
    """A grammar, whether it fails, and its error or its warnings."""
    import llguidance

    rules = Rules()
    text = rules.grammar(start(rules))
    return text, *llguidance.LLMatcher.validate_grammar_with_warnings(text)


def _loosened(request: Request) -> Request:
    """Drops the keywords whose values llguidance can't follow, except from strict schemas."""

    def fails(node: Json) -> bool:
        return _compiled(lambda rules: rules.json(node))[1]

    def followed(node: Json) -> Json:
        kind = {"type": node["type"]} if "type" in node else {}
        for key in _VALUED:
            # Only a scalar is the keyword. A dict is a property that has the same name.
            if type(node.get(key)) in (str, int, float) and fails(kind | {key: node[key]}):
                report.warn(f"{_UNENFORCED}: the value of a {key} can't be followed.")
                del node[key]
        return node

    def loose(schema: Any) -> Any:
        return json.loads(json.dumps(schema), object_hook=followed)

    forced = set(request.callable if request.must_call else ()) - request.strict_tools
    tools = [
        {"name": name, "parameters": loose(request.parameters[name])} if name in forced else tool
        for name, tool in zip(request.names, request.tools)
    ]
    schema = request.schema if request.strict else loose(request.schema)
    return replace(request, schema=schema, tools=tools)


def _check_width(nodes: list[Any]) -> None:
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict):
            if (count := len(properties(node).keys() - set(required(node)))) > MAX_OPTIONAL:
                raise UsageError(
                    f"{_UNUSABLE}: an object has {count} optional properties, and at most "
                    f"{MAX_OPTIONAL} can be followed. Make some required, or nest them."
                )
            node = list(node.values())
        if isinstance(node, list):
            nodes += (inner for inner in node if isinstance(inner, (dict, list)))


def _names(note: str, keyword: str) -> bool:
    """In a note's own prose, `not` and `if` are only words."""
    return (f'"{keyword}"' if keyword in ("not", "if") else keyword) in note


def _brief(problem: str) -> str:
    """llguidance's message, without its place in a grammar that the caller never sees. For a bad
    pattern, the cause is on a later line."""
    first, *others = problem.splitlines()
    cause = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", "".join([first, *cause]))[:300]


def vocabulary(tokenizer: Any, size: int) -> Any:
    """Every token but the ends stands for its text. llguidance would keep markers such as
    `<tool_call>` apart, and then a grammar would have to know each tokenizer's."""
    import llguidance
    import llguidance.hf

    ends, size = sorted(tokenizer.eos_token_ids), max(size, len(tokenizer))
    try:
        theirs = llguidance.hf.from_tokenizer(unwrapped(tokenizer), size, ends, slices=[])
    except ValueError as error:
        raise UsageError(f"This model's tokenizer can't be held to a schema ({error}).") from error
    texts = [theirs.decode_bytes([token]) for token in range(size)]
    del theirs
    words = llguidance.TokenizerWrapper(_Words(tokenizer.backend_tokenizer, texts, ends))
    ours = llguidance.LLTokenizer(words, size, ends)
    texts.clear()
    return ours


class _Words:
    """A tokenizer, as llguidance asks for one."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, texts: list[bytes], ends: list[int]):
        self._tokenizer, self.tokens = tokenizer, texts
        self.eos_token_id, self.special_token_ids = ends[0], ends

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids


class Constraint:
    def __init__(self, words: Any, grammar: Grammar):
        import llguidance

        self._matcher = llguidance.LLMatcher(words, grammar.rules, log_level=0)
        self._matcher.consume_tokens(words.greedy_tokenize(grammar.begun))

    def allowed(self, size: int) -> np.ndarray:
        """Which of so many tokens may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, bitorder="little")[:size].astype(bool)

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            reason = _brief(self._matcher.get_error())
            raise UsageError(f"The schema could not be followed ({reason!r}). Simplify it.")

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()
