"""Taking a decode step back out of a KV cache, at next to no cost unless it is needed."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .. import kvcache


def undo_for(cache: list[Any]) -> Callable[[], None]:
    """Call it before the step. What it returns puts the cache back, as often as it is called.

    A step writes its keys and values in place, and the step that is taken in its stead writes the
    same places. So only the rest is kept: positions, and recurrent state, which is replaced whole.
    """
    marks = [(layer, _mark(layer)) for layer in kvcache.leaves(cache)]

    def undo() -> None:
        for layer, mark in marks:
            if isinstance(mark, int):
                layer.trim(layer.size() - mark if _batched(layer) else layer.offset - mark)
            else:
                vars(layer).update(_copied(mark))

    return undo


def _mark(layer: Any) -> int | dict[str, Any]:
    # Keeping such a layer's buffers would double the cache in the step that makes them grow.
    if kvcache.rewindable(layer):
        return layer.offset
    return layer.size() if _batched(layer) else _copied(vars(layer))


def _batched(layer: Any) -> bool:
    return isinstance(layer, kvcache.caches.BatchKVCache)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Lists and a batch's positions change in place too."""
    return {
        name: copy.copy(value)
        if isinstance(value, list) or (isinstance(value, mx.array) and value.ndim < 2)
        else value
        for name, value in attributes.items()
    }
