"""Multiplying an expert by several of its rows at once, where MLX would take them one by one."""

import copy
import functools

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm


def in_tiles(slots: np.ndarray, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, with each slot's last one repeated to fill a tile; and each row's new place."""
    ends = np.append(np.flatnonzero(np.diff(slots)) + 1, len(slots))
    copies = np.ones(len(slots), int)
    copies[ends - 1] += -np.diff(ends, prepend=0) % tile
    return np.repeat(np.arange(len(slots)), copies), np.cumsum(copies) - copies


def tiled(experts: nn.Module, tile: int) -> nn.Module:
    """A copy for rows that are `in_tiles`. They stay so if it sorts them by slot."""

    def project(
        plain: nn.Module, x: mx.array, slots: mx.array, sorted_indices: bool = False
    ) -> mx.array:
        y = plain(x.reshape(-1, tile, x.shape[-1]), slots.reshape(-1, tile)[:, 0])
        return y.reshape(*x.shape[:-1], -1)

    twin = copy.copy(experts)
    for name, plain in mlxlm.projections(experts).items():
        if "scales" in plain:
            twin[name] = functools.partial(project, plain)
    return twin
