"""Checks of the C++ that need a build of their own.

    python scripts/check_native.py format tidy sanitize mac

`sanitize` runs the kernels' tests under AddressSanitizer. `mac` compiles for Apple Silicon, and
looks up each MLX symbol that the module needs in the Mac wheel; it runs nothing.
"""

import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from mlx_expert_pager.native import build

TESTS = Path(__file__).parent.parent / "tests" / "computing" / "test_kernels.py"


def check_format(_: Path) -> None:
    sources = [*build.HERE.rglob("*.cpp"), *build.HERE.rglob("*.h")]
    subprocess.run(["clang-format", "--dry-run", "--Werror", *sources], check=True)


def tidy(_: Path) -> None:
    ours = [unit for unit in build.units(platform.machine()) if build.HERE in unit[0].parents]
    commands = [["clang-tidy", "--quiet", str(s), "--", *build.common_flags(), *f] for s, f in ours]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))


def sanitize(out: Path) -> None:
    module = build.compile_module(out, ["g++"], ["-fsanitize=address"])
    # Python has neither library, and the sanitizer must find the second to follow exceptions.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {"LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": "detect_leaks=0"}
    env |= {"MEP_TEST_MODULE": str(module)}
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "--noconftest", str(TESTS)]
    subprocess.run(command, env=os.environ | env, check=True)


def mac(out: Path) -> None:
    import lief

    wanted = ["--platform", "macosx_14_0_arm64", f"mlx-metal=={metadata.version('mlx')}"]
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(out)]
    subprocess.run([*download, *wanted], check=True)
    with zipfile.ZipFile(next(out.glob("*.whl"))) as wheel:
        library = Path(wheel.extract("mlx/lib/libmlx.dylib", out))
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0", "-w"]
    module = build.compile_module(out, zig, [], "darwin", "arm64", library.parent)
    ours, theirs = lief.parse(module), lief.parse(library)
    assert isinstance(ours, lief.MachO.Binary) and isinstance(theirs, lief.MachO.Binary)
    needed = {str(symbol.name) for symbol in ours.imported_symbols if "3mlx" in str(symbol.name)}
    missing = needed - {str(symbol.name) for symbol in theirs.exported_symbols}
    if missing or not needed:
        sys.exit(f"The Mac's libmlx lacks {sorted(missing)}, of the {len(needed)} that are needed.")
    print(f"The Mac's libmlx has all {len(needed)} symbols that the module needs of it.")


CHECKS = {"format": check_format, "tidy": tidy, "sanitize": sanitize, "mac": mac}

if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - CHECKS.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as temporary:
            CHECKS[name](Path(temporary))
