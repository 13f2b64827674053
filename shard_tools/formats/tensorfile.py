"""Safetensors headers. The library reads tensors but won't say where they lie or pad a header."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import Damaged, ShardError

PAGE = 16384
MAX_HEADER = 100_000_000  # The format's own limit.

# Safetensors name: (MLX name, bytes an item). MLX keeps 8-bit floats as bytes.
DTYPES = {
    "BOOL": ("bool_", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "U16": ("uint16", 2),
    "I16": ("int16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "U32": ("uint32", 4),
    "I32": ("int32", 4),
    "F32": ("float32", 4),
    "U64": ("uint64", 8),
    "I64": ("int64", 8),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
    "F8_E4M3": ("uint8", 1),
    "F8_E8M0": ("uint8", 1),
}
UNREAD_DTYPES = ("F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F6_E2M3", "F6_E3M2", "F4")


@dataclass(frozen=True)
class Spec:
    """A tensor without its data."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]

    @classmethod
    def checked(cls, name: str, dtype: str, shape: Iterable[int]) -> "Spec":
        """From stored values; raises ValueError on nonsense."""
        spec = cls(name, dtype, tuple(shape))
        if dtype not in DTYPES:
            raise ValueError(f"{name} has the type {dtype}, which MLX lacks")
        if not all(type(n) is int and 0 <= n < 2**31 for n in spec.shape):
            raise ValueError(f"{name} has an impossible shape")
        return spec


@dataclass(frozen=True)
class Tensor:
    """A tensor and where its data lies."""

    spec: Spec
    file: str
    offset: int


def refuse_stand_ins(file: str, start: bytes) -> None:
    """What people have in place of weights, known by its first eight bytes."""
    if start.startswith(b"GGUF"):
        raise Damaged(f"{file} is a GGUF file. Name the file itself, and not its folder.")
    if start == b"version ":
        raise Damaged(f"{file} is a Git LFS pointer, not weights. Run `git lfs pull` beside it.")


def parse_header(file: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, Tensor]:
    """The tensors of `file`, which has `size` bytes that `read(offset, length)` returns."""
    again = "Download or copy it again."
    start = read(0, min(8, size)) if size else b""
    refuse_stand_ins(file, start)
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER:
        raise Damaged(f"{file} is damaged: it claims a header of {length} bytes. {again}")
    if size < 8 + length or not length:
        raise Damaged(f"{file} is truncated: it ends inside its header. {again}")
    tensors = {}
    try:
        for name, entry in json.loads(read(8, length), object_pairs_hook=_once_each).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] in UNREAD_DTYPES:
                raise ShardError(
                    f"{name} in {file} has the type {entry['dtype']}, which MLX can't read. Use "
                    "the model's unquantised or MLX version."
                )
            spec = Spec.checked(name, entry["dtype"], entry["shape"])
            begin, end = entry["data_offsets"]
            if type(begin) is not int or begin < 0 or end - begin != spec.nbytes:
                raise ValueError(f"the size of {name} does not match its shape")
            tensors[name] = Tensor(spec, file, 8 + length + begin)
        needed = 8 + length
        for tensor in sorted(tensors.values(), key=lambda t: (t.offset, t.spec.nbytes)):
            if tensor.offset != needed:
                how = "overlaps another tensor" if tensor.offset < needed else "follows a hole"
                raise ValueError(f"{tensor.spec.name} {how}")
            needed += tensor.spec.nbytes
        if needed < size:
            raise ValueError(f"{size - needed} bytes follow the last tensor")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{file} has a damaged header ({error}). {again}") from error
    if needed > size:
        raise Damaged(f"{file} is truncated: it has {size} of {needed} bytes. {again}")
    return tensors


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]} is there twice")
    return entries


def make_header(specs: Iterable[Spec], metadata: dict[str, str] | None = None) -> bytes:
    """A header for `specs` stored back to back, padded so that the data starts on a page."""
    entries: dict[str, object] = {"__metadata__": {"format": "mlx", **(metadata or {})}}
    offset = 0
    for spec in specs:
        span = [offset, offset + spec.nbytes]
        entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)
    return len(text).to_bytes(8, "little") + text
