"""A KV cache in a safetensors file, for the prompt cache and for saved conversations.

The metadata has a JSON record under the name of the file's kind. The record's `cache` is a tree of
lists, dicts and scalars in which `{"$array": NAME}` stands for a tensor, and its `checksums` are
the tensors'. The metadata's `mep.checksum` is that of the header, with zeros in its own place.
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

from shard_tools.errors import Damaged
from shard_tools.files import checksum
from shard_tools.formats.arrays import as_bytes, filled, spec_of
from shard_tools.formats.tensorfile import MAX_HEADER, Spec, Tensor, make_header, parse_header
from shard_tools.sources.local_files import read_fully

_BLANK = "0" * 16  # In the place of a checksum.


class Writer:
    """A record on its way to a file. Only the thread that made its arrays may use it until
    `detach`, and any one thread after that."""

    def __init__(self, kind: str, record: dict[str, Any]):
        arrays: list[mx.array] = []

        def named(value: Any) -> Any:
            if not isinstance(value, mx.array):
                return value
            arrays.append(value)
            return {"$array": str(len(arrays) - 1)}

        self._kind, self._record = kind, record | {"cache": tree_map(named, record["cache"])}
        self._specs = [spec_of(str(number), array) for number, array in enumerate(arrays)]
        # Multiplying copies. A view would keep a whole layer alive, to be copied by its next step.
        self._data: Iterable[memoryview] = (as_bytes(array * 1) for array in arrays)
        self._header_bytes = len(self._header([_BLANK] * len(arrays)))
        self.nbytes = self._header_bytes + sum(spec.nbytes for spec in self._specs)

    def detach(self) -> None:
        """Copy all the arrays now. Otherwise `write` copies one at a time."""
        self._data = list(self._data)

    def write(self, file: BinaryIO) -> None:
        """The header is written last, when the checksums are known."""
        checksums = []
        file.seek(self._header_bytes)
        for view in self._data:
            checksums.append(checksum([view]))
            file.write(view)
        file.seek(0)
        file.write(self._header(checksums))

    def _header(self, checksums: list[str]) -> bytes:
        record = json.dumps(self._record | {"checksums": checksums})
        header = make_header(self._specs, {self._kind: record, "mep.checksum": _BLANK})
        return header.replace(_seal(_BLANK), _seal(checksum([header])))


def is_kind(path: Path, kind: str) -> bool:
    """By the first bytes, which every version has had."""
    start = f'{{"__metadata__":{{"format":"mlx","{kind}":'.encode()
    with path.open("rb") as file:
        return file.read(8 + len(start))[8:] == start


@dataclass(frozen=True)
class KvFile:
    """A file whose record has been read."""

    path: Path
    record: dict[str, Any]
    intact: bool = True  # The header matches its checksum, or is too old to have one.
    tensors: dict[str, Tensor] | None = None  # Unless a safetensors header has them.

    @classmethod
    def open(cls, path: Path, kind: str) -> "KvFile":
        """Raises OSError, or Damaged if it is not a file of this kind."""
        try:
            with path.open("rb") as file:
                length = int.from_bytes(header := file.read(8), "little")
                if length > MAX_HEADER or not is_kind(path, kind):
                    raise ValueError("it starts otherwise")
                header += file.read(length)
            metadata = json.loads(header[8:])["__metadata__"]
            record, stated = dict(json.loads(metadata[kind])), metadata.get("mep.checksum")
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path} has a damaged header ({error}).") from error
        intact = not stated or stated == checksum([header.replace(_seal(stated), _seal(_BLANK))])
        return cls(path, record, intact)

    @classmethod
    def open_version_1(cls, path: Path) -> "KvFile":
        """Of the prompt cache: the arrays' bytes, a JSON index, the index's length, and a checksum
        of the file's name and the index."""
        trailer = struct.Struct("<Q16s")
        with path.open("rb") as file:
            end = file.seek(-trailer.size, os.SEEK_END)
            length, stated = trailer.unpack(file.read())
            file.seek(end - min(length, 2**20))
            text = file.read(min(length, 2**20))
        if stated != checksum([path.name.encode(), text]).encode():
            raise Damaged(f"{path} has a damaged index.")
        index, tensors, offset = json.loads(text), dict[str, Tensor](), 0
        for number, (dtype, shape, _) in enumerate(index["arrays"]):
            spec = Spec(str(number), dtype, tuple(shape))
            tensors[spec.name], offset = Tensor(spec, str(path), offset), offset + spec.nbytes
        checksums = [array[2] for array in index["arrays"]]
        record = {"name": path.name, "cache": index["tree"], "checksums": checksums}
        return cls(path, index | record, tensors=tensors)

    def cache(self) -> Any:
        """The tree with its arrays, and lists for tuples. Raises OSError or Damaged."""
        if not self.intact:
            raise Damaged(f"{self.path} has a damaged header.")
        with self.path.open("rb", buffering=0) as file:
            fd, tensors = file.fileno(), self.tensors
            if tensors is None:
                size = os.fstat(fd).st_size
                tensors = parse_header(str(self.path), size, lambda at, n: os.pread(fd, n, at))

            def loaded(value: Any) -> Any:
                return self._read(fd, tensors[str(value["$array"])]) if _is_array(value) else value

            return tree_map(loaded, self.record["cache"], is_leaf=_is_array)

    def _read(self, fd: int, tensor: Tensor) -> mx.array:
        def fill(view: memoryview) -> None:
            whole = read_fully(fd, [view], tensor.offset, len(view))
            if not whole or checksum([view]) != self.record["checksums"][int(tensor.spec.name)]:
                raise Damaged(f"{self.path} does not match its checksum.")

        return filled(tensor.spec, fill)


def _is_array(value: Any) -> bool:
    return isinstance(value, dict) and "$array" in value


def _seal(value: str) -> bytes:
    """As it stands in a header. Inside a record, such quotes would be escaped."""
    return f'"mep.checksum":"{value}"'.encode()
