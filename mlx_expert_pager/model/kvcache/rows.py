"""Several sequences' caches, as the cache of one batch that takes a token from each.

Recurrent state is joined, in mlx-lm's batched `ArraysCache`. Keys and values are not: mlx-lm pads
every row to the longest and copies them all when one joins or leaves, so a short request beside a
long one would double the cache. Here each row keeps its own cache and attends to it alone, exactly
as it does outside a batch. Everything else in a layer is computed for all rows at once.

A family that does more with its cache than this file provides for raises an error in its pass.
"""

import functools
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from shard_tools.mlxlm import base
from shard_tools.mlxlm import cache as caches

from .. import kvcache


class JoinedCache:
    """Owns the joined recurrent state, of which each row's own cache holds a lazy slice. One thread
    uses it, and until `split` no row may take a pass without the others."""

    def __init__(self, rows: list[list[Any]]):
        self._rows = rows
        self.layers = [_joined(list(layer)) for layer in zip(*rows)]
        # mlx-lm's own caches behind those. Taking a pass back means putting each of these back.
        self.written = [
            own
            for layer in kvcache.leaves(self.layers)
            for own in (layer.rows if isinstance(layer, _AttentionRows) else [layer])
        ]

    def hand_back(self) -> None:
        """After each pass."""
        for joined, *own in zip(*map(kvcache.leaves, [self.layers, *self._rows])):
            for row, layer in enumerate(own if isinstance(joined, caches.ArraysCache) else ()):
                layer.cache = joined.extract(row).cache

    def split(self) -> None:
        """Give each row its own copy, since a slice keeps all the rows' state in memory."""
        for row in self._rows:
            kvcache.compact(row)
            mx.async_eval(kvcache.arrays(row))


def _joined(layers: list[Any]) -> Any:
    if layers[0] is None:
        return None
    if isinstance(layers[0], caches.CacheList):
        return caches.CacheList(*(_joined(list(x)) for x in zip(*(c.caches for c in layers))))
    if isinstance(layers[0], caches.ArraysCache):
        return caches.ArraysCache.merge(layers)
    return _AttentionRows(layers)


@dataclass(frozen=True)
class _Rows:
    """In place of a batch's keys, values or mask: each row's, at its own length."""

    items: list[Any]
    layers: list[Any] | None = None  # The caches that they came from.

    def swapaxes(self, *axes: int) -> "_Transposed":
        return _Transposed([item.swapaxes(*axes) for item in self.items])


class _Transposed(mx.array):
    """Latent attention multiplies by its keys itself, and passes the product on as a mask. Only
    for a subclass of the left operand does Python try `__rmatmul__` first."""

    def __init__(self, items: list[mx.array]):
        super().__init__([])
        self._items = items

    def __rmatmul__(self, queries: mx.array) -> _Rows:
        return _Rows([q @ k for q, k in zip(mx.split(queries, len(self._items)), self._items)])


class _AttentionRows:
    def __init__(self, rows: list[Any]):
        self.rows = rows

    @property
    def offset(self) -> mx.array:
        return _offsets(tuple(layer.offset for layer in self.rows))

    def make_mask(self, *args: Any, **kwargs: Any) -> _Rows | None:
        masks = [layer.make_mask(*args, **kwargs) for layer in self.rows]
        return None if all(mask is None for mask in masks) else _Rows(masks)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[_Rows, _Rows]:
        rows = zip(self.rows, *(mx.split(x, len(self.rows)) for x in (keys, values)))
        all_keys, all_values = zip(*(layer.update_and_fetch(k, v) for layer, k, v in rows))
        return _Rows(list(all_keys), self.rows), _Rows(list(all_values))


@functools.lru_cache(2)
def _offsets(offsets: tuple[int, ...]) -> mx.array:
    """One array for all the layers of a pass."""
    return mx.array(offsets)


def attend(
    queries: mx.array,
    keys: Any,
    values: Any,
    *,
    scale: float,
    mask: Any = None,
    sinks: mx.array | None = None,
) -> mx.array | None:
    """A stand-in for MLX's attention, which mlx-lm calls with what the joined cache gave it."""
    if not isinstance(keys, _Rows):
        return None
    count, plain = len(keys.items), base.scaled_dot_product_attention
    masks = [None] * count if mask is None else mask.items
    rows = zip(mx.split(queries, count), keys.items, values.items, keys.layers or (), masks)
    return mx.concatenate([plain(q, k, v, c, scale, m, sinks) for q, k, v, c, m in rows])
