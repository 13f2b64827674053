"""Whether a model pages with the native core, and whether its decode steps use gates."""

from enum import Enum

from shard_tools import report

from .. import native
from ..backends import Backend
from ..errors import PagerError, UsageError
from ..options import Options
from .slots import native as native_core
from .slots.probe import gate_works, round_trips

__all__ = ["Mode", "choose", "round_trips", "try_gate"]
_works: dict[str, bool] = {}  # By backend, once it has been probed.


class Mode(Enum):
    PYTHON = "the Python core, with synchronous routing"
    SYNCHRONOUS = "the native core, with synchronous routing"
    GATED = "the native core, in one graph"


def choose(options: Options, backend: Backend) -> Mode:
    asked = options.one_graph or "auto"
    if hazard := backend.gate_hazard():
        if asked == "on":
            raise UsageError(f"one_graph can't be on here: {hazard}.")
        asked = "off"
    try:
        if asked == "off":
            native_core.require(backend)
            return Mode.SYNCHRONOUS
        works = try_gate(backend)
    except native.Unavailable as error:
        if asked == "on":
            raise UsageError(f"one_graph can't be on here. {error}") from error
        return Mode.PYTHON
    if not works:
        if asked == "on":
            raise UsageError("one_graph can't be on here: it fails its probe. See `mep doctor`.")
        report.warn("Paging in one graph fails its probe here, so it is off. See `mep doctor`.")
        return Mode.PYTHON
    # Ranks exchange each layer's ids, so there the host waits for them anyway.
    return Mode.SYNCHRONOUS if options.distributed and asked != "on" else Mode.GATED


def try_gate(backend: Backend) -> bool:
    """Whether it gives the right numbers here. Raises native.Unavailable."""
    native_core.require(backend)
    if backend.name not in _works:
        try:
            _works[backend.name] = gate_works(backend)
        except (OSError, RuntimeError, PagerError) as error:
            raise native.Unavailable(f"The gate's probe could not run: {error}") from error
    return _works[backend.name]
