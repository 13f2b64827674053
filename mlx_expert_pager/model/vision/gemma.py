"""Gemma 4: every picture is scaled to one area, and in sliding windows it sees itself both ways."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn

from ...pictures import Grid, Placed
from .family import Config, Family, wrapped

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma(Family):
    blocks, attention = "vision_tower.encoder.layers", "gemma_tower_attention"

    def __init__(self, config: Config, processing: Config):
        super().__init__(config, processing)
        self._text = config["text_config"]
        self.markers = config["boi_token_id"], config["eoi_token_id"]
        self.patch, self.merge = self.vision["patch_size"], self.vision["pooling_kernel_size"]
        self.most_tokens = processing.get("max_soft_tokens") or 280
        self.two_way = self._text.get("use_bidirectional_attention") == "vision"

    def grid(self, width: int, height: int) -> Grid:
        side = self.patch * self.merge
        scale = math.sqrt(self.most_tokens * side**2 / (height * width))
        sides = (math.floor(scale * n / side) for n in (height, width))
        return Grid(*(min(max(1, n), self.most_tokens) for n in sides))

    def build(self) -> nn.Module:
        from mlx_vlm.models.gemma4 import VisionConfig, VisionModel
        from mlx_vlm.models.gemma4.gemma4 import MultimodalEmbedder

        tower, config = nn.Module(), VisionConfig.from_dict(self.vision)
        tower.vision_tower = VisionModel(config)
        widths = config.hidden_size, self._text["hidden_size"]
        tower.embed_vision = MultimodalEmbedder(*widths, config.rms_norm_eps)
        return tower

    def features(self, tower: nn.Module, image: "Image", dtype: mx.Dtype) -> mx.array:
        from mlx_vlm.models.gemma4 import Gemma4ImageProcessor

        inputs, _ = Gemma4ImageProcessor(**self.processing | {"do_resize": False})([image])
        embedder = tower.vision_tower.patch_embedder
        columns, rows = embedder.position_embedding_table
        # mlx-vlm looks these up by a product with one-hot rows, which takes 400 MB.
        embedder._position_embeddings = lambda at, _: columns[at[..., 0]] + rows[at[..., 1]]
        features = tower.embed_vision(tower.vision_tower(mx.array(inputs.pop("pixel_values"))))[0]
        # The language model scales whatever embeddings it is given.
        return features.astype(mx.float32) / math.sqrt(self._text["hidden_size"])

    def attending(
        self, layers: list[nn.Module], rows: Sequence[Sequence[Placed]], start: int, count: int
    ) -> AbstractContextManager[None]:
        inside = [p for p in rows[0] if p.whole and start <= p.start < start + count]
        if len(rows) > 1 or not inside:
            return nullcontext()
        window = self._text["sliding_window"]
        queries = mx.arange(start, start + count)[:, None]
        keys = mx.arange(max(0, start - window + 1), start + count)
        last = queries  # The last key that each query sees.
        for placed in inside:
            last = mx.where(
                (placed.start <= queries) & (queries < placed.end), placed.end - 1, last
            )
        mask = (keys <= last) & (queries < keys + window)

        def attend(attention: nn.Module, x: mx.array, _: Any, *args: Any, **kwargs: Any) -> Any:
            return attention(x, mask, *args, **kwargs)

        return wrapped([x for x in layers if x.self_attn.is_sliding], "self_attn", attend)
