"""The optional C++ module. Everything works without it, more slowly."""

import importlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from .build import RECORD

REINSTALL = (
    "repeat mep's `pip install` command with `--force-reinstall --no-cache-dir --no-deps` (in a "
    "clone, delete `.venv/installed` instead)"
)


class Unavailable(Exception):
    """The message says what is missing and how to get it."""


@cache
def module() -> Any:
    """Raises Unavailable unless it was built, for this MLX, and works."""
    import mlx.core as mx

    try:
        record = json.loads(Path(__file__).with_name(RECORD).read_bytes())
    except (OSError, ValueError):
        record = {"error": "this copy of mep was not installed by pip"}
    if "error" in record:
        raise Unavailable(
            f"The native module was not built: {record['error']}. With a C++20 compiler (g++ 11 "
            f"or newer, or a Mac's Command Line Tools), {REINSTALL}."
        )
    # MLX's library promises nothing between versions, and a mismatch could crash the process.
    if record["mlx"] != mx.__version__:
        raise Unavailable(
            f"The native module was built for MLX {record['mlx']}, and this is {mx.__version__}. "
            f"Run `pip install mlx=={record['mlx']}`, or upgrade mep."
        )
    try:
        native = importlib.import_module("._native", __name__)
        for name in native.instruction_sets()[:1]:
            # Fails if its bindings and MLX's don't recognise each other's arrays.
            native.Ops(name, 1).swiglu(mx.array(1.0), mx.array(1.0))
    except (ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise Unavailable(
            f"The native module doesn't load ({cause}). Please {REINSTALL}."
        ) from error
    return native
