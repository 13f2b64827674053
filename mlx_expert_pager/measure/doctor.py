"""`mep doctor`: does mep work on this machine? The report is meant for bug reports."""

import platform
import resource
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from shard_tools.report import size

from . import disk

if TYPE_CHECKING:
    from ..memory.system import System

PACKAGES = ("mlx-expert-pager", "mlx", "mlx-lm", "huggingface_hub", "transformers", "numpy")
BUILDS = ("mlx-cpu", "mlx-metal", "mlx-cuda-12", "mlx-cuda-13")
Result = tuple[bool, str]


def checks() -> Iterator[tuple[str, bool, str]]:
    steps: dict[str, Callable[[], Result]] = {
        "system": _system,
        "packages": lambda: (True, ", ".join(_installed(PACKAGES))),
        "MLX build": _build,
        "backend": _backend,
        "native": _native,
        "slot writes": _writes,
        "one graph": _one_graph,
        "exactness": _exactness,
        "footprint": lambda: _memory("footprint"),
        "pressure": lambda: _memory("pressure"),
        "no memory": lambda: _memory("out_of_memory"),
        "budget": lambda: _memory("budget"),
        "disk": lambda: (True, f"{size(disk.read_rate([]))}/s, uncached"),
    }
    for name, step in steps.items():
        try:
            yield name, *step()
        except Exception as error:  # A broken install is what this is for.
            yield name, False, f"{type(error).__name__}: {(str(error).splitlines() or [''])[0]}"


def _installed(names: tuple[str, ...]) -> list[str]:
    found = []
    for name in names:
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    return found


def _system() -> Result:
    system = f"{platform.platform()}, Python {platform.python_version()}"
    memory, files = size(psutil.virtual_memory().total), resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        True,
        f"{system}, {memory}, {files[0]} open files",
    )


def _build() -> Result:
    builds = _installed(BUILDS)
    if len(builds) > 1:
        names = " ".join(build.split()[0] for build in builds)
        return False, f"these overwrite each other. Run `pip uninstall {names}`, then install one."
    return True, builds[0] if builds else "not from a wheel"


def _backend() -> Result:
    system = _this_system()
    limit, why = system.ceiling()
    return (
        True,
        f"{system.backend.describe()}; {why} {size(limit)}; mep takes {size(system.footprint())}",
    )


def _native() -> Result:
    """Its absence is no failure, since everything works without it."""
    from .. import backends, native

    try:
        native.module()
    except native.Unavailable as error:
        return True, f"not in use, so the kernels are MLX's. {error}"
    return True, f"loaded; the kernels are {backends.choose().kernels}"


def _writes() -> Result:
    name = _this_system().backend.slot_memory().name
    return True, name + (": the slow fallback, please report it" if name == "copied" else "")


def _one_graph() -> Result:
    from .. import native
    from ..paging.mode import round_trips, try_gate

    backend = _this_system().backend
    if hazard := backend.gate_hazard():
        return True, f"not in use: {hazard}"
    try:
        works = try_gate(backend)
    except native.Unavailable as error:
        return True, f"not in use, so layers wait for their routers. {error}"
    if not works:
        return False, "its probe gives WRONG results, so it stays off. Please report it."
    gate, without = (f"{1e6 * seconds:.0f} µs" for seconds in round_trips(backend))
    return True, f"exact: a layer's round trip takes {gate} with a gate, and {without} without"


def _memory(check: str) -> Result:
    from . import memory_checks

    return getattr(memory_checks, check)(_this_system())


def _this_system() -> "System":
    from .. import backends
    from ..memory.system import this_system

    return this_system(backends.choose("mlx"))


def _exactness() -> Result:
    import mlx.core as mx

    from shard_tools import mlxlm

    from ..api.load import load
    from ..model import kvcache
    from ..model.forward import runtime_of
    from .shapes import SMALL
    from .synthetic import write_checkpoint

    with tempfile.TemporaryDirectory() as temporary:
        config = SMALL | {"num_experts": 32}
        folder = write_checkpoint(config, Path(temporary), bits=4)
        paged, _ = load(folder, resident=0.25, learn=False, lookahead="on", kernels="mlx")
        steps, prefills = [], []
        for model in (paged, mlxlm.utils.load_model(folder)[0]):
            cache, ids = kvcache.make(model), mx.arange(48)[None] * 5
            steps.append(mx.concatenate([model(ids[:, i : i + 1], cache=cache) for i in range(16)]))
            prefills.append(model(ids).astype(mx.float32))
        same = mx.array_equal(*steps).item()
        errors = mx.linalg.norm(prefills[0] - prefills[1], axis=-1) / mx.linalg.norm(
            prefills[1], axis=-1
        )
        error = mx.median(errors).item()
        runtime_of(paged).close()
    verdict = "equals mlx-lm's bit for bit" if same else "DIFFERS from mlx-lm's"
    return same and error < 0.03, f"decoding {verdict}; prefill differs by {error:.2%}"
