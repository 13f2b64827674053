"""A prompt's experts, wave by wave: each expert gets all of its tokens at once.

A row is one use of an expert: token × top_k + rank.
"""

import itertools
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from ..memory.plan import MAX_ROWS
from .pager import Pager, Wave

Part = tuple[np.ndarray, mx.array]  # Some rows, and their outputs.


def prefill(
    pager: Pager,
    waves: Iterator[Wave],
    x: mx.array,
    ids: np.ndarray,
    shape: tuple[int, ...],
    tile: int = 1,
) -> mx.array:
    """One chunk's. Each expert takes its rows in tiles of so many."""
    rows_of, done = rows_by_expert(ids), []
    for wave in waves:
        rows, outputs = zip(*parts(wave, rows_of, x, ids.shape[1], MAX_ROWS, tile))
        pager.release(wave, y := mx.concatenate(list(outputs)), submit=True)
        done.append((np.concatenate(rows), y))
    if not done:
        return mx.zeros((*shape, x.shape[-1]), x.dtype)
    return _in_order(done, ids.size).reshape(*shape, -1)


def rows_by_expert(ids: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(flat := ids.ravel(), kind="stable")
    distinct, starts = np.unique(flat[order], return_index=True)
    # `np.split` is several times slower.
    spans = itertools.pairwise([*starts.tolist(), len(order)])
    return {expert: order[start:end] for expert, (start, end) in zip(distinct.tolist(), spans)}


def parts(
    wave: Wave, rows_of: dict[int, np.ndarray], x: mx.array, top_k: int, most: int, tile: int
) -> Iterator[Part]:
    """The wave's outputs, still lazy, for at `most` so many rows at a time."""
    each, tokens = [rows_of[expert] for expert in wave.slot_of], x.reshape(-1, x.shape[-1])
    rows = np.concatenate(each)
    slots = np.repeat(list(wave.slot_of.values()), list(map(len, each))).astype(np.uint32)
    for start in range(0, len(rows), most):
        span = slice(start, start + most)
        yield rows[span], wave.experts.by_row(tokens, rows[span] // top_k, slots[span], tile)


def _in_order(parts: list[Part], count: int) -> mx.array:
    # The rows of other ranks' experts are never used, so any output will do for them.
    back, rows = np.zeros(count, np.uint32), np.concatenate([rows for rows, _ in parts])
    back[rows] = np.arange(len(rows))
    return mx.concatenate([y for _, y in parts])[mx.array(back)]
