"""What a model is made of, and where each part lies. Every source reduces to this."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ..files import fingerprint
from .tensorfile import Spec, Tensor

BLOCK = 16 * 2**20  # The trunk is read, fetched and checked in blocks of at most this size.


class Extent(NamedTuple):
    file: str
    offset: int
    length: int


class Blob(NamedTuple):
    """The unit of reading: one expert, or one block of the trunk."""

    extents: list[Extent]
    checksum: str | None = None

    @property
    def nbytes(self) -> int:
        return sum(extent.length for extent in self.extents)

    def part(self, start: int, length: int) -> "Blob":
        extents = []
        for file, offset, size in self.extents:
            low, high = max(start, 0), min(start + length, size)
            extents += [Extent(file, offset + low, high - low)] if low < high else []
            start -= size
        return Blob(extents)


class Quantization(NamedTuple):
    group_size: int
    bits: int
    mode: str


@dataclass(frozen=True)
class Layout:
    """One expert's tensors in stored order, and each quantised projection's settings."""

    tensors: tuple[Spec, ...]
    quantization: tuple[tuple[str, Quantization], ...]

    @cached_property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.tensors)

    @classmethod
    def of(cls, tensors: list[Spec], quantization: dict[str, Quantization]) -> "Layout":
        ordered = sorted(tensors, key=lambda spec: (-spec.nbytes, spec.name))
        return cls(tuple(ordered), tuple(sorted(quantization.items())))


@dataclass
class Layer:
    """One MoE layer: its module's path, and each expert's layout (None: left out of a build)."""

    path: str
    layouts: list[Layout | None]

    @property
    def num_experts(self) -> int:
        return len(self.layouts)

    @property
    def layout(self) -> Layout:
        """The largest layout, which stands for the layer when its module is built."""
        return max(filter(None, self.layouts), key=lambda layout: layout.nbytes)


class Catalog:
    """The trunk's blocks, joined, hold `trunk_padding` bytes and then the `trunk` tensors."""

    layers: list[Layer]
    trunk: list[Spec]
    trunk_blocks: list[Blob]
    trunk_padding: int = 0
    lossy: tuple[str, ...] = ()

    def expert(self, layer: int, expert: int) -> Blob:
        raise NotImplementedError

    def experts(self) -> Iterator[tuple[int, int]]:
        for index, layer in enumerate(self.layers):
            yield from ((index, e) for e, layout in enumerate(layer.layouts) if layout)

    @cached_property
    def trunk_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.trunk)

    @cached_property
    def trunk_places(self) -> dict[str, tuple[Spec, int]]:
        """Each tensor of the trunk, and where it starts in the joined blocks."""
        starts = accumulate((spec.nbytes for spec in self.trunk), initial=self.trunk_padding)
        return {spec.name: (spec, start) for spec, start in zip(self.trunk, starts)}

    @cached_property
    def expert_bytes(self) -> int:
        return sum(layout.nbytes for layer in self.layers for layout in layer.layouts if layout)

    @property
    def shape(self) -> tuple[int, int]:
        """MoE layers, and the most experts that any of them has."""
        return len(self.layers), max(layer.num_experts for layer in self.layers)

    @property
    def structure(self) -> str:
        """Names the architecture and its size, whatever the quantisation or the container."""
        return fingerprint([(layer.path, layer.num_experts) for layer in self.layers])


class StockCatalog(Catalog):
    """A checkpoint whose experts are stacked as mlx-lm wants them: each is a slice of a tensor."""

    def __init__(self, layers: list[Layer], stacks: list[list[Tensor]], trunk: list[Tensor]):
        self.layers, self._stacks = layers, stacks
        trunk = sorted(trunk, key=lambda tensor: (tensor.file, tensor.offset))
        self.trunk = [tensor.spec for tensor in trunk]
        self._sizes = [[spec.nbytes for spec in layer.layout.tensors] for layer in layers]
        self.trunk_blocks = cut([Extent(t.file, t.offset, t.spec.nbytes) for t in trunk])

    def expert(self, layer: int, expert: int) -> Blob:
        pairs = zip(self._stacks[layer], self._sizes[layer])
        return Blob([Extent(stack.file, stack.offset + expert * n, n) for stack, n in pairs])


def cut(extents: list[Extent], size: int = BLOCK) -> list[Blob]:
    """The same bytes in blocks, with neighbours joined to save requests."""
    blocks: list[Blob] = []
    room = 0
    for file, offset, length in extents:
        while length:
            if not room:
                blocks.append(Blob([]))
                room = size
            take, run = min(room, length), blocks[-1].extents
            if run and run[-1].file == file and run[-1].offset + run[-1].length == offset:
                run[-1] = run[-1]._replace(length=run[-1].length + take)
            else:
                run.append(Extent(file, offset, take))
            offset, length, room = offset + take, length - take, room - take
    return blocks
