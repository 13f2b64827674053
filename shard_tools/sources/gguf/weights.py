"""A GGUF model's weights in mlx-lm's terms, read a few rows at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Kind

from ...errors import Damaged, ShardError
from ...formats.arrays import dtype_of
from ...formats.catalog import Blob, Extent, Quantization
from ...formats.tensorfile import Spec
from . import blocks
from .families import Parameter
from .header import AGAIN, Stored

CHUNK = 2**19  # Weights converted at a time, so that the steps between stay in the CPU's cache.
Arrays = dict[str, mx.array]
Read = Callable[[Blob, list[memoryview]], object]


class Weights:
    """Knows each tensor's converted shape from the headers alone. It never changes."""

    def __init__(self, parameters: Iterable[Parameter], fixed: list[tuple[Stored, np.ndarray]]):
        """`fixed` has the tensors that are no parameter, each with the values that it must have."""
        parameters, self._fixed = list(parameters), fixed
        kinds = {stored.kind for p in parameters for stored in (p.stored, p.more) if stored}
        for kind in kinds:
            if not blocks.can_decode(kind):
                name = Kind(kind).name if kind in list(Kind) else f"number {kind}"
                raise NotImplementedError(f"tensors of the type {name}")
        # MLX computes in the type of the scales. GGUF's is float16, which these models' activations
        # can overflow, so they get the bfloat16 that they were trained in.
        self.dtype = "F32" if kinds == {Kind.F32} else "BF16"
        self._tensors = {p.name: _Tensor(p, self.dtype) for p in parameters}
        self.specs = [spec for tensor in self._tensors.values() for spec in tensor.specs]

    @property
    def formats(self) -> dict[str, Quantization]:
        """Of each quantised module, by its path."""
        return {n.removesuffix(".weight"): t.format for n, t in self._tensors.items() if t.format}

    @property
    def lossy(self) -> list[str]:
        """What is requantised, in words."""
        sizes: Counter[tuple[str, int]] = Counter()
        for tensor in self._tensors.values():
            if tensor.format and not tensor.keeps_integers:
                sizes[Kind(tensor.kind).name, tensor.format.bits] += tensor.size
        total = sum(tensor.size for tensor in self._tensors.values())
        return [
            f"{kind} tensors ({max(size / total, 0.01):.0%} of the weights) requantised to "
            f"{bits} bits"
            for (kind, bits), size in sizes.most_common()
        ]

    def growth(self) -> tuple[list[str], float, float] | None:
        """If many experts are of types of under 5 bits that must be requantised: those types, and
        the experts' bits a weight before and after."""
        experts = [t for t in self._tensors.values() if t.stacked and t.format]
        grown = [t for t in experts if not t.keeps_integers and blocks.bits_of(t.kind) < 5]
        total = sum(t.size for t in experts)
        if sum(t.size for t in grown) <= total / 4:
            return None
        before = sum(t.size * blocks.bits_of(t.kind) for t in experts) / total
        after = 8 * sum(spec.nbytes for t in experts for spec in t.specs) / total
        return sorted({Kind(t.kind).name for t in grown}), before, after

    def check_fixed(self, read: Read) -> None:
        for stored, wanted in self._fixed:
            values = blocks.decode(_read_rows(stored, np.arange(1), read), stored.kind)[0]
            if values.shape != wanted.shape or not np.allclose(values, wanted):
                raise ShardError(
                    f"{stored.name} in {stored.file} is not what this family's models have, and "
                    "mep can't apply it. Use the model's safetensors or MLX version."
                )

    def chunks(self, name: str, read: Read) -> Iterator[Arrays]:
        """Runs of rows of a parameter of the trunk, each with its scales and biases."""
        return self._tensors[name].chunks(0, read)

    def expert(self, path: str, expert: int, read: Read) -> Arrays:
        """One expert of the module at `path`, with its tensors named as within that module."""
        arrays = {}
        for name, tensor in self._tensors.items():
            if name.startswith(f"{path}."):
                chunks = list(tensor.chunks(expert, read))
                for key in chunks[0]:
                    arrays[key.removeprefix(f"{path}.")] = mx.concatenate([c[key] for c in chunks])
        return arrays


