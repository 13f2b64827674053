"""A chunk's experts, wave by wave: each expert gets all of its tokens at once.

A row is one use of an expert: token × top_k + rank.
"""

import itertools
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from ..memory.costs import PART_ROWS
from ..memory.plan import MAX_ROWS
from .pager import Pager, Wave

Part = tuple[np.ndarray, mx.array]  # Some rows, and their outputs.


def prefill(
    pager: Pager, waves: Iterator[Wave], x: mx.array, ids: np.ndarray, shape: tuple[int, ...]
) -> mx.array:
    rows_of, done = _rows_by_expert(ids), []
    for wave in waves:
        rows, outputs = zip(*_parts(wave, rows_of, x, ids.shape[1], MAX_ROWS))
        pager.release(wave, y := mx.concatenate(list(outputs)), submit=True)
        done.append((np.concatenate(rows), y))
    if not done:
        return mx.zeros((*shape, x.shape[-1]), x.dtype)
    return _in_order(done, ids.size).reshape(*shape, -1)


def prefill_together(
    pager: Pager, waves: Iterator[Wave], xs: list[mx.array], ids: list[np.ndarray]
) -> Iterator[mx.array]:
    """For many chunks. All are computed when this returns, a part at a time, and each chunk's rows
    are collected only when it is asked for. So no more than one copy of the outputs is held."""
    x = mx.concatenate([each.reshape(-1, each.shape[-1]) for each in xs])
    chosen, outputs, done = np.concatenate(ids), None, 0
    rows_of, place = _rows_by_expert(chosen), np.zeros(chosen.size, np.uint32)
    for wave in waves:
        for number, (rows, y) in enumerate(_parts(wave, rows_of, x, chosen.shape[1], PART_ROWS)):
            if not number:
                pager.release(wave, y, submit=False)  # It keeps its slots until the next is taken.
            if outputs is None:
                outputs = mx.zeros((chosen.size, *y.shape[1:]), y.dtype)
            # In place, as a KV cache is filled.
            outputs[done : done + len(rows)] = y
            mx.eval(outputs)
            mx.synchronize()  # Until then a GPU still holds it, and the next write would copy it.
            place[rows], done = np.arange(done, done + len(rows)), done + len(rows)
    assert outputs is not None
    places, ends = mx.array(place), itertools.accumulate((each.size for each in ids), initial=0)
    return (outputs[places[start:end]] for start, end in itertools.pairwise(ends))


def _rows_by_expert(ids: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(flat := ids.ravel(), kind="stable")
    distinct, starts = np.unique(flat[order], return_index=True)
    # `np.split` is several times slower.
    spans = itertools.pairwise([*starts.tolist(), len(order)])
    return {expert: order[start:end] for expert, (start, end) in zip(distinct.tolist(), spans)}


def _parts(
    wave: Wave, rows_of: dict[int, np.ndarray], x: mx.array, top_k: int, most: int
) -> Iterator[Part]:
    each, tokens = [rows_of[expert] for expert in wave.slot_of], x.reshape(-1, x.shape[-1])
    rows = np.concatenate(each)
    slots = np.repeat(list(wave.slot_of.values()), list(map(len, each))).astype(np.uint32)
    for start in range(0, len(rows), most):
        span = slice(start, start + most)
        yield rows[span], wave.experts.by_row(tokens, rows[span] // top_k, slots[span])


def _in_order(parts: list[Part], count: int) -> mx.array:
    # The rows of other ranks' experts are never used, so any output will do for them.
    back, rows = np.zeros(count, np.uint32), np.concatenate([rows for rows, _ in parts])
    back[rows] = np.arange(len(rows))
    return mx.concatenate([y for _, y in parts])[mx.array(back)]
