"""Qwen3.5 and 3.6: a picture keeps its size, and its tokens have rows and columns for positions."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...pictures import Grid, Placed
from .family import Config, Family, wrapped

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_TOKENS = 2048  # A screenshot of 1,920 × 1,080 keeps its size. The publisher allows 16,384.
MOST_RATIO = 200  # Of one side to the other, that the processor takes.


class Qwen(Family):
    blocks, attention = "vision_tower.blocks", "qwen_tower_attention"

    def __init__(self, config: Config, processing: Config):
        super().__init__(config, processing)
        self.markers = config["vision_start_token_id"], config["vision_end_token_id"]
        self.patch, self.merge = self.vision["patch_size"], self.vision["spatial_merge_size"]
        size, area = processing.get("size") or {}, (self.patch * self.merge) ** 2
        most = processing.get("max_pixels") or size.get("longest_edge") or math.inf
        least = processing.get("min_pixels") or size.get("shortest_edge") or 256 * 256
        self._most = min(most / area, MOST_TOKENS)
        self._least, self.most_tokens = min(least / area, self._most), math.ceil(self._most)
        rope = config["text_config"].get("rope_parameters") or {}
        self._sections = rope.get("mrope_section") or [11, 11, 10]

    def grid(self, width: int, height: int) -> Grid:
        side = self.patch * self.merge
        rows, columns = round(height / side), round(width / side)
        if rows * columns > self._most:
            scale = math.sqrt(height * width / (self._most * side**2))
            rows, columns = (max(1, math.floor(n / scale / side)) for n in (height, width))
        elif rows * columns < self._least:
            scale = math.sqrt(self._least * side**2 / (height * width))
            rows, columns = (math.ceil(n * scale / side) for n in (height, width))
        shorter = min(rows, columns)
        longest = min(MOST_TOKENS // shorter, MOST_RATIO * shorter)  # Only a thin strip is longer.
        return Grid(min(rows, longest), min(columns, longest))

    def build(self) -> nn.Module:
        from mlx_vlm.models.qwen3_5_moe import VisionConfig, VisionModel

        tower = nn.Module()
        tower.vision_tower = VisionModel(VisionConfig.from_dict(self.vision))
        return tower

    def sanitize(self, tower: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return tower.vision_tower.sanitize(weights)

    def features(self, tower: nn.Module, image: "Image", dtype: mx.Dtype) -> mx.array:
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor

        pixels = image.width * image.height
        sizes = {"patch_size": self.patch, "merge_size": self.merge}
        sizes |= {"min_pixels": pixels, "max_pixels": pixels}
        inputs = Qwen3VLImageProcessor(**self.processing | sizes)([image])
        patches = mx.array(inputs.pop("pixel_values")).astype(dtype)
        return tower.vision_tower(patches, mx.array(inputs["image_grid_thw"]))[0]

    def attending(
        self, layers: list[nn.Module], rows: Sequence[Sequence[Placed]], start: int, count: int
    ) -> AbstractContextManager[None]:
        """Text goes on from a picture's first position plus its longer side, so it falls behind."""
        end = start + count if len(rows) == 1 else math.inf
        lags = [sum(p.grid.tokens - max(p.grid) for p in row if p.start < end) for row in rows]
        only_text = len(rows) > 1 or not any(p.start < end and start < p.end for p in rows[0])
        lag = mx.array(lags) if len(rows) > 1 else lags[0]
        positions = None if only_text else mx.array(_positions(rows[0], start, count))

        def rotate(rope: nn.Module, x: mx.array, offset: int | mx.array) -> mx.array:
            if positions is None:
                return rope(x, offset=offset - lag)
            # As a batch of single tokens, each can have an offset of its own.
            time, row, column = (rope(x.swapaxes(0, 2), offset=at) for at in positions)
            axis = mx.array(self._axes(rope.dims, x.shape[-1]))
            return mx.where(axis == 1, row, mx.where(axis == 2, column, time)).swapaxes(0, 2)

        return wrapped([x.self_attn for x in layers if not x.is_linear], "rope", rotate)

    def _axes(self, rotated: int, width: int) -> np.ndarray:
        """Which of the three positions turns each item of a head. They take turns by frequency."""
        axes = np.zeros(rotated // 2, np.int32)
        for axis in (1, 2):
            axes[axis : 3 * self._sections[axis] : 3] = axis
        return np.pad(np.tile(axes, 2), (0, width - rotated))


def _positions(pictures: Sequence[Placed], start: int, count: int) -> np.ndarray:
    """`[3, count]`: each token's time, row and column. For text they are all the same."""
    index = np.arange(start, start + count)
    positions, lag = np.tile(index, (3, 1)), 0
    for placed in pictures:
        inside, first = (placed.start <= index) & (index < placed.end), placed.start - lag
        row, column = np.divmod(index[inside] - placed.start, placed.grid.columns)
        positions[:, inside] = first + np.stack([0 * row, row, column])
        lag += placed.grid.tokens - max(placed.grid)
        positions[:, index >= placed.end] = index[index >= placed.end] - lag
    return positions.astype(np.int32)
