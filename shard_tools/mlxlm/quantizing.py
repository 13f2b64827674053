"""Quantising a model as `mlx_lm.convert` does."""

import contextlib
import io

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path

from .imports import utils
from .settings import Config


def cast_as_convert(model: nn.Module, config: Config) -> None:
    """`mlx_lm.convert` casts to the config's type before it quantises."""
    name = config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
    if name not in ("float16", "bfloat16", "float32"):
        return
    wanted = getattr(model, "cast_predicate", lambda _: True)

    def cast(path: str, array: mx.array) -> mx.array:
        floating = mx.issubdtype(array.dtype, mx.floating)
        return array.astype(getattr(mx, name)) if floating and wanted(path) else array

    model.update(tree_map_with_path(cast, model.parameters()))


def quantize(model: nn.Module, config: Config, bits: int) -> Config:
    with contextlib.redirect_stdout(io.StringIO()):  # It prints, and stdout is for results.
        return utils.quantize_model(model, config, None, bits)[1]
