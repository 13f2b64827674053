"""Checks of the C++ that need a build of their own.

    python scripts/check_native.py format tidy address thread mac cuda

`address` and `thread` run tests under those sanitizers. `mac` compiles for Apple Silicon, and looks
up each symbol that the module needs of MLX and xxhash in their Mac wheels; it runs nothing.
Nor does `cuda`, which compiles our CUDA kernels with nvcc.
"""

import os
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from mlx_expert_pager.backends import cuda_kernels
from mlx_expert_pager.native import build

TESTS = Path(__file__).parent.parent / "tests"
CUDA_CALLS = """
__global__ void use(mep::cuda::Word* given, unsigned* ids, int* guess, float* x) {
  mep::cuda::gate(given, ids, guess, ids);
  mep::cuda::gate(given, ids, x, ids);
  mep::cuda::gated_delta<16, 32, 128, 128, 1>(*guess, x, x, x, x, x, x, x, x);
}
"""


def check_format(_: Path) -> None:
    sources = [*build.HERE.rglob("*.cpp"), *build.HERE.rglob("*.h")]
    subprocess.run(["clang-format", "--dry-run", "--Werror", *sources], check=True)


def tidy(_: Path) -> None:
    ours = [unit for unit in build.units(platform.machine()) if build.HERE in unit[0].parents]
    commands = [["clang-tidy", "--quiet", str(s), "--", *build.common_flags(), *f] for s, f in ours]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))


def cuda(out: Path) -> None:
    source = cuda_kernels.header("channel.h", "kernel.h", "gated_delta.h")
    (out / "kernels.cu").write_text(source + CUDA_CALLS)
    flags = ["-std=c++20", "-arch=sm_80", "-Werror=all-warnings", "-cubin"]
    subprocess.run(["nvcc", *flags, "kernels.cu"], cwd=out, check=True)


def address(out: Path) -> None:
    _test(
        out,
        "address",
        "libasan.so",
        ["native/test_kernels.py", "paging/test_gate.py", "paging/test_cuda_gate.py"],
    )


def thread(out: Path) -> None:
    _test(out, "thread", "libtsan.so", ["paging/test_gate.py", "paging/test_cuda_gate.py"])


def _test(out: Path, sanitizer: str, library: str, files: list[str]) -> None:
    # With each check of an address inlined, the kernels take three times as long to compile.
    flags = [f"-fsanitize={sanitizer}", "--param=asan-instrumentation-with-call-threshold=0"]
    module = build.compile_module(out, ["g++"], flags)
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
    subprocess.run([*command, *(TESTS / name for name in files)], env=os.environ | env, check=True)


def mac(out: Path) -> None:
    library = _from_mac_wheel(out, f"mlx-metal=={metadata.version('mlx')}", "libmlx.dylib")
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0", "-w"]
    # A Mac has its own C++ library, and zig would take over a minute to build one.
    module = build.compile_module(out, zig, [], "darwin", "arm64", library.parent, ["-nostdlib++"])
    _require(library, {name for name in _symbols(module, "imported") if "3mlx" in name})
    # These are looked up at run time.
    names = re.findall(r'"(XXH3_\w+)"', (build.HERE / "pager" / "checksum.h").read_text())
    needed = {f"_{name}" for name in names if not name.endswith("_dispatch")}
    _require(_from_mac_wheel(out, "xxhash", "-darwin.so"), needed)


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
