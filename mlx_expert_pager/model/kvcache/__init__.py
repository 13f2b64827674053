"""What mep knows about mlx-lm's caches: making them, sizing them, and which can be rewound."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from shard_tools.mlxlm import cache as caches

from ...memory.costs import CACHE_STEP, CacheLayer
from .rotated import RotatedKVCache

# At 8 bits the error is too small for the rotation to matter, so mlx-lm's own cache will do.
ROTATED_BITS: tuple[int, ...] = (3, 4)
_VERSION_1_ORDER = (
    *("keys", "values", "offset", "group_size", "bits", "keep", "max_size", "_idx"),
    *("chunk_size", "start_position", "cache", "left_padding", "lengths"),
)


def leaves(cache: list[Any]) -> Iterator[Any]:
    for layer in cache:
        if isinstance(layer, caches.CacheList):
            yield from leaves(list(layer.caches))
        elif layer is not None:
            yield layer


def rewindable(layer: Any) -> bool:
    """Whether it keeps every token, so that going back is only a matter of its offset."""
    return type(layer) in (caches.KVCache, caches.QuantizedKVCache, RotatedKVCache)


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


def state_of(layer: Any) -> Any:
    """All that a layer holds, as containers of arrays and scalars."""
    return layer.state if _has_state(layer) else vars(layer)


def set_state(layer: Any, state: Any) -> None:
    if _has_state(layer):
        layer.state = state
    else:
        vars(layer).update(state)


def migrated(layer: Any, saved: Any) -> Any:
    """Version 1 of saved conversations held each layer's attributes, in place of its `state`."""
    if not (isinstance(saved, dict) and _has_state(layer)):
        return saved
    return [saved[name] for name in _VERSION_1_ORDER if name in saved]


def _has_state(layer: Any) -> bool:
    """A family with a cache class of its own may offer no way to set its state."""
    return getattr(getattr(type(layer), "state", None), "fset", None) is not None


def arrays_in(tree: Any) -> list[mx.array]:
    return [value for _, value in tree_flatten(tree) if isinstance(value, mx.array)]


def arrays(cache: list[Any]) -> list[mx.array]:
    return arrays_in([state_of(layer) for layer in leaves(cache)])


def nbytes(cache: list[Any]) -> int:
    return sum(array.nbytes for array in arrays(cache))


def position(cache: list[Any]) -> int:
    """The furthest layer's, since a batch's sliding window tells only how many tokens it keeps."""
    counting = (layer for layer in leaves(cache) if hasattr(layer, "offset"))
    return max((x.offset if isinstance(x.offset, int) else x.size() for x in counting), default=0)


def widest_window(cache: list[Any]) -> int:
    return max((getattr(layer, "max_size", None) or 0 for layer in leaves(cache)), default=0)


def make(model: nn.Module) -> list[Any]:
    return caches.make_prompt_cache(model)


def plain(model: nn.Module) -> list[Any]:
    """What mlx-lm gives a model that has no `make_cache`."""
    return [caches.KVCache() for _ in model.layers]


def quantize(cache: list[Any], settings: tuple[int, int]) -> list[Any]:
    """`settings` is (group size, bits). Sliding windows and recurrent state stay as they are."""
    caches.RotatedKVCache = RotatedKVCache  # Where `load_prompt_cache` looks a saved class up.
    kind = RotatedKVCache if settings[1] in ROTATED_BITS else caches.QuantizedKVCache
    return [kind(*settings) if type(c) is caches.KVCache else c for c in cache]


def device_can_quantize() -> bool:
    """MLX's CUDA build has no product for a quantised cache whose heads several queries share."""
    keys = mx.zeros((1, 2, 2, 64), mx.bfloat16)
    stored, _ = caches.QuantizedKVCache().update_and_fetch(keys, keys)
    queries = mx.zeros((1, 2, 3, 2, 64), mx.bfloat16)
    try:
        mx.eval(mx.quantized_matmul(queries, *(part[:, :, None] for part in stored), bits=8))
    except RuntimeError:
        return False
    return True


def describe(cache: list[Any]) -> tuple[CacheLayer, ...]:
    """From a cache that has seen one token."""
    layers = []
    for layer in leaves(cache):
        size = nbytes([layer])
        window = getattr(layer, "max_size", None) or getattr(layer, "chunk_size", None)
        if isinstance(layer, caches.ArraysCache):
            layers.append(CacheLayer(size, 1, False))
        elif hasattr(layer, "step"):
            room = min(CACHE_STEP, getattr(layer, "max_size", CACHE_STEP))
            layers.append(CacheLayer(-(-size // room), window, rewindable(layer)))
        else:
            layers.append(
                CacheLayer(size, None, False)
            )  # Unknown: assume that it keeps everything.
    return tuple(layers)
