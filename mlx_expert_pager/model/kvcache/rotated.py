"""A quantised KV cache that rotates keys and values first.

A few channels of a key are far larger than the rest, and set the step for their whole group. A
rotation spreads them over the group. Queries get the same rotation, which leaves the scores as they
were, and the output is rotated back, so nothing stored is ever expanded.
"""

import functools
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from shard_tools.mlxlm import base
from shard_tools.mlxlm import cache as caches

# Stored with each cache. 0 is no rotation, as mlx-lm's own class has it.
ROTATION = 1
# Rotation 1 flips the channels whose bits are set here, then takes each group's Hadamard transform.
# Without the flips, a group of equal values would become one large one.
_FLIPS = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class _Rotated:
    """Not a tuple, so that a model fails if it uses this anywhere but in mlx-lm's attention."""

    quantized: tuple[mx.array, ...]


class RotatedKVCache(caches.QuantizedKVCache):
    """Given a state of mlx-lm's class, as older saved conversations hold, it goes on unrotated."""

    keys: Any
    group_size: int
    bits: int

    def __init__(self, group_size: int, bits: int):
        super().__init__(group_size, bits)
        self.rotation = ROTATION

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        if self.keys is None:
            # mlx-lm gets the packed width wrong for 3 bits, but grows what it finds.
            self.keys, self.values = (
                tuple(part[..., :0, :] for part in mx.quantize(x, self.group_size, self.bits))
                for x in (keys, values)
            )
        if not self.rotation:
            return super().update_and_fetch(keys, values)
        rotated = (_rotate(x, self.group_size) for x in (keys, values))
        return tuple(map(_Rotated, super().update_and_fetch(*rotated)))

    @property
    def state(self) -> Any:
        return (*super().state, self.rotation)

    @state.setter
    def state(self, state: Any) -> None:
        self.keys, self.values, self.offset, self.group_size, self.bits, *rest = state
        self.rotation = rest[0] if rest else 0
        if self.rotation > ROTATION:
            raise ValueError("A newer mep rotated this cache.")


@functools.cache
def _signs(group_size: int) -> mx.array:
    return mx.array([-1.0 if _FLIPS >> i & 1 else 1.0 for i in range(group_size)])


def _rotate(x: mx.array, group_size: int) -> mx.array:
    groups = mx.unflatten(x, -1, (-1, group_size)) * _signs(group_size)
    return mx.hadamard_transform(groups).flatten(-2).astype(x.dtype)


def _rotate_back(x: mx.array, group_size: int) -> mx.array:
    groups = mx.hadamard_transform(mx.unflatten(x, -1, (-1, group_size)).astype(mx.float32))
    return (groups * _signs(group_size)).flatten(-2).astype(x.dtype)


def attend(queries: mx.array, keys: Any, values: Any, **kwargs: Any) -> mx.array | None:
    """A stand-in for the one function through which every family attends to a quantised cache.
    The cache itself never sees the queries."""
    if not isinstance(keys, _Rotated):
        return None
    size, plain = kwargs["group_size"], base.quantized_scaled_dot_product_attention
    output = plain(_rotate(queries, size), keys.quantized, values.quantized, **kwargs)
    return _rotate_back(output, size)
