"""Checks of the C++ that need a build of their own.

    python scripts/check_native.py format tidy address thread mac cuda

`address` and `thread` run tests under those sanitizers. `mac` compiles for Apple Silicon, and looks
up each symbol that the module needs of MLX in its Mac wheel; it runs nothing.
Nor does `cuda`, which compiles our CUDA kernels with nvcc.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from mlx_expert_pager.backends import cuda_kernels

ROOT = Path(__file__).resolve().parent.parent
NATIVE = ROOT / "mlx_expert_pager" / "native"
CORE_TESTS = ["native/test_core.py", "paging/test_gate.py", "paging/test_cuda_gate.py"]
CUDA_CALLS = """
__global__ void use(mep::cuda::Word* given, unsigned* ids, int* guess, float* x) {
  mep::cuda::gate(given, ids, guess, ids);
  mep::cuda::gate(given, ids, x, ids);
  mep::cuda::gated_delta<16, 32, 128, 128, 1>(*guess, x, x, x, x, x, x, x, x);
}
"""


def configure(out: Path, **settings: object) -> None:
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    command = ["cmake", f"-S{ROOT}", f"-B{out}", "-GNinja", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run([*command, *defines], check=True, stdout=subprocess.DEVNULL)


def build(out: Path, **settings: object) -> Path:
    """The module, built in `out` with these settings of CMake's."""
    configure(out, **settings)
    subprocess.run(["ninja", "--quiet", "-C", out, f"-j{os.cpu_count()}"], check=True)
    return next(out.glob("_native*.so"))


def check_format(_: Path) -> None:
    sources = [*NATIVE.rglob("*.cpp"), *NATIVE.rglob("*.h")]
    subprocess.run(["clang-format", "--dry-run", "--Werror", *sources], check=True)


def tidy(out: Path) -> None:
    configure(out, CMAKE_EXPORT_COMPILE_COMMANDS="ON")
    units = [Path(unit["file"]) for unit in json.loads((out / "compile_commands.json").read_text())]
    ours = [unit for unit in units if unit.is_relative_to(NATIVE) or unit.parent == out]
    tool = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", f"-p={out}"]
    commands = [[*tool, str(unit)] for unit in ours]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))


def cuda(out: Path) -> None:
    source = cuda_kernels.header("channel.h", "kernel.h", "gated_delta.h")
    (out / "kernels.cu").write_text(source + CUDA_CALLS)
    flags = ["-std=c++20", "-arch=sm_80", "-Werror=all-warnings", "-cubin"]
    subprocess.run(["nvcc", *flags, "kernels.cu"], cwd=out, check=True)


def address(out: Path) -> None:
    # With each check of an address inlined, the kernels take three times as long to compile.
    flags = "-fsanitize=address --param=asan-instrumentation-with-call-threshold=0"
    module = build(out, CMAKE_CXX_COMPILER="g++", CMAKE_CXX_FLAGS=flags)
    _test(out, module, "libasan.so", ["native/test_kernels.py", *CORE_TESTS])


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
    library = _from_mac_wheel(out, f"mlx-metal=={metadata.version('mlx')}", "libmlx.dylib")
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0", "-w"]
    (compiler := out / "c++").write_text(f'#!/bin/sh\nexec {shlex.join(zig)} "$@"\n')
    compiler.chmod(0o755)
    module = build(
        out,
        CMAKE_SYSTEM_NAME="Darwin",
        CMAKE_SYSTEM_PROCESSOR="arm64",
        CMAKE_CXX_COMPILER=compiler,
        MLX_LIBRARY=library,
        # A Mac has its own C++ library, and zig would take over a minute to build one.
        CMAKE_EXE_LINKER_FLAGS="-nostdlib++",
        CMAKE_MODULE_LINKER_FLAGS="-nostdlib++ -Wl,-undefined,dynamic_lookup",
    )
    _require(library, {name for name in _symbols(module, "imported") if "3mlx" in name})


def _from_mac_wheel(out: Path, requirement: str, ending: str) -> Path:
    folder = Path(tempfile.mkdtemp(dir=out))
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(folder)]
    subprocess.run([*download, "--platform", "macosx_14_0_arm64", requirement], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return Path(wheel.extract(next(n for n in wheel.namelist() if n.endswith(ending)), folder))


def _symbols(file: Path, kind: str) -> set[str]:
    import lief

    binary = lief.parse(file)  # Its symbols live only as long as it does.
    return {str(symbol.name) for symbol in getattr(binary, f"{kind}_symbols")}


def _require(library: Path, needed: set[str]) -> None:
    if (missing := needed - _symbols(library, "exported")) or not needed:
        sys.exit(f"The Mac's {library.name} lacks {sorted(missing)}, of {len(needed)} needed.")
    print(f"The Mac's {library.name} has all {len(needed)} symbols that the module needs of it.")


CHECKS = {
    "format": check_format,
    "tidy": tidy,
    "address": address,
    "thread": thread,
    "mac": mac,
    "cuda": cuda,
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
