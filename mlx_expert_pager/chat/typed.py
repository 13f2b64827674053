"""Python types as JSON schemas, and an answer's JSON as an instance of its type."""

import json
from dataclasses import dataclass
from typing import Any, get_origin

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from ..errors import AnswerError, UsageError
from .schemas import Json


class _Lean(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # Every token of a title would be prefilled.


def json_schema(kind: Any) -> Json:
    return pydantic.TypeAdapter(kind).json_schema(schema_generator=_Lean)


def is_type(given: Any) -> bool:
    return isinstance(given, type) or get_origin(given) is not None


def answer_schema(kind: Any) -> Json:
    """Its objects take no further members, which a small model would invent without end."""

    def closed(node: Json) -> Json:
        has_members = node.get("type") == "object" and "properties" in node
        return (
            {**node, "additionalProperties": node.get("additionalProperties", False)}
            if has_members
            else node
        )

    try:
        return json.loads(json.dumps(json_schema(kind)), object_hook=closed)
    except (pydantic.PydanticUserError, NameError) as error:
        raise UsageError(
            f"Can't make a JSON schema of {kind!r}: {cause(error)}. Give its fields JSON types."
        ) from error


def cause(error: Exception) -> str:
    """The first sentence, without pydantic's advice and link."""
    return str(error).partition("\n")[0].partition(". ")[0].removesuffix(".")


def problems(error: pydantic.ValidationError) -> str:
    return " ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.".removeprefix(": ")
        for problem in error.errors()[:5]
    )


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer was asked to be: a type, or a JSON schema."""

    wanted: Any
    begun: str = ""  # The start of the answer, where the prompt held it.

    def parse(self, text: str) -> Any:
        """Sampling can't enforce every keyword, nor a type's own validators, so it is checked."""
        if isinstance(self.wanted, dict):
            return self._checked(self.begun + text)
        try:
            return pydantic.TypeAdapter(self.wanted).validate_json(self.begun + text)
        except pydantic.ValidationError as error:
            raise _broken(problems(error)) from error

    def _checked(self, text: str) -> Any:
        import jsonschema  # Few programs need it, and it takes memory from slots.
        import referencing

        kind = jsonschema.validators.validator_for(self.wanted, jsonschema.Draft202012Validator)
        # With a registry of its own, it fetches no address that a schema refers to.
        checker = kind(
            self.wanted, format_checker=kind.FORMAT_CHECKER, registry=referencing.Registry()
        )
        try:
            value = json.loads(text)
        except ValueError as error:
            raise _broken(f"It is not JSON: {error}.") from error
        if problem := jsonschema.exceptions.best_match(checker.iter_errors(value)):
            raise _broken(f"{problem.json_path}: {problem.message} ({problem.validator}).")
        return value


def _broken(why: str) -> AnswerError:
    return AnswerError(f"The answer doesn't follow its schema. {why} Ask again, or loosen it.")
