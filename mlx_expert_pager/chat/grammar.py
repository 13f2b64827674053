"""Holding the output to a JSON schema, through llguidance.

It is imported on first use, so that a chat without schemas keeps that memory for slots.
"""

import json
from typing import Any

import numpy as np

from ..errors import PagerError, UsageError
from .request import Request

# For each word of a vocabulary: while llguidance builds its own (measured: 900), and afterwards.
BUILDING_BYTES, VOCABULARY_BYTES = 1200, 400


def schema_for(request: Request) -> dict[str, Any] | None:
    """A call that is required is written as plain JSON, whatever the model's own call format."""
    if request.tool_choice in ("auto", "none"):
        return request.schema
    calls: list[dict[str, Any]] = []
    for function in (tool["function"] for tool in request.schemas):
        if request.tool_choice in ("required", function["name"]):
            # The $id makes references inside the parameters resolve against them.
            arguments = {
                "type": "object",
                **function["parameters"],
                "$id": f"urn:tool:{len(calls)}",
            }
            properties = {"name": {"const": function["name"]}, "arguments": arguments}
            shape = {"type": "object", "properties": properties, "required": list(properties)}
            calls.append({**shape, "additionalProperties": False})
    return {"anyOf": calls}


def compile_schema(schema: dict[str, Any]) -> str:
    import llguidance

    # With free whitespace a weak model can pad for ever.
    spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), spacing)
        problem = llguidance.LLMatcher.validate_grammar(grammar)
    except (ValueError, TypeError, RecursionError) as error:
        problem = str(error)
    if problem:
        raise UsageError(f"The JSON schema can't be used: {problem.splitlines()[0][:300]}")
    return grammar


def vocabulary(tokenizer: Any, size: int) -> Any:
    import llguidance.hf

    try:
        ends = sorted(tokenizer.eos_token_ids)
        return llguidance.hf.from_tokenizer(tokenizer._tokenizer, max(size, len(tokenizer)), ends)
    except ValueError as error:
        raise UsageError(f"This model's tokenizer can't be held to a schema ({error}).") from error


class Constraint:
    def __init__(self, words: Any, grammar: str):
        import llguidance

        self._matcher = llguidance.LLMatcher(words, grammar, log_level=0)

    def allowed(self, size: int) -> np.ndarray:
        """Which of so many tokens may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, bitorder="little")[:size].astype(bool)

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            reason = self._matcher.get_error().splitlines()[0][:300]
            raise PagerError(f"The schema could not be followed ({reason}). Simplify it.")

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()
