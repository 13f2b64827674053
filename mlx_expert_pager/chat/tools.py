"""Python functions as tools."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

import pydantic

from ..errors import UsageError

Tool = Callable[..., Any] | dict[str, Any]


def schema_of(tool: Tool) -> dict[str, Any]:
    """In the form that chat templates expect, which is OpenAI's."""
    if callable(tool):
        try:
            parameters = pydantic.TypeAdapter(cast(Any, tool)).json_schema()
            name = tool.__name__
        except (pydantic.PydanticUserError, AttributeError) as error:
            raise UsageError(
                f"Can't describe the tool {tool!r}. Give its parameters JSON types."
            ) from error
        parameters.pop("additionalProperties", None)
        for parameter in parameters.get("properties", {}).values():
            parameter.pop("title", None)  # Every token of it would be prefilled.
        function = {
            "name": name,
            "description": inspect.getdoc(tool) or "",
            "parameters": parameters,
        }
        return {"type": "function", "function": function}
    given = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise UsageError("A tool must be a function, or a JSON schema with a name.")
    parameters = given.get("parameters") or given.get("input_schema") or {"type": "object"}
    if not isinstance(parameters, dict):
        raise UsageError(f"The parameters of the tool {given['name']} must be a JSON schema.")
    function = {"name": given["name"], "description": str(given.get("description") or "")}
    return {"type": "function", "function": {**function, "parameters": parameters}}


def has_flag(tool: Tool, flag: str) -> bool:
    """Of a tool that `schema_of` has accepted."""
    return isinstance(tool, dict) and bool(tool.get("function", tool).get(flag))


def run(functions: Mapping[str, Callable[..., Any]], name: str, arguments: dict[str, Any]) -> str:
    """A failure is the tool's result too, so that the model can correct itself."""
    if name not in functions:
        return f"Error: there is no tool called {name}. There are {', '.join(functions)}."
    try:
        result = pydantic.validate_call(functions[name])(**arguments)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return result if isinstance(result, str) else json.dumps(result, default=str)
    except Exception as error:
        return f"Error: {type(error).__name__}: {error}"
