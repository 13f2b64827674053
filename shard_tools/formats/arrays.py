"""Between MLX arrays and plain bytes, without a second copy."""

import atexit
import io
import threading
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from .tensorfile import DTYPES, Spec

_NAMES = {getattr(mx, mlx_name): name for name, (mlx_name, _) in reversed(DTYPES.items())}

# One of MLX's threads lets go of the last file that `filled` gave it a moment after the read. That
# needs the GIL, and aborts the process if the interpreter is going down by then.
atexit.register(time.sleep, 0.02)
# `mx.clear_cache` and `mx.set_cache_limit` keep the GIL while they wait for every CPU stream, and a
# stream that is in `filled` waits for the GIL. On two threads at once they would wait for good.
_filling = threading.RLock()


def clear_cache() -> None:
    """In place of `mx.clear_cache`, which is not safe beside `filled`."""
    with _filling:
        mx.clear_cache()


def set_cache_limit(nbytes: int) -> int:
    """In place of `mx.set_cache_limit`, for the same reason."""
    with _filling:
        return mx.set_cache_limit(nbytes)


def dtype_of(spec: Spec) -> mx.Dtype:
    return getattr(mx, DTYPES[spec.dtype][0])


def spec_of(name: str, array: mx.array) -> Spec:
    return Spec(name, _NAMES[array.dtype], tuple(array.shape))


def placeholder(spec: Spec) -> mx.array:
    """Has the shape and type, and costs nothing unless it is evaluated."""
    return mx.zeros(spec.shape, dtype_of(spec))


def as_bytes(array: mx.array) -> memoryview:
    return memoryview(mx.contiguous(array).reshape(-1)).cast("B") if array.size else memoryview(b"")


class _ArrayFile(io.RawIOBase):
    """Looks like an .npy file to `mx.load`, and hands the array's memory to `fill`."""

    def __init__(self, spec: Spec, fill: Callable[[memoryview], object]):
        header = io.BytesIO()
        kind = {"descr": f"<u{DTYPES[spec.dtype][1]}", "fortran_order": False, "shape": spec.shape}
        np.lib.format.write_array_header_1_0(header, kind)
        self._header, self._position, self._fill = header.getvalue(), 0, fill
        self.error: BaseException | None = None

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if self._position < len(self._header):
            view[:] = self._header[self._position : self._position + len(view)]
        else:
            try:
                self._fill(view)
            except BaseException as error:  # This is one of MLX's threads, which would abort.
                self.error = error
        self._position += len(view)
        return len(view)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (self._position if whence else 0)
        return self._position

    def tell(self) -> int:
        return self._position


def filled(spec: Spec, fill: Callable[[memoryview], object] | memoryview = len) -> mx.array:
    """An evaluated array whose memory `fill` holds or writes. By default its pages stay untouched.

    `mx.empty` writes zeros, which takes seconds a gigabyte on some machines.
    """
    if not spec.nbytes:
        return placeholder(spec)
    file = _ArrayFile(spec, _copier(fill) if isinstance(fill, memoryview) else fill)
    with _filling:
        array = mx.load(file, format="npy").view(dtype_of(spec))
        mx.eval(array)
    if file.error:
        raise file.error
    return array


def _copier(data: memoryview) -> Callable[[memoryview], None]:
    def copy(view: memoryview) -> None:
        view[:] = data

    return copy
