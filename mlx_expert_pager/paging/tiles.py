"""Multiplying an expert by a tile of its rows at once.

Given a row at a time, MLX's GPU kernels read the expert again for each, and MLX picks a kernel by
how many rows a call has in all. Tiles always take its tiled kernel, straight from the pool. So a
row's result doesn't depend on which other experts were in its wave.
"""

import copy
import functools
from collections.abc import Iterable

import mlx.core as mx
import mlx.nn as nn
import numpy as np


def in_tiles(slots: np.ndarray, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, with each slot's last one repeated to fill a tile; and each row's new place."""
    ends = np.append(np.flatnonzero(np.diff(slots)) + 1, len(slots))
    copies = np.ones(len(slots), int)
    copies[ends - 1] += -np.diff(ends, prepend=0) % tile
    return np.repeat(np.arange(len(slots)), copies), np.cumsum(copies) - copies


def tiled(experts: nn.Module, names: Iterable[str], x: mx.array, slots: mx.array) -> mx.array:
    """For rows `x` that are `in_tiles`, and the slot of each tile. `names` are the projections'."""

    def project(plain: nn.Module, rows: mx.array, *_: object, **__: object) -> mx.array:
        y = plain(rows.reshape(len(slots), -1, rows.shape[-1]), slots)
        return y.reshape(*rows.shape[:-1], -1)

    twin = copy.copy(experts)
    for name in names:
        twin[name] = functools.partial(project, experts[name])
    # The projections know their slots. Given so few ids, the module doesn't sort the rows by them.
    return twin(x, slots[:1, None])
