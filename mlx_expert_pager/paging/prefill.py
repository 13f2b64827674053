"""A chunk's experts, wave by wave: each expert gets all of its tokens at once."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from ..memory.plan import MAX_ROWS
from .pager import Pager, Wave


def prefill(
    pager: Pager, waves: Iterator[Wave], x: mx.array, ids: np.ndarray, shape: tuple[int, ...]
) -> mx.array:
    # A row is one use of an expert: token × top_k + rank.
    flat, top_k = ids.ravel(), ids.shape[1]
    order = np.argsort(flat, kind="stable")
    distinct, starts = np.unique(flat[order], return_index=True)
    rows_of = dict(zip(distinct.tolist(), np.split(order, starts[1:])))
    tokens = x.reshape(-1, x.shape[-1])
    outputs, placed = [], []
    for wave in waves:
        each = [rows_of[expert] for expert in wave.slot_of]
        rows = np.concatenate(each)
        slots = np.repeat(list(wave.slot_of.values()), list(map(len, each))).astype(np.uint32)
        parts = []
        for start in range(0, len(rows), MAX_ROWS):
            span = slice(start, start + MAX_ROWS)
            inputs = tokens[mx.array((rows[span] // top_k).astype(np.uint32))]
            indices = mx.array(slots[span, None])
            parts.append(wave.experts.by_slot(inputs, indices, slots[span].tolist()))
        y = mx.concatenate(parts)
        pager.release(wave, y, submit=True)
        outputs.append(y)
        placed.append(rows)
    if not outputs:
        return mx.zeros((*shape, x.shape[-1]), x.dtype)
    # The rows of other ranks' experts are never used, so any output will do for them.
    back, rows = np.zeros(flat.size, np.uint32), np.concatenate(placed)
    back[rows] = np.arange(len(rows))
    return mx.concatenate(outputs)[mx.array(back)].reshape(*shape, -1)