class _Tensor:
    """One parameter, as a matrix or a stack of them. A vector is a matrix of one row."""

    def __init__(self, parameter: Parameter, dtype: str):
        self._parameter, self.stored, self.stacked = parameter, parameter.stored, parameter.stacked
        kinds = {stored.kind for stored in (parameter.stored, parameter.more) if stored}
        self.kind = max(kinds, key=blocks.bits_of)
        shape, columns = self.stored.shape[parameter.stacked :], parameter.columns
        if len(shape) not in (1, 2):
            raise ValueError(f"{self.stored.name} has {len(self.stored.shape)} axes")
        self._stored_rows = math.prod(shape[:-1])
        self._rows = range(self._stored_rows) if parameter.rows is None else parameter.rows
        width = shape[-1] if columns is None else len(columns)
        self._shape = parameter.shape or (len(self._rows), width)[-len(shape) :]
        if math.prod(self._shape) != len(self._rows) * width:
            raise ValueError(f"the shape of {self.stored.name} is not what the metadata says")
        stack = self.stored.shape[: parameter.stacked]
        self.size = math.prod(stack + self._shape)
        self.format, self.keeps_integers = None, False
        if len(self._shape) == 2 and self.kind not in blocks.FLOATS:
            kept = blocks.shared_format(kinds)
            self.keeps_integers = bool(kept) and (columns is None or _moves_whole_groups(columns))
            self.format = kept if self.keeps_integers else blocks.finer_format(self.kind, width)
        if not self.format:
            self.specs = [
                Spec(parameter.name, "F32" if parameter.function else dtype, stack + self._shape)
            ]
            return
        module, rows = parameter.name.removesuffix(".weight"), (*stack, len(self._rows))
        groups, affine = (*rows, width // self.format.group_size), self.format.mode == "affine"
        self.specs = [
            Spec(parameter.name, "U32", (*rows, width * self.format.bits // 32)),
            Spec(f"{module}.scales", dtype if affine else "U8", groups),
            *[Spec(f"{module}.biases", dtype, groups)] * affine,
        ]

    def chunks(self, expert: int, read: Read) -> Iterator[Arrays]:
        step = max(1, CHUNK // self.stored.shape[-1])
        for start in range(0, len(self._rows), step):
            rows = np.asarray(self._rows[start : start + step])
            with np.errstate(all="ignore"):  # What damaged bytes give is refused below.
                parts = self._gather(expert, rows, read)
            if not all(np.isfinite(part).all() for part in parts if part.dtype == np.float32):
                raise Damaged(
                    f"{self.stored.name} in {self.stored.file} is damaged: it holds numbers that "
                    f"are not finite. {AGAIN}"
                )
            if not self.format:
                parts = (parts[0].reshape(-1, *self._shape[1:]),)
            yield {s.name: mx.array(part).astype(dtype_of(s)) for s, part in zip(self.specs, parts)}

    def _gather(self, expert: int, rows: np.ndarray, read: Read) -> blocks.Groups:
        def converted(stored: Stored, rows: np.ndarray) -> blocks.Groups:
            return self._convert(_read_rows(stored, rows, read), stored.kind)

        if not (more := self._parameter.more):
            return converted(self.stored, rows + expert * self._stored_rows)
        first = rows < self._stored_rows
        sources = (self.stored, rows[first]), (more, rows[~first] - self._stored_rows)
        pieces = [converted(stored, own) for stored, own in sources if own.size]
        order = np.argsort(np.argsort(~first, kind="stable"))
        return tuple(np.concatenate(part)[order] for part in zip(*pieces))

    def _convert(self, data: np.ndarray, kind: int) -> blocks.Groups:
        columns, function = self._parameter.columns, self._parameter.function
        if self.format and self.keeps_integers:
            integers, *rest = blocks.take_apart(data, kind)
            if columns is not None:
                groups = columns[:: blocks.GROUP] // blocks.GROUP
                integers, rest = integers[:, columns], [part[:, groups] for part in rest]
        else:
            values = blocks.decode(data, kind)
            values = values if columns is None else values[:, columns]
            if not self.format:
                return (function(values) if function else values,)
            integers, *rest = blocks.quantize(values, self.format, dtype_of(self.specs[1]))
        return blocks.pack(integers, self.format.bits), *rest


def _read_rows(stored: Stored, rows: np.ndarray, read: Read) -> np.ndarray:
    size, runs = stored.row_bytes, np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    extents = [Extent(stored.file, stored.offset + int(r[0]) * size, len(r) * size) for r in runs]
    data = np.empty((len(rows), size), np.uint8)
    read(Blob(extents), [data.data.cast("B")])
    return data


def _moves_whole_groups(columns: np.ndarray) -> bool:
    groups = columns.reshape(-1, blocks.GROUP)
    return bool(
        (groups == groups[:, :1] // blocks.GROUP * blocks.GROUP + range(blocks.GROUP)).all()
    )
