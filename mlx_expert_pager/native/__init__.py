"""The optional C++ module. Everything works without it, more slowly."""

import importlib
from functools import cache
from typing import Any

REINSTALL = (
    "repeat mep's install command, with `--reinstall --no-cache` for uv, `--force` for pipx, or "
    "`--force-reinstall --no-cache-dir` for pip"
)


class Unavailable(Exception):
    """The message says what is missing and how to get it."""


@cache
def module() -> Any:
    """Raises Unavailable unless it was built, for this MLX, and works."""
    import mlx.core as mx  # First, so that the loader finds MLX's library among those loaded.

    try:
        native = importlib.import_module("._native", __name__)
        # MLX's library promises nothing between versions, and a mismatch could crash the process.
        if mx.__version__ != native.MLX_VERSION:
            raise Unavailable(
                f"The native module was built for MLX {native.MLX_VERSION}, and this is "
                f"{mx.__version__}. To build it again, {REINSTALL}."
            )
        native.accept(mx.array(0))
    except ModuleNotFoundError:
        raise Unavailable(
            "The native module was not built. It needs a C++20 compiler: on a Mac, run "
            f"`xcode-select --install`; on Linux, get g++ 11 or newer. Then {REINSTALL}. If that "
            "doesn't help, `-v` shows the compiler's messages."
        ) from None
    except (ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise Unavailable(
            f"The native module doesn't load ({cause}). To build it again, {REINSTALL}."
        ) from error
    return native
