"""A decode step's experts: one call, with slot numbers in place of the router's ids."""

import itertools
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from .pager import Pager, Wave
from .prefill import prefill


def decode(
    pager: Pager,
    waves: Iterator[Wave],
    x: mx.array,
    ids: np.ndarray,
    shape: tuple[int, ...],
    submit: bool,
) -> mx.array:
    wave = next(waves, None)
    if wave is None or not wave.last:
        # They don't all fit at once, or the hits are to be computed while the misses load.
        return prefill(pager, itertools.chain([wave] if wave else [], waves), x, ids, shape)
    experts = ids.ravel().tolist()
    if not all(map(wave.slot_of.__contains__, experts)):
        return prefill(pager, iter([wave]), x, ids, shape)  # It leaves out other ranks' experts.
    slots = [wave.slot_of[expert] for expert in experts]
    y = wave.experts.by_slot(x, np.array(slots, np.uint32).reshape(shape))
    pager.release(wave, y, submit)
    return y
