"""What mep knows about mlx-lm's caches: making them, sizing them, and which can be rewound."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from shard_tools.mlxlm import cache as caches

STEP = 256  # They grow by this many tokens.


def leaves(cache: list[Any]) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, caches.CacheList):
            yield from leaves(list(layer.caches))
        elif layer is not None:
            yield layer


def rewindable(layer: Any) -> bool:
    """Whether it keeps every token, so that going back is only a matter of its offset."""
    return type(layer) in (caches.KVCache, caches.QuantizedKVCache)


def cut_to_offset(layer: Any) -> None:
    """Free a rewindable layer's room past its offset."""
    if layer.keys is not None:
        # Adding zero copies; a slice alone would keep the whole buffer alive.
        kept = tree_map(lambda x: x[..., : layer.offset, :] + 0, (layer.keys, layer.values))
        layer.keys, layer.values = kept if layer.offset else (None, None)
        mx.eval(layer.keys, layer.values)


def compact(cache: list[Any]) -> None:
    """Recurrent state is often a slice of a whole chunk's buffer, and would keep it alive."""
    for layer in leaves(cache):
        if isinstance(layer, caches.ArraysCache):
            layer.cache = [None if x is None else x * 1 for x in layer.cache]


def arrays_in(tree: Any) -> list[mx.array]:
    return [value for _, value in tree_flatten(tree) if isinstance(value, mx.array)]


def arrays(cache: list[Any]) -> list[mx.array]:
    return arrays_in([vars(layer) for layer in leaves(cache)])


def nbytes(cache: list[Any]) -> int:
    return sum(array.nbytes for array in arrays(cache))


def position(cache: list[Any]) -> int:
    for layer in leaves(cache):
        if hasattr(layer, "offset"):
            return layer.offset if isinstance(layer.offset, int) else layer.size()
    return 0


def make(model: nn.Module) -> list[Any]:
    return caches.make_prompt_cache(model)


def plain(model: nn.Module) -> list[Any]:
    """What mlx-lm gives a model that has no `make_cache`."""
    return [caches.KVCache() for _ in model.layers]


def quantize(cache: list[Any], settings: tuple[int, int]) -> list[Any]:
    """`settings` is (group size, bits). Sliding windows and recurrent state stay as they are."""
    return [caches.QuantizedKVCache(*settings) if type(c) is caches.KVCache else c for c in cache]


@dataclass(frozen=True)
class Cost:
    """Each layer's bytes a token, the most tokens it keeps, and whether it can be rewound."""

    layers: tuple[tuple[int, int | None, bool], ...]

    @classmethod
    def of(cls, cache: list[Any]) -> "Cost":
        """From a cache that has seen one token."""
        layers: list[tuple[int, int | None, bool]] = []
        for layer in leaves(cache):
            size = nbytes([layer])
            window = getattr(layer, "max_size", None) or getattr(layer, "chunk_size", None)
            if isinstance(layer, caches.ArraysCache):
                layers.append((size, 1, False))
            elif hasattr(layer, "step"):
                room = min(STEP, getattr(layer, "max_size", STEP))
                layers.append((-(-size // room), window, rewindable(layer)))
            else:
                layers.append((size, None, False))  # Unknown: assume that it keeps everything.
        return cls(tuple(layers))

    def _sizes(self, tokens: int, chunk: int) -> list[int]:
        # A prefill can leave up to a step of spare room past any length.
        rounded = tokens + STEP
        return [
            size
            * (1 if window == 1 else min(rounded, window + max(chunk, STEP)) if window else rounded)
            for size, window, _ in self.layers
        ]

    def total(self, tokens: int, chunk: int = STEP) -> int:
        return sum(self._sizes(tokens, chunk))

    def largest(self, tokens: int) -> int:
        return max(self._sizes(tokens, STEP), default=0)

    def snapshot(self, tokens: int, chunk: int = STEP) -> int:
        """What remembering one earlier position costs."""
        sizes = self._sizes(tokens, chunk)
        return sum(size for size, (_, _, rewinds) in zip(sizes, self.layers) if not rewinds)

    @property
    def irregular(self) -> bool:
        """Whether any layer can't be rewound."""
        return not all(rewinds for _, _, rewinds in self.layers)

    @property
    def recurrent(self) -> int:
        """The largest recurrent state."""
        return max((size for size, window, _ in self.layers if window == 1), default=0)
