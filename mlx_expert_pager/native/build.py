"""Compiles the native module. It imports nothing of the package, so that an install can run it.

`python mlx_expert_pager/native/build.py` builds it in place.
"""

import importlib.metadata
import json
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
# Asked once, here: sysconfig gives None to a thread that asks during another's first question.
MODULE = f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
PYTHON_HEADERS = sysconfig.get_path("include")
RECORD = "_native.json"  # The MLX version that the module was built for, or why it wasn't built.
# Slowest first: where objects define the same inline function, the linker keeps the first.
INSTRUCTION_SETS: dict[str, list[list[str]]] = {
    "x86_64": [["-mavx2", "-mfma", "-mf16c"], ["-mavx512f", "-mfma", "-mf16c"]],
    "aarch64": [[]],
    "arm64": [[]],
}


class BuildError(Exception):
    """The message says why, in a few words."""


def package_folder(distribution: str, name: str) -> Path:
    return Path(str(importlib.metadata.distribution(distribution).locate_file(name)))


def common_flags() -> list[str]:
    nanobind = package_folder("nanobind", "nanobind")
    includes = [
        package_folder("mlx", "mlx/include"),
        nanobind / "include",
        nanobind / "ext" / "robin_map" / "include",
        PYTHON_HEADERS,
    ]
    return [
        *("-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNDEBUG"),
        "-ffp-contract=off",  # See `fma` in kernels/simd.h.
        "-DNB_DOMAIN=mlx",  # Shares MLX's Python types.
        *(flag for folder in includes for flag in ("-isystem", str(folder))),
    ]


def units(machine: str) -> list[tuple[Path, list[str]]]:
    """Each source with its own flags, in the order of linking."""
    if machine not in INSTRUCTION_SETS:
        raise BuildError(f"it has no kernels for {machine} processors")
    glue = [*sorted(HERE.glob("*.cpp")), HERE / "kernels" / "threads.cpp"]
    glue.append(package_folder("nanobind", "nanobind/src/nb_combined.cpp"))
    kernels = HERE / "kernels" / "kernels.cpp"
    return [(source, ["-O1"]) for source in glue] + [
        (kernels, ["-O2", *flags]) for flags in INSTRUCTION_SETS[machine]
    ]


def compile_module(
    out: Path,
    compiler: Sequence[str] = (),
    flags: Sequence[str] = (),
    system: str = sys.platform,
    machine: str = platform.machine(),
    libmlx: Path | None = None,
    link_flags: Sequence[str] = (),
) -> Path:
    """The module's file, in the folder `out`. The other arguments are for checking builds."""
    compiler = [*(compiler or shlex.split(os.environ.get("CXX", "c++"))), *flags]
    libmlx = libmlx or package_folder("mlx", "mlx/lib")
    module = out / MODULE
    # MLX is imported first, so the loader finds its library among those that are loaded.
    link = ["-shared", "-pthread", f"-L{libmlx}", "-lmlx", "-ldl", *link_flags]
    if system == "darwin":
        compiler.append("-mmacosx-version-min=14.0")
        link += ["-Wl,-undefined,dynamic_lookup", "-Wl,-rpath,@loader_path/../../mlx/lib"]
    with tempfile.TemporaryDirectory(dir=out) as temporary:
        commands = [
            [*compiler, *common_flags(), *own, "-c", str(source), "-o", f"{temporary}/{index}.o"]
            for index, (source, own) in enumerate(units(machine))
        ]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(_run, reversed(commands)))  # The slowest start first.
        _run([*compiler, *(c[-1] for c in commands), *link, "-o", f"{temporary}/{module.name}"])
        os.replace(f"{temporary}/{module.name}", module)
    return module


def build(out: Path) -> list[Path]:
    """The files to install: the record, and the module if it could be built."""
    try:
        made, record = [compile_module(out)], {"mlx": importlib.metadata.version("mlx")}
    except (BuildError, importlib.metadata.PackageNotFoundError) as error:
        made, record = [], {"error": str(error)}
    partial = out / f"{RECORD}.partial"
    partial.write_text(json.dumps({"version": 1, **record}))
    return [*made, partial.replace(out / RECORD)]


def _run(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the compiler {command[0]} could not be run") from error
    if result.returncode:
        print(shlex.join(command), result.stderr, sep="\n", file=sys.stderr)
        raise BuildError("the compiler failed; `pip install -v` shows its messages")


if __name__ == "__main__":
    sys.exit(len(build(HERE)) < 2)
