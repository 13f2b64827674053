"""Taking runs of tokens out of mlx-lm's caches, and putting them back."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from shard_tools.mlxlm import cache as caches


def span(layer: Any, start: int, end: int) -> Any:
    """A rewindable layer's keys and values for these tokens, as lazy views."""
    if layer.keys is None:  # It shares another layer's.
        return []
    return tree_map(lambda x: x[..., start:end, :], [layer.keys, layer.values])


def part(spans: Any, start: int, end: int) -> Any:
    """Some of the tokens of spans, which keep none of the others in memory."""
    cut = tree_map(lambda x: x if end - start == x.shape[-2] else x[..., start:end, :] * 1, spans)
    mx.eval(cut)
    return cut


def append(layer: Any, spans: list[Any], count: int) -> None:
    """Add spans of `count` tokens in all to a rewindable layer."""
    if spans[0]:
        held = [span(layer, 0, layer.offset)] if layer.offset else []
        layer.keys, layer.values = tree_map(lambda *x: mx.concatenate(x, -2), *held, *spans)
        layer.offset += count
        mx.eval(layer.keys, layer.values)


def trim_window(layer: Any) -> None:
    """After a chunk, a sliding window also holds tokens that no later token attends to."""
    if type(layer) is caches.RotatingKVCache and not layer.keep and layer._idx > layer.max_size:
        layer.keys, layer.values = (
            x[..., -layer.max_size :, :] * 1 for x in (layer.keys, layer.values)
        )
        layer._idx = layer.max_size
