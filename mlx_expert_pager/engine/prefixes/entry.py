"""One file of the prompt cache: its arrays' bytes, then a JSON index, then a trailer.

The index comes last so that each array is checksummed as it is written. The trailer has the index's
length, and a checksum of the index together with the file's name.
"""

import json
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
from mlx.utils import tree_map

from shard_tools.files import checksum
from shard_tools.formats.arrays import as_bytes, filled, spec_of
from shard_tools.formats.tensorfile import Spec
from shard_tools.sources.local_files import read_fully

VERSION = 1
MAX_INDEX = 2**20
_TRAILER = struct.Struct("<Q16s")


class Unreadable(Exception):
    """The file is missing, damaged or of another version."""

    def __init__(self, path: Path):
        self.name = path.name


class NewEntry:
    """Arrays in plain containers, on their way to a file. Only the thread that made the arrays may
    use it until `detach`, and any one thread after."""

    def __init__(self, name: str, tokens: list[int], tree: Any):
        arrays: list[mx.array] = []

        def number(value: Any) -> Any:
            if not isinstance(value, mx.array):
                return value
            arrays.append(value)
            return {"$array": len(arrays) - 1}

        self.name = name
        self._index = {"version": VERSION, "tokens": tokens, "tree": tree_map(number, tree)}
        self._specs = [spec_of("", array) for array in arrays]
        # Multiplying copies. A view would keep a whole layer alive, to be copied by its next step.
        self._data: Iterable[memoryview] = (as_bytes(array * 1) for array in arrays)
        index = self._encoded([checksum([])] * len(arrays))
        self.nbytes = sum(spec.nbytes for spec in self._specs) + len(index) + _TRAILER.size

    def detach(self) -> None:
        """Copy all the arrays now. Otherwise `write` copies one at a time."""
        self._data = list(self._data)

    def write(self, file: BinaryIO) -> None:
        checksums = []
        for view in self._data:
            checksums.append(checksum([view]))
            file.write(view)
        file.write(index := self._encoded(checksums))
        file.write(_TRAILER.pack(len(index), _seal(self.name, index)))

    def _encoded(self, checksums: list[str]) -> bytes:
        arrays = [[spec.dtype, spec.shape, sum_] for spec, sum_ in zip(self._specs, checksums)]
        return json.dumps(self._index | {"arrays": arrays}, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Entry:
    """A file whose index is sound. Both methods raise Unreadable."""

    path: Path
    index: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Entry":
        try:
            with path.open("rb") as file:
                end = file.seek(-_TRAILER.size, os.SEEK_END)
                length, seal = _TRAILER.unpack(file.read())
                file.seek(end - min(length, MAX_INDEX))
                text = file.read(min(length, MAX_INDEX))
        except OSError as error:
            raise Unreadable(path) from error
        if seal != _seal(path.name, text) or (index := json.loads(text))["version"] != VERSION:
            raise Unreadable(path)
        return cls(path, index)

    def read(self) -> Any:
        """The containers and arrays that were written, with lists for tuples."""
        arrays, offset = [], 0
        try:
            with self.path.open("rb", buffering=0) as file:
                for dtype, shape, wanted in self.index["arrays"]:
                    spec = Spec("", dtype, tuple(shape))
                    arrays.append(self._array(file.fileno(), offset, spec, wanted))
                    offset += spec.nbytes
        except OSError as error:
            raise Unreadable(self.path) from error

        def is_array(value: Any) -> bool:
            return isinstance(value, dict) and "$array" in value

        tree = self.index["tree"]
        return tree_map(lambda x: arrays[x["$array"]] if is_array(x) else x, tree, is_leaf=is_array)

    def _array(self, fd: int, offset: int, spec: Spec, wanted: str) -> mx.array:
        def fill(view: memoryview) -> None:
            if not read_fully(fd, [view], offset, len(view)) or checksum([view]) != wanted:
                raise Unreadable(self.path)

        return filled(spec, fill)


def _seal(name: str, index: bytes) -> bytes:
    return checksum([name.encode(), index]).encode()
