"""Filling slots on CUDA, through the driver and pinned buffers.

A host view would move an array into managed memory, and assigning through MLX is several times
slower than a copy to the array's device address.
"""

import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import mlx.core as mx

from shard_tools.formats.catalog import Layout

from ..errors import PagerError
from .slot_memory import CopiedMemory, Fill

LIBRARY = "libcuda.so.1"


class Driver:
    def __init__(self) -> None:
        # Calls that return at once keep the GIL: winning it back costs more than they do.
        self._quick, self._slow = ctypes.PyDLL(LIBRARY), ctypes.CDLL(LIBRARY)
        self._copy = self._quick.cuMemcpyHtoDAsync_v2
        self._copy.argtypes = [c_uint64, c_void_p, c_size_t, c_void_p]
        self._context, self._thread = c_void_p(), threading.local()
        _check(self._slow.cuInit(0))
        _check(self._slow.cuDevicePrimaryCtxRetain(byref(self._context), c_int(0)))

    def call(self, name: str, *args: Any) -> None:
        if not hasattr(self._thread, "bound"):
            _check(self._slow.cuCtxSetCurrent(self._context))
            self._thread.bound = True
        _check(getattr(self._slow, name)(*args))

    def copy(self, target: int, source: int, size: int, stream: c_void_p) -> None:
        if not hasattr(self._thread, "bound"):
            self.call("cuCtxSetCurrent", self._context)
        _check(self._copy(target, source, size, stream))

    def for_uploads(self) -> list[int]:
        """The context and the functions that the native core needs, as addresses."""
        names = "cuCtxSetCurrent", "cuMemcpyHtoDAsync_v2", "cuStreamSynchronize"
        pointers = [self._context, *(ctypes.cast(self._slow[name], c_void_p) for name in names)]
        return [pointer.value or 0 for pointer in pointers]


def _check(status: int) -> None:
    if status:
        raise PagerError(f"The CUDA driver failed with error {status}. Try MEP_WRITER=copied.")


driver = cache(Driver)


class Pinned:
    """Host memory that the device can read, with a stream to copy it on."""

    def __init__(self, size: int):
        self._driver, pointer, self.stream = driver(), c_void_p(), c_void_p()
        self._driver.call("cuMemHostAlloc", byref(pointer), c_size_t(size), 0)
        self._driver.call("cuStreamCreate", byref(self.stream), 1)  # Non-blocking.
        self.address = pointer.value or 0
        self.view = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")

    def upload(self, spans: list[tuple[int, int]]) -> None:
        """Copy consecutive pieces to device addresses, given as (address, size)."""
        source = self.address
        try:
            for target, size in spans:
                self._driver.copy(target, source, size, self.stream)
                source += size
        finally:
            self._driver.call("cuStreamSynchronize", self.stream)

    def __del__(self) -> None:
        if hasattr(self, "view"):
            self._driver.call("cuStreamDestroy_v2", self.stream)
            self._driver.call("cuMemFreeHost", c_void_p(self.address))


@cache
def _address_kernel() -> Any:
    source = "out[0] = reinterpret_cast<unsigned long long>(array);"
    return mx.fast.cuda_kernel("mep_address", ["array"], ["out"], source)


def _address(array: mx.array) -> int:
    one = (1, 1, 1)
    (address,) = _address_kernel()(
        inputs=[array], output_shapes=[(1,)], output_dtypes=[mx.uint64], grid=one, threadgroup=one
    )
    return address.item()


class CudaMemory(CopiedMemory):
    name = "pinned"
    in_place = True
    _staging = threading.local()

    def _attach(self, layout: Layout) -> None:
        self._addresses = [_address(array) for array in self.arrays.values()]
        self._nbytes = layout.nbytes

    def stacks(self) -> list[tuple[int, int]]:
        return list(zip(self._addresses, self.sizes))

    @staticmethod
    def overwrite(target: mx.array, source: mx.array) -> None:
        places = c_uint64(_address(target)), c_uint64(_address(source))
        driver().call("cuMemcpyDtoD_v2", *places, c_size_t(source.nbytes))
        # A copy within the device doesn't wait by itself. Waiting for the whole context is an error
        # while another thread's MLX captures a graph, so this waits for the copy's null stream.
        driver().call("cuStreamSynchronize", None)

    def write(self, slot: int, fill: Fill) -> None:
        staging = getattr(self._staging, "buffer", None)
        if staging is None or len(staging.view) < self._nbytes:
            staging = self._staging.buffer = Pinned(self._nbytes)
        fill([staging.view[: self._nbytes]])
        staging.upload([(at + slot * n, n) for at, n in self.stacks()])

    def commit(self, slot: int) -> None:
        pass
