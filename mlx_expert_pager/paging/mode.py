"""Whether a model pages with the native core, and whether its decode steps use gates."""

from enum import Enum

from shard_tools import report

from .. import native
from ..backends import Backend
from ..errors import PagerError, UsageError
from ..options import Options
from .slots import native as native_core
from .slots.probe import Verdict, probe

_verdicts: dict[tuple[str, bool], Verdict] = {}


class Mode(Enum):
    PYTHON = "the Python core, with synchronous routing"
    SYNCHRONOUS = "the native core, with synchronous routing"
    GATED = "the native core, in one graph"


def choose(options: Options, backend: Backend) -> Mode:
    asked = options.one_graph or "auto"
    try:
        if asked == "off":
            native_core.require(backend)
            return Mode.SYNCHRONOUS
        verdict = try_gate(backend)
    except native.Unavailable as error:
        if asked == "on":
            raise UsageError(f"one_graph can't be on here. {error}") from error
        return Mode.PYTHON
    if not verdict.same:
        if asked == "on":
            raise UsageError("one_graph can't be on here: it fails its probe. See `mep doctor`.")
        report.warn("Paging in one graph fails its probe here, so it is off. See `mep doctor`.")
        return Mode.PYTHON
    # Ranks exchange each layer's ids, so there the host waits for them anyway.
    return (
        Mode.GATED
        if asked == "on" or (verdict.pays and not options.distributed)
        else Mode.SYNCHRONOUS
    )


def try_gate(backend: Backend, bare: bool = False) -> Verdict:
    """Once for the process. `bare` times a round trip alone. Raises native.Unavailable."""
    native_core.require(backend)
    if (key := (backend.name, bare)) not in _verdicts:
        try:
            _verdicts[key] = probe(backend, bare)
        except (OSError, RuntimeError, PagerError) as error:
            raise native.Unavailable(f"The gate's probe could not run: {error}") from error
    return _verdicts[key]
