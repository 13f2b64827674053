"""A vision tower's tensors. They are no part of the trunk, and each is read on its own."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..files import atomic, checksum
from .catalog import Blob, Extent
from .tensorfile import Spec, Tensor, make_header

NAME = "vision.safetensors"
Tower = dict[Spec, Blob]  # Under the names that mlx-vlm gives them.
_STORED_NAME = re.compile(r"(?:model\.)?(visual|vision_tower|embed_vision)(\..+)")


def find_tower(tensors: Iterable[Tensor]) -> Tower:
    """Among a checkpoint's tensors, as its publisher or mlx-vlm names them."""
    tower = {}
    for spec, file, offset in ((t.spec, t.file, t.offset) for t in tensors):
        if found := _STORED_NAME.fullmatch(spec.name):
            name = found[1].replace("visual", "vision_tower") + found[2]
            tower[Spec(name, spec.dtype, spec.shape)] = Blob([Extent(file, offset, spec.nbytes)])
    return dict(sorted(tower.items(), key=lambda pair: pair[0].name))


def write_tower(tower: Tower, out: Path, read: Callable[[Blob, list[memoryview]], object]) -> Tower:
    """Copy it, unchanged, into a file of its own, and return where it lies there."""
    written = {}
    with atomic(out / NAME) as file:
        file.write(make_header(tower))
        for spec, blob in tower.items():
            read(blob, views := [memoryview(bytearray(spec.nbytes))])
            written[spec] = Blob([Extent(NAME, file.tell(), spec.nbytes)], checksum(views))
            file.writelines(views)
    return written
