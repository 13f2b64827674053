"""Dataclasses that pydantic checks, with one plain sentence for what is wrong."""

import functools
import reprlib
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, dataclass_transform

import pydantic

from .errors import UsageError, unknown_option

T = TypeVar("T")
_CONFIG = pydantic.ConfigDict(strict=True, extra="forbid")
_EXPECTED = {
    "bool_type": "True or False",
    "string_type": "a string",
    "int_type": "a whole number",
    "dict_type": "a dict",
}


@dataclass_transform(frozen_default=True)
def checked(cls: type[T]) -> type[T]:
    """A frozen dataclass whose constructor raises UsageError for a value of the wrong kind."""
    made: Any = pydantic.dataclasses.dataclass(cls, config=_CONFIG, frozen=True)
    validate = made.__init__

    @functools.wraps(validate)
    def construct(self: T, /, *args: Any, **given: Any) -> None:
        try:
            validate(self, *args, **given)
        except pydantic.ValidationError as error:
            fields = made.__pydantic_fields__
            raise _explained(error, fields, dict(zip(fields, args)) | given) from None

    made.__init__ = construct
    return made


def must_be(what: str, **limits: Any) -> Any:
    """For `Annotated`. `what` ends the sentence "It must be ..." in the message."""
    return pydantic.Field(description=what, **limits)


def whole(least: int, most: int | None = None) -> Any:
    span = f"at least {least}" if most is None else f"from {least} to {most}"
    return must_be(f"a whole number, {span}", ge=least, le=most)


def number(least: float, most: float) -> Any:
    return must_be(f"a number from {least} to {most}", ge=least, le=most)


def _explained(
    error: pydantic.ValidationError, fields: dict[str, Any], given: dict[str, Any]
) -> UsageError:
    problem = error.errors()[0]
    context = problem.get("ctx", {})
    if isinstance(ours := context.get("error"), UsageError):
        return ours
    place = problem["loc"][0]
    name = list(fields)[place] if isinstance(place, int) else place
    if name not in fields:
        return unknown_option(name, list(fields))
    if expected := fields[name].description or _EXPECTED.get(problem["type"]):
        way_out = f"it must be {expected}"
    elif problem["type"] == "literal_error":
        way_out = "choose " + context["expected"].replace("'", "").replace(",", " or")
    else:
        way_out = problem["msg"].replace("Input should", "it must")
    return UsageError(f"{name} is {reprlib.repr(given[name])}; {way_out}.")


def check_npz_output(path: Path, kind: str, array: str) -> None:
    """It may replace only an empty file, or one of its own kind, which has this array."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if path.is_file():
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if f"{array}.npy" in archive.namelist():
                return
    raise UsageError(f"{path} is not a {kind}, so it was left alone. Choose another name.")
