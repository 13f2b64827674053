"""GGUF's blocks of weights as MLX's packed integers, scales and biases.

A type whose groups have 32 weights and evenly spaced values is one of MLX's formats with its bits
in another order, and keeps its integers. Any other is decoded and quantised again.
"""

from collections.abc import Callable

import gguf
import mlx.core as mx
import numpy as np
from gguf import GGMLQuantizationType as Kind

from ...formats.catalog import Quantization

GROUP = 32
FLOATS = (Kind.F32, Kind.F16, Kind.BF16)
# The integers, one a byte, and then each group's scale and, if the format has one, its bias.
Groups = tuple[np.ndarray, ...]


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _nibbles(data: np.ndarray, run: int) -> np.ndarray:
    """Each `run` bytes hold so many weights in their low halves, and then so many in the high."""
    data = np.ascontiguousarray(data).reshape(len(data), -1, run)
    return np.concatenate([data & 15, data >> 4], axis=-1).reshape(len(data), -1)


def _five_bits(data: np.ndarray) -> np.ndarray:
    return _nibbles(data[:, 4:], 16) | np.unpackbits(data[:, :4], axis=1, bitorder="little") << 4


def _centred(integers: np.ndarray, blocks: np.ndarray, zero: int) -> Groups:
    return integers, (scales := _half(blocks, 0)), -zero * scales


def _k_groups(integers: np.ndarray, blocks: np.ndarray) -> Groups:
    """Eight groups, whose scales and minimums are 6-bit multiples of the block's own."""
    scales, minimums = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    return integers, _half(blocks, 0) * scales, -_half(blocks, 2) * minimums


def _q5_k(blocks: np.ndarray) -> Groups:
    # Bit g of byte i is the fifth bit of weight i in group g.
    fifth = blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None] & 1
    return _k_groups(_nibbles(blocks[:, 48:], 32) | fifth.reshape(len(blocks), -1) << 4, blocks)


# Each type's bits, and how to take its blocks apart.
_KEPT: dict[int, tuple[int, Callable[[np.ndarray], Groups]]] = {
    Kind.Q4_0: (4, lambda b: _centred(_nibbles(b[:, 2:], 16), b, 8)),
    Kind.Q4_1: (4, lambda b: (_nibbles(b[:, 4:], 16), _half(b, 0), _half(b, 2))),
    Kind.Q5_0: (5, lambda b: _centred(_five_bits(b[:, 2:]), b, 16)),
    Kind.Q5_1: (5, lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    Kind.Q8_0: (8, lambda b: _centred(b[:, 2:] ^ 128, b, 128)),
    Kind.Q4_K: (4, lambda b: _k_groups(_nibbles(b[:, 16:], 32), b)),
    Kind.Q5_K: (5, _q5_k),
    Kind.MXFP4: (4, lambda b: (_nibbles(b[:, 1:], 16), b[:, :1])),
}


def can_decode(kind: int) -> bool:
    try:
        decode(np.zeros((1, gguf.GGML_QUANT_SIZES[Kind(kind)][1]), np.uint8), kind)
    except (ValueError, NotImplementedError):
        return False
    return True


def decode(rows: np.ndarray, kind: int) -> np.ndarray:
    """Rows of bytes as rows of float32."""
    return gguf.dequantize(rows, Kind(kind)).astype(np.float32, copy=False)


def kept_format(kind: int) -> Quantization | None:
    """The format of MLX's that holds this type's integers, if there is one."""
    mode = "mxfp4" if kind == Kind.MXFP4 else "affine"
    return Quantization(GROUP, _KEPT[kind][0], mode) if kind in _KEPT else None


def bits_of(kind: int) -> float:
    """A weight's share of its block, scales included."""
    weights, nbytes = gguf.GGML_QUANT_SIZES[Kind(kind)]
    return 8 * nbytes / weights


def shared_format(kinds: set[int]) -> Quantization | None:
    """A format that holds the integers of all these types. Wider integers hold narrower ones."""
    formats = [each for kind in kinds if (each := kept_format(kind))]
    if len(formats) < len(kinds) or len({each.mode for each in formats}) > 1:
        return None
    return max(formats)


def finer_format(kind: int, width: int) -> Quantization:
    """With two more bits than the type has, a second rounding adds little to its own error."""
    bits = int(bits_of(kind)) + 2
    return Quantization(GROUP if width % 64 else 64, bits if bits <= 6 else 8, "affine")


def take_apart(rows: np.ndarray, kind: int) -> Groups:
    """Rows of bytes of a type that has a `kept_format`."""
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[Kind(kind)][1])
    return tuple(part.reshape(len(rows), -1) for part in _KEPT[kind][1](blocks))


def quantize(values: np.ndarray, to: Quantization, dtype: mx.Dtype) -> Groups:
    """Unlike `mx.quantize`, it chooses the integers for the scales and biases as `dtype` will round
    them. At 8 bits that rounding is as large as the integers' own."""

    def rounded(numbers: np.ndarray) -> np.ndarray:
        return np.asarray(mx.array(numbers).astype(dtype).astype(mx.float32))

    groups, top = values.reshape(-1, to.group_size), 2**to.bits - 1
    starts = np.arange(0, values.size, to.group_size)  # `reduceat` beats `min` on short rows.
    biases = rounded(np.minimum.reduceat(values.ravel(), starts))
    scales = rounded((np.maximum.reduceat(values.ravel(), starts) - biases) / top)
    steps = groups - biases[:, None]
    steps /= np.where(scales == 0, 1, scales)[:, None]
    integers = np.rint(steps, out=steps).clip(0, top, out=steps).astype(np.uint8)
    return tuple(part.reshape(len(values), -1) for part in (integers, scales, biases))


def pack(integers: np.ndarray, bits: int) -> np.ndarray:
    """Each row as MLX's words: its integers back to back, from the lowest bit up."""
    data = np.ascontiguousarray(integers)
    if bits == 4:
        pairs = data.view(np.uint16)
        data = (pairs | pairs >> 4).astype(np.uint8)
    elif bits < 8:
        # Close the gaps in each run of eight, which then fills the first `bits` of its bytes.
        for size in (1, 2, 4):
            pairs = data.view(f"u{2 * size}")
            data = pairs & (256**size - 1) | pairs >> (8 * size) << (bits * size)
        data = data.view(np.uint8).reshape(-1, 8)[:, :bits].reshape(len(integers), -1)
    return np.ascontiguousarray(data).view(np.uint32)
