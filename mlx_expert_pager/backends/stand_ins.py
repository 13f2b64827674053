"""Functions of ours in the place of MLX's and mlx-lm's, for one thread and one forward pass.

The model code is mlx-lm's, and calls them by name. While a thread builds a pass in `run`, those
names lead through a dispatcher, which gives every other thread the original. They are the originals
again when the pass is built, so other models in the process never compute with ours.
"""

import pkgutil
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from shard_tools import mlxlm  # noqa: F401  It guards the import of mlx-lm.

# For the name of each method that may stand in: where the original lives, and its name there.
_ORIGINALS = {
    "quantized_matmul": ("mlx.core", "quantized_matmul"),
    "gather_qmm": ("mlx.core", "gather_qmm"),
    "gather_mm": ("mlx.core", "gather_mm"),
    "addmm": ("mlx.core", "addmm"),
    "conv1d": ("mlx.core", "conv1d"),
    "matmul": ("mlx.core:array", "__matmul__"),
    "attention": ("mlx.core:fast", "scaled_dot_product_attention"),
    "rope": ("mlx.core:fast", "rope"),
    "rms_norm": ("mlx.core:fast", "rms_norm"),
    "ring_fetched": ("mlx_lm.models.cache:RotatingKVCache", "keys_and_values"),
    "quantized_attention": ("mlx_lm.models.base", "quantized_scaled_dot_product_attention"),
    "gated_delta": ("mlx_lm.models.gated_delta", "gated_delta_ops"),
    "swiglu": ("mlx_lm.models.switch_layers", "swiglu"),
    "gemma_tower_attention": ("mlx_vlm.models.base", "ensure_fused_sdpa"),
    "qwen_tower_attention": ("mlx_vlm.models.qwen3_vl.vision", "ensure_fused_sdpa"),
}
_lock = threading.Lock()
_building: dict[int, tuple[object, ...]] = {}  # Each thread's stand-ins, innermost first.
_replaced: dict[str, Callable[..., Any]] = {}  # The originals that a dispatcher has displaced.


def run(stand_ins: object, function: Callable[..., Any], *args: Any) -> Any:
    """`stand_ins` has any of the methods. Each may return None, which leaves the call to the
    stand-ins of an enclosing `run`, or else to the original."""
    thread = threading.get_ident()
    outer = _building.get(thread, ())
    try:
        with _lock:
            _building[thread] = (stand_ins, *outer)
            for method in _ORIGINALS:
                if method not in _replaced and hasattr(stand_ins, method):
                    _replace(method)
        return function(*args)
    finally:
        # First and on its own, so that Ctrl-C can at worst leave dispatchers that serve nobody.
        if outer:
            _building[thread] = outer
        else:
            _building.pop(thread, None)
        with _lock:
            for method in () if _building else list(_replaced):
                where, name = _ORIGINALS[method]
                setattr(_owner(where), name, _replaced[method])
                del _replaced[method]


def _replace(method: str) -> None:
    """A function that mlx-lm no longer has under that name is not called by it, and is skipped."""
    where, name = _ORIGINALS[method]
    if (original := getattr(owner := _owner(where), name, None)) is None:
        return

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        for stand_ins in _building.get(threading.get_ident(), ()):
            if stand_in := getattr(stand_ins, method, None):
                try:
                    if (result := stand_in(*args, **kwargs)) is not None:
                        return result
                except TypeError:  # An argument that ours doesn't take.
                    continue
        return original(*args, **kwargs)

    _replaced[method] = original
    setattr(owner, name, dispatch)


@cache
def _owner(where: str) -> Any:
    try:
        return pkgutil.resolve_name(where)
    except (ImportError, AttributeError):
        return None
