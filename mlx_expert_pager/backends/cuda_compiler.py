"""Compiling MLX's quantised products for CUDA before a model is loaded.

MLX compiles each on its first use, and keeps it in a folder. The compiler takes gigabytes, which a
budget that slots have filled doesn't have.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import mlx.core as mx

from shard_tools import report
from shard_tools.files import fingerprint, write_bytes

from ..errors import BudgetError, PagerError
from ..sizes import spell_up
from .base import Product

ROWS = 16, 32, 64, 128  # MLX has a kernel for tiles of each height.


def compile_first(products: Collection[Product], budget: int, least: int) -> None:
    """Those that haven't been. Raises BudgetError if that needs more than the budget."""
    missing = sorted(product for product in products if not _receipt(product).exists())
    if missing and budget < least:
        raise BudgetError(
            "MLX must first compile its GPU kernels for this model, which takes more memory than "
            f"{report.size(budget)}. Run it once with --budget {spell_up(least)}; smaller budgets "
            "work after that.",
            least,
        )
    for done, product in enumerate(missing):
        report.progress("Compiling GPU kernels, once", done, len(missing), "kinds")
        # In a process of its own, which gives all its memory back and which Ctrl-C can end.
        command = [sys.executable, "-m", __name__, json.dumps(product)]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            cause = "".join(result.stderr.splitlines()[-1:]) or f"exit status {result.returncode}"
            raise PagerError(f"MLX could not compile its GPU kernels ({cause}). See `mep doctor`.")
        write_bytes(_receipt(product), b"")
        report.progress("Compiling GPU kernels, once", done + 1, len(missing), "kinds")


def _receipt(product: Product) -> Path:
    """In MLX's own folder, so that it goes when the kernels do."""
    usual = Path(tempfile.gettempdir(), "mlx", mx.__version__, "ptx")
    name = f"mep-{fingerprint([mx.__version__, *product])[:16]}"
    return Path(os.environ.get("MLX_PTX_CACHE_DIR", usual), name)


def _multiply(product: Product) -> None:
    dtype, settings = getattr(mx, product.dtype), (product.group_size, product.bits, product.mode)
    weights = mx.quantize(mx.zeros((product.outputs, product.inputs), dtype), *settings)
    for rows in ROWS:
        x = mx.zeros((rows, product.inputs), dtype)
        mx.eval(mx.quantized_matmul(x, *(*weights, None)[:3], True, *settings))


if __name__ == "__main__":
    _multiply(Product(*json.loads(sys.argv[1])))
