"""A GGUF file's metadata and its table of tensors.

The `gguf` package has a reader, but it needs the whole file on disk, and it makes two arrays for
each entry of the vocabulary, which costs seconds and hundreds of megabytes.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFReader, GGUFValueType

from ...errors import Damaged, ShardError
from ...formats.tensorfile import MAX_HEADER, refuse_stand_ins

AGAIN = "Download or copy the model's GGUF files again."
_STEP = 2**20  # Bytes read at a time: from the hub, each read is a request.
_LENGTH = struct.Struct("<Q")
_BEFORE_GGUF = (b"lmgg", b"fmgg", b"tjgg")


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in a file. Its shape is in NumPy's order, with a row's length last."""

    name: str
    kind: int  # A GGMLQuantizationType, unless it is newer than the package.
    shape: tuple[int, ...]
    file: str
    offset: int

    @property
    def row_bytes(self) -> int:
        weights, nbytes = GGML_QUANT_SIZES.get(self.kind, (1, 0))  # type: ignore[call-overload]
        if self.shape[-1] % weights:
            raise ValueError(f"the rows of {self.name} are not whole blocks")
        return self.shape[-1] // weights * nbytes

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[Stored]


def parse_header(file: str, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Of `file`, which has `size` bytes that `read(offset, length)` returns."""
    _check_start(file, read(0, min(8, size)) if size else b"")
    cursor = _Cursor(size, read)
    try:
        _, _, tensor_count, value_count = cursor.unpack("<4sIQQ")
        metadata = {cursor.string(): cursor.value() for _ in range(value_count)}
        table = [cursor.tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        start = cursor.position + -cursor.position % alignment
        tensors = [Stored(name, kind, shape, file, start + at) for name, kind, shape, at in table]
        needed = cursor.position
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset < needed:
                raise ValueError(f"{tensor.name} overlaps another tensor")
            needed = tensor.end
    except EOFError:
        raise Damaged(f"{file} is truncated: it ends inside its header. {AGAIN}") from None
    except (ValueError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise Damaged(f"{file} has a damaged header ({error}). {AGAIN}") from error
    if needed > size:
        raise Damaged(f"{file} is truncated: it has {size} of {needed} bytes. {AGAIN}")
    return Header(metadata, tensors)


def _check_start(file: str, start: bytes) -> None:
    if start[:4] in _BEFORE_GGUF:
        raise ShardError(f"{file} is in GGML format, which came before GGUF. Use a newer file.")
    if not b"GGUF".startswith(start[:4]):
        refuse_stand_ins(file, start)
        what = "a web page" if start.lstrip().startswith(b"<") else "something else"
        raise Damaged(f"{file} is not a GGUF file, but {what}. Check where it came from.")
    version = int.from_bytes(start[4:], "little")
    if len(start) == 8 and version not in (2, 3):
        what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
        raise ShardError(f"{file} {what}. mep reads little-endian GGUF, versions 2 and 3.")


class _Cursor:
    """Reads values in order from the start of a file. Raises EOFError at its end."""

    def __init__(self, size: int, read: Callable[[int, int], bytes]):
        self._size, self._read, self._data = size, read, bytearray()
        self.position = 0

    def take(self, count: int) -> bytearray:
        start, end, held = self.position, self.position + count, len(self._data)
        if end > held:
            if end > MAX_HEADER:
                raise ValueError(f"it claims to be longer than {MAX_HEADER} bytes")
            if end > self._size:
                raise EOFError
            self._data += self._read(held, min(end + _STEP, self._size) - held)
        self.position = end
        return self._data[start:end]

    def unpack(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(form, self.take(struct.calcsize(form)))

    def string(self) -> str:
        return self.take(*_LENGTH.unpack(self.take(8))).decode(errors="replace")

    def value(self) -> Any:
        return self._values(self.unpack("<I")[0], 1)[0]

    def tensor(self) -> tuple[str, int, tuple[int, ...], int]:
        name, (axes,) = self.string(), self.unpack("<I")
        *shape, kind, offset = self.unpack(f"<{min(axes, 4)}QIQ")
        if not 1 <= axes <= 4 or not all(0 < n < 2**31 for n in shape):
            raise ValueError(f"{name[:64]!r} has an impossible shape")
        return name, kind, tuple(shape[::-1]), offset

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            return [self._values(*self.unpack("<IQ")) for _ in range(count)]
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        values = np.frombuffer(self.take(count * dtype.itemsize), dtype)
        # A float32's shortest digits are what the original config said: 1e-06, not 9.99999997e-07.
        return [float(str(v)) for v in values] if dtype == np.float32 else values.tolist()
