"""What differs between the models that see. Only `build` and `features` import mlx-vlm."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import mlx.nn as nn

from ...pictures import FIRST_PICTURE_ID, Grid, Placed
from .. import kvcache

if TYPE_CHECKING:
    from PIL.Image import Image

Config = dict[str, Any]


class Family:
    """It has no state that changes. It is made from the model's config and its processor's."""

    blocks: str  # The path of the tower's list of blocks.
    attention: str  # The name under which `stand_ins` knows its attention.
    markers: tuple[int, int]  # The tokens before and after a picture.
    patch: int  # Pixels along a patch.
    merge: int  # Patches along a token.
    most_tokens: int  # Of one picture.
    two_way = False  # A picture's tokens attend to each other, so they must be in one step.

    def __init__(self, config: Config, processing: Config):
        self.config, self.vision, self.processing = config, config["vision_config"], processing

    def grid(self, width: int, height: int) -> Grid:
        """The tokens of a picture of so many pixels."""
        raise NotImplementedError

    def build(self) -> nn.Module:
        """The lazy tower, whose parameters have the names that mlx-vlm gives them."""
        raise NotImplementedError

    def sanitize(self, tower: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return weights

    def features(self, tower: nn.Module, image: "Image", dtype: mx.Dtype) -> mx.array:
        """`[tokens, hidden]`, as the language model takes them. The image has its grid's size."""
        raise NotImplementedError

    def attending(
        self, layers: list[nn.Module], rows: Sequence[Sequence[Placed]], start: int, count: int
    ) -> AbstractContextManager[None]:
        """In here, the layers treat each row's pictures as such. A lone row's `count` tokens begin
        at `start`. In a batch, every row is past its pictures."""
        raise NotImplementedError


@dataclass(frozen=True)
class Shown:
    """The pictures of a step's rows, and the features of those that are still to be read."""

    family: Family
    rows: Sequence[Sequence[Placed]]
    features: Mapping[Placed, mx.array]

    def call(
        self, forward: Callable[..., mx.array], model: nn.Module, ids: mx.array, cache: list[Any]
    ) -> mx.array:
        body, count = model.language_model.model, ids.shape[1]
        start, embeddings = kvcache.position(cache) if len(self.rows) == 1 else 0, None
        if inside := [p for p in self.features if p.start < start + count and start < p.end]:
            ids = mx.where(ids < FIRST_PICTURE_ID, ids, 0)
            embeddings = body.embed_tokens(ids)
            for placed in inside:
                first, last = max(placed.start, start), min(placed.end, start + count)
                part = self.features[placed][first - placed.start : last - placed.start]
                embeddings[0, first - start : last - start] = part.astype(embeddings.dtype)
        with self.family.attending(body.layers, self.rows, start, count):
            return forward(model, ids, cache=cache, input_embeddings=embeddings)


@contextmanager
def wrapped(holders: list[nn.Module], name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In here, a call of each holder's child of this name goes to `wrapper(child, ...)`."""
    children = [holder[name] for holder in holders]
    try:
        for holder, child in zip(holders, children):
            holder[name] = partial(wrapper, child)
        yield
    finally:
        for holder, child in zip(holders, children):
            holder[name] = child
