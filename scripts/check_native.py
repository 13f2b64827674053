"""Checks of the C++ that need a build of their own.

    python scripts/check_native.py format tidy address thread mac cuda arm

`address` and `thread` run tests under those sanitizers. `mac` compiles for Apple Silicon, and looks
up each symbol that the module needs of MLX in its Mac wheel; it runs nothing.
Nor does `cuda`, which compiles our CUDA kernels with nvcc. `arm` runs the NEON kernels' tests on an
x86 Debian that has qemu-user and g++-aarch64-linux-gnu, and whose own Python is this one's version.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from mlx_expert_pager.backends import cuda_kernels

ROOT = Path(__file__).resolve().parent.parent
NATIVE = ROOT / "mlx_expert_pager" / "native"
KERNEL_TESTS = "native/test_kernels.py"
CORE_TESTS = ["native/test_core.py", "paging/test_gate.py", "paging/test_cuda_gate.py"]
CUDA_CALLS = """
__global__ void use(mep::cuda::Word* given, unsigned* ids, int* guess, float* x) {
  mep::cuda::gate(given, ids, guess, ids);
  mep::cuda::gate(given, ids, x, ids);
  mep::cuda::gated_delta<16, 32, 128, 128, 1>(*guess, x, x, x, x, x, x, x, x);
}
"""


def configure(out: Path, **settings: object) -> list[Path]:
    """A build in `out` with these settings of CMake's. Returns its sources, but for nanobind's."""
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    defines += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    command = ["cmake", f"-S{ROOT}", f"-B{out}", "-GNinja", *defines]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    units = [Path(unit["file"]) for unit in json.loads((out / "compile_commands.json").read_text())]
    return [unit for unit in units if unit.is_relative_to(NATIVE) or unit.parent == out]


def ninja(out: Path, *targets: str) -> None:
    subprocess.run(["ninja", "--quiet", "-C", out, f"-j{os.cpu_count()}", *targets], check=True)


def build(out: Path, **settings: object) -> Path:
    configure(out, **settings)
    ninja(out)
    return next(out.glob("_native*.so"))


def check_format(_: Path) -> None:
    sources = [*NATIVE.rglob("*.cpp"), *NATIVE.rglob("*.h")]
    subprocess.run(["clang-format", "--dry-run", "--Werror", *sources], check=True)


def tidy(out: Path) -> None:
    tool = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", f"-p={out}"]
    commands = [[*tool, str(unit)] for unit in configure(out)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if any(list(pool.map(subprocess.call, commands))):
            sys.exit("clang-tidy found the faults above.")


def cuda(out: Path) -> None:
    source = cuda_kernels.header("channel.h", "kernel.h", "gated_delta.h")
    (out / "kernels.cu").write_text(source + CUDA_CALLS)
    flags = ["-std=c++20", "-arch=sm_80", "-Werror=all-warnings", "-cubin"]
    subprocess.run(["nvcc", *flags, "kernels.cu"], cwd=out, check=True)


def address(out: Path) -> None:
    # With each check of an address inlined, the kernels take three times as long to compile.
    flags = "-fsanitize=address --param=asan-instrumentation-with-call-threshold=0"
    module = build(out, CMAKE_CXX_COMPILER="g++", CMAKE_CXX_FLAGS=flags)
    _test(out, module, "libasan.so", [KERNEL_TESTS, *CORE_TESTS])


def thread(out: Path) -> None:
    flags = "-fsanitize=thread"
    module = build(out, CMAKE_CXX_COMPILER="g++", CMAKE_CXX_FLAGS=flags, MEP_CPU_KERNELS="OFF")
    _test(out, module, "libtsan.so", CORE_TESTS)


def _test(out: Path, module: Path, library: str, files: list[str]) -> None:
    # Python has neither library, and the sanitizer must find the second to follow exceptions.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (library, "libstdc++.so")
    ]
    env = {"LD_PRELOAD": " ".join(preload), "MEP_TEST_MODULE": str(module)}
    # GCC 12's guess at the size of a thread's storage is at times nonsense, and can end the run.
    no_guess = "intercept_tls_get_addr=0"
    env["ASAN_OPTIONS"] = f"detect_leaks=0 {no_guess}"
    # MLX and Python are not built with it, so it can't see what orders their own accesses.
    env["TSAN_OPTIONS"] = f"halt_on_error=1 ignore_noninstrumented_modules=1 {no_guess}"
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", f"--basetemp={out}/tests"]
    subprocess.run(
        [*command, *(ROOT / "tests" / name for name in files)], env=os.environ | env, check=True
    )


def mac(out: Path) -> None:
    """It links nothing, since zig would first take minutes to build libraries that a Mac has."""
    packages = _wheels(out, ["macosx_14_0_arm64"], f"mlx-metal=={metadata.version('mlx')}")
    library = next(packages.rglob("libmlx.dylib"))
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0", "-w", "-c"]
    (compiler := out / "c++").write_text(f'#!/bin/sh\nexec {shlex.join(zig)} "$@"\n')
    compiler.chmod(0o755)
    units = configure(
        out,
        CMAKE_SYSTEM_NAME="Darwin",
        CMAKE_SYSTEM_PROCESSOR="arm64",
        CMAKE_CXX_COMPILER=compiler,
        CMAKE_TRY_COMPILE_TARGET_TYPE="STATIC_LIBRARY",
        MLX_LIBRARY=library,
    )
    ninja(out, *(f"{unit}^" for unit in units))  # Each one's object.
    objects = list(out.glob("CMakeFiles/_native.dir/**/*.o"))
    needed = _symbols(objects, defined=False) - _symbols(objects, defined=True)
    needed = {name for name in needed if re.match("__Z[A-Z]*3(mlx|mep)", name)}
    if (missing := needed - _symbols([library], defined=True)) or not needed:
        sys.exit(f"The Mac's {library.name} lacks {sorted(missing)}, of {len(needed)} needed.")
    print(f"The Mac's {library.name} has all {len(needed)} symbols that the module needs of it.")


def _symbols(files: list[Path], defined: bool) -> set[str]:
    """Those that a linker sees in these Mach-O files."""
    import lief

    external, section = 0x01, 0x0E  # The bits of a symbol's type.
    names = set()
    for file in files:
        binary: Any = lief.parse(file)  # Its symbols live only as long as it does.
        for symbol in binary.symbols:
            if symbol.raw_type & external and bool(symbol.raw_type & section) == defined:
                names.add(str(symbol.name))
    return names


def arm(out: Path) -> None:
    version = sysconfig.get_python_version()
    debs = [f"python{version}", f"libpython{version}-dev", "libstdc++6"]
    system = _debian_for_arm(out / "debian", *debs)
    wanted = [f"mlx[cpu]=={metadata.version('mlx')}", "numpy", "pytest"]
    packages = _wheels(out, ["manylinux_2_35_aarch64", "manylinux_2_28_aarch64"], *wanted)
    module = build(
        out,
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
        CMAKE_CXX_FLAGS=f"-idirafter {system}/usr/include",
        Python_INCLUDE_DIR=system / f"usr/include/python{version}",
        MLX_LIBRARY=next(packages.rglob("libmlx.so")),
    )
    python = ["qemu-aarch64", "-L", str(system), f"{system}/usr/bin/python{version}"]
    subprocess.run(
        [*python, "-m", "pytest", "-q", "--noconftest", ROOT / "tests" / KERNEL_TESTS],
        env={"PYTHONPATH": f"{packages}:{ROOT}", "MEP_TEST_MODULE": str(module)},
        check=True,
    )


def _debian_for_arm(folder: Path, *packages: str) -> Path:
    """A root that holds these packages. The machine's own lists of packages stay as they are."""
    for part in ("lists", "archives"):
        (folder / part / "partial").mkdir(parents=True)
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", "Debug::NoLocking=1"]
    settings += [f"Dir::State={folder}", f"Dir::Cache={folder}", "Dir::State::status=/dev/null"]
    apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in settings)]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "-d", "--no-install-recommends", *packages], check=True)
    for package in folder.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)
    return folder / "root"


def _wheels(out: Path, platforms: list[str], *requirements: str) -> Path:
    """A folder with these packages, as another platform has them."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--no-compile"]
    pip += [f"--target={out / 'wheels'}", *(f"--platform={name}" for name in platforms)]
    subprocess.run([*pip, *requirements], check=True)
    return out / "wheels"


CHECKS = {
    "format": check_format,
    "tidy": tidy,
    "address": address,
    "thread": thread,
    "mac": mac,
    "cuda": cuda,
    "arm": arm,
}


def run(name: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        CHECKS[name](Path(temporary))


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - CHECKS.keys():
        sys.exit(__doc__)
    # Two at a time, since a sanitizer's tests keep only one core busy.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, sys.argv[1:]))
