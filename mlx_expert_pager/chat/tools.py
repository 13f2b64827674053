"""Tools: functions and schemas as a model is shown them, and what a function takes and gives."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pydantic
from pydantic_core import to_jsonable_python

from ..errors import ToolError, UsageError
from ..pictures import Picture
from .schemas import Json
from .typed import cause, json_schema, problems

_PARAMETERS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's.
# What else they give a tool. Any other object or list may be its parameters, in a shape unknown.
_EXTRAS = {"annotations", "icons", "execution", "meta", "_meta", "outputSchema", "output_schema"}
_EXTRAS |= {"cache_control", "allowed_callers", "input_examples"}


@dataclass(frozen=True)
class Described:
    """A function that comes with its own JSON schema, and checks its own arguments."""

    name: str
    description: str
    parameters: Json
    function: Callable[..., Any]

    def __call__(self, /, **arguments: Any) -> Any:
        return self.function(**arguments)


class Content(list[Json]):
    """A result that is the parts of a message, and not data."""


def schema_of(tool: Any) -> Json:
    """In the form that chat templates expect, which is OpenAI's."""
    if isinstance(tool, Described):
        name, description, parameters = tool.name, tool.description, tool.parameters
    elif callable(tool):
        name, description, parameters = _describe(tool)
    else:
        name, description, parameters = _read(tool)
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def has_flag(tool: Any, flag: str) -> bool:
    """Of a tool that `schema_of` has accepted."""
    return isinstance(tool, dict) and bool(tool.get("function", tool).get(flag))


def bound(tool: Callable[..., Any], arguments: Json) -> Callable[[], Any]:
    """The call, with its arguments checked and converted. A wrong one is the model's to hear of."""
    if isinstance(tool, Described):
        return partial(tool.function, **arguments)
    if fixed := arguments.keys() & (tool.keywords if isinstance(tool, partial) else ()):
        raise ToolError(f"there is no argument called {min(fixed)}.")
    try:
        return partial(tool, **pydantic.validate_call(_stand_in(tool))(**arguments))
    except pydantic.ValidationError as error:
        raise ToolError(f"wrong arguments. {problems(error)}") from None


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(_code_of(function))


def content_of(result: Any) -> str | list[Json]:
    """What a function returned, as a message's content."""
    if isinstance(result, (str, Content)):
        return result
    items = result if isinstance(result, (list, tuple)) else [result]
    if any(map(_is_picture, items)):
        return [
            {"type": "image", "image": item} if _is_picture(item) else {"text": content_of(item)}
            for item in items
        ]
    return json.dumps(to_jsonable_python(result, fallback=_plain), ensure_ascii=False)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # As for NumPy's arrays.


def _is_picture(item: Any) -> bool:
    return isinstance(item, Picture) or type(item).__module__.startswith("PIL.")


def _read(tool: Any) -> tuple[str, str, Json]:
    if isinstance(tool, pydantic.BaseModel):  # As an SDK lists it.
        tool = tool.model_dump(exclude_none=True)
    given = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(given, dict) or not isinstance(name := given.get("name"), str):
        raise UsageError("A tool must be a function, or a JSON schema with a name.")
    parameters = next((given[key] for key in _PARAMETERS if given.get(key)), None)
    stray = [k for k, v in given.items() if k not in _EXTRAS and v and isinstance(v, (dict, list))]
    if parameters is None and stray:
        raise UsageError(
            f"The tool {name!r} has {stray[0]!r}, which mep doesn't know. Give a JSON schema of "
            "its arguments as parameters, input_schema or inputSchema."
        )
    if not isinstance(parameters, dict | None):
        raise UsageError(f"The parameters of the tool {name!r} must be a JSON schema.")
    return name, str(given.get("description") or ""), parameters or {"type": "object"}


def _describe(tool: Callable[..., Any]) -> tuple[str, str, Json]:
    if inspect.isasyncgenfunction(_code_of(tool)):
        raise UsageError(f"The tool {tool!r} yields its results. Have it return them.")
    try:
        parameters = json_schema(_stand_in(tool))
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        raise UsageError(
            f"Can't describe the tool {tool!r}: {cause(error)}. Give its parameters names and "
            "JSON types."
        ) from error
    parameters.pop("additionalProperties", None)
    named = tool
    while isinstance(named, partial) and not hasattr(named, "__name__"):
        named = named.func
    name = getattr(named, "__name__", type(named).__name__)
    # A class must not inherit its description: pydantic's BaseModel has a long one.
    own = named.__doc__ if inspect.isclass(named) else inspect.getdoc(named)
    return name, inspect.cleandoc(own or _code_of(tool).__doc__ or ""), parameters


def _code_of(tool: Any) -> Any:
    """The function behind a partial or a callable object."""
    while isinstance(tool, partial):
        tool = tool.func
    return tool if inspect.isroutine(tool) or inspect.isclass(tool) else type(tool).__call__


def _stand_in(tool: Callable[..., Any]) -> Callable[..., Json]:
    """A function with the parameters that the model may set, which only returns its arguments.
    Checking them apart from the call tells the model's mistakes from the tool's own."""

    def stand_in(**arguments: Any) -> Json:
        return arguments

    fixed = tool.keywords if isinstance(tool, partial) else {}
    if isinstance(tool, partial):  # Without any `__wrapped__`, whose signature would be taken.
        tool = partial(tool.func, *tool.args, **fixed)
    free = [p for p in inspect.signature(tool).parameters.values() if p.name not in fixed]
    if any(p.kind is p.POSITIONAL_ONLY for p in free):
        raise TypeError("A model gives its arguments by name.")
    free = [p for p in free if p.kind is not p.VAR_POSITIONAL]
    stand_in.__signature__ = inspect.Signature(free)  # type: ignore[attr-defined]
    stand_in.__annotations__ = {p.name: p.annotation for p in free if p.annotation is not p.empty}
    stand_in.__module__ = _code_of(tool).__module__  # Where annotations that are strings belong.
    return stand_in
