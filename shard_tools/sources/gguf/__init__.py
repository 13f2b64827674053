"""GGUF files as a source for the splitter. docs/gguf.md says what is kept and what is refused.

Only `choice` works without the optional `gguf` package, so nothing else is imported until a GGUF
file has been named.
"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import ShardError
from ..folder import Source, parse_name, split_choice
from ..hub import open_source
from . import choice

if TYPE_CHECKING:
    from .weights import Weights


def open_model(
    model: str | os.PathLike[str], revision: str | None
) -> tuple[Source, "Weights | None"]:
    """The source of a model in any format, and its weights if that format is GGUF."""
    name = parse_name(model)
    if isinstance(name, Path) and name.is_file():
        origin, file = Source(name.parent), name.name
    else:
        place, wanted = (name, None) if isinstance(name, Path) else split_choice(os.fspath(model))
        origin = open_source(place, revision)
        if not (wanted or choice.is_only_gguf(origin)):
            return origin, None
        file = choice.choose(origin, wanted)
    if not find_spec("gguf"):
        raise ShardError(
            f"{os.fspath(model)} is in GGUF format, which needs mep's `gguf` extra. Run "
            "`pip install gguf` in mep's environment."
        )
    from .source import open_gguf

    return open_gguf(origin, file)
