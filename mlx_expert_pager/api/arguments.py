"""The arguments that `Session` and `load` share."""

import os
from typing import Any

from .. import settings
from ..local_models import for_program
from ..options import Options


def resolve(
    source: str | os.PathLike[str],
    budget: str | int | None,
    resident: float | None,
    options: dict[str, Any],
) -> tuple[str | os.PathLike[str], Options, settings.ModelSettings | None]:
    """The model and the options of a load, with what the settings file says of that name."""
    given = {"budget": budget, "resident": resident} | options
    if not (named := for_program(source)):
        return source, Options.of(**given), None
    given["budget"] = None if budget == "auto" else budget
    return named.source, Options.of(**settings.layered(named.load, given)), named
