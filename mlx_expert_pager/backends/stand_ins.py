"""Functions of ours in the place of MLX's and mlx-lm's.

The model code is mlx-lm's, and calls them by name. While a thread builds a forward pass in `run`,
those names lead through `_dispatcher`, which serves that thread alone. They are the originals again
when the pass is built, so other models in the process never compute with ours.
"""

import threading
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from shard_tools import mlxlm

# Where each function lives, its name there, and the name of the method that stands in for it.
_STAND_INS = (
    (mx, "quantized_matmul", "quantized_matmul"),
    (mx, "gather_qmm", "gather_qmm"),
    (mx, "gather_mm", "gather_mm"),
    (mx, "addmm", "addmm"),
    (mx, "conv1d", "conv1d"),
    (mx.array, "__matmul__", "matmul"),
    (mx.fast, "scaled_dot_product_attention", "attention"),
    (mlxlm.cache.RotatingKVCache, "keys_and_values", "ring_fetched"),
    (mlxlm, "quantized_attention", "quantized_attention"),
    (mx.fast, "rope", "rope"),
    (mx.fast, "rms_norm", "rms_norm"),
    (mlxlm.gated_delta, "gated_delta_ops", "gated_delta"),
    (mlxlm.switch_layers, "swiglu", "swiglu"),
)
_lock = threading.Lock()
_building: dict[int, Any] = {}  # The stand-ins of each thread that is in `run`.


def _dispatcher(original: Callable[..., Any], method: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if stand_in := getattr(_building.get(threading.get_ident()), method, None):
            try:
                result = stand_in(*args, **kwargs)
            except TypeError:  # An argument that ours doesn't take.
                result = None
            if result is not None:
                return result
        return original(*args, **kwargs)

    return call


_SWAPS = [
    (owner, name, method, getattr(owner, name), _dispatcher(getattr(owner, name), method))
    for owner, name, method in _STAND_INS
]


def run(stand_ins: object, function: Callable[..., Any], *args: Any) -> Any:
    """`stand_ins` has any of the methods, each of which may return None to leave a call to the
    original. Within another `run`, the outer one's hold."""
    thread = threading.get_ident()
    if thread in _building:
        return function(*args)
    try:
        with _lock:
            _building[thread] = stand_ins
            for owner, name, method, _, dispatcher in _SWAPS:
                if hasattr(stand_ins, method):
                    setattr(owner, name, dispatcher)
        return function(*args)
    finally:
        # First and on its own, so that Ctrl-C can at worst leave dispatchers that serve nobody.
        _building.pop(thread, None)
        with _lock:
            for owner, name, _, original, dispatcher in () if _building else _SWAPS:
                if getattr(owner, name) is dispatcher:
                    setattr(owner, name, original)
