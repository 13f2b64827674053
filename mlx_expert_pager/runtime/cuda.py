"""Slots and the link on CUDA, through the driver and pinned buffers.

A host view would move an array into managed memory, and assigning through MLX is several times
slower than a copy to the array's device address.
"""

import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from shard_tools.catalog import Layout

from ..errors import PagerError
from .memory import CopiedMemory, Fill, Link

MAILBOX = 16384  # Numbers. Larger messages, as in prefill, go the ordinary way.


class _Driver:
    def __init__(self) -> None:
        # Calls that return at once keep the GIL: winning it back costs more than they do.
        self._quick, self._slow = ctypes.PyDLL("libcuda.so.1"), ctypes.CDLL("libcuda.so.1")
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


def _check(status: int) -> None:
    if status:
        raise PagerError(f"The CUDA driver failed with error {status}. Try MEP_WRITER=copied.")


_driver = cache(_Driver)


class _Pinned:
    """Host memory that the device can read and write, with a stream to copy it on."""

    def __init__(self, size: int):
        self._driver, pointer, self._stream = _driver(), c_void_p(), c_void_p()
        self._driver.call("cuMemHostAlloc", byref(pointer), c_size_t(size), 3)  # Portable, mapped.
        self._driver.call("cuStreamCreate", byref(self._stream), 1)  # Non-blocking.
        self.address = pointer.value or 0
        self.view = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")

    def upload(self, spans: list[tuple[int, int]]) -> None:
        """Copy consecutive pieces to device addresses, given as (address, size)."""
        source = self.address
        try:
            for target, size in spans:
                self._driver.copy(target, source, size, self._stream)
                source += size
        finally:
            self._driver.call("cuStreamSynchronize", self._stream)

    def __del__(self) -> None:
        if hasattr(self, "view"):
            self._driver.call("cuStreamDestroy_v2", self._stream)
            self._driver.call("cuMemFreeHost", c_void_p(self.address))


@cache
def _kernel(name: str) -> Any:
    inputs, source = {
        "mep_address": (["array"], "out[0] = reinterpret_cast<unsigned long long>(array);"),
        "mep_post": (
            ["box", "ids", "guess"],
            """float* host = reinterpret_cast<float*>(box[0]);
            for (int i = threadIdx.x; i < IDS + GUESS; i += blockDim.x)
                host[i] = i < IDS ? static_cast<float>(ids[i]) : static_cast<float>(guess[i - IDS]);
            __threadfence_system();""",
        ),
    }[name]
    return mx.fast.cuda_kernel(name=name, input_names=inputs, output_names=["out"], source=source)


def _launch(name: str, inputs: list[mx.array], threads: int, **template: int) -> mx.array:
    return _kernel(name)(
        inputs=inputs,
        template=list(template.items()),
        output_shapes=[(4,)],
        output_dtypes=[mx.uint64],
        grid=(threads, 1, 1),
        threadgroup=(threads, 1, 1),
    )[0]


def _address(array: mx.array) -> int:
    return _launch("mep_address", [array], 1)[0].item()


class CudaMemory(CopiedMemory):
    name = "pinned"
    in_place = True
    _staging = threading.local()

    def _attach(self, layout: Layout) -> None:
        self._addresses = [_address(array) for array in self.arrays.values()]
        self._nbytes = layout.nbytes

    def write(self, slot: int, fill: Fill) -> None:
        staging = getattr(self._staging, "buffer", None)
        if staging is None or len(staging.view) < self._nbytes:
            staging = self._staging.buffer = _Pinned(self._nbytes)
        fill([staging.view[: self._nbytes]])
        staging.upload([(at + slot * n, n) for at, n in zip(self._addresses, self.sizes)])

    def commit(self, slot: int) -> None:
        pass


class CudaLink(Link):
    """Avoids managed memory in both directions: each use of it costs an allocation or a fault."""

    def __init__(self) -> None:
        self._inbox, self._outbox = _Pinned(4 * MAILBOX), _Pinned(4 * MAILBOX)
        self._received = np.frombuffer(self._inbox.view, np.float32)
        self._sent = np.frombuffer(self._outbox.view, np.uint32)
        self._box = mx.zeros((4,), mx.uint64) + mx.array(np.uint64(self._inbox.address))
        self._slots: dict[tuple[int, ...], tuple[mx.array, int]] = {}
        mx.eval(self._box)

    def receive(
        self, ids: mx.array, guess: mx.array | None, after: list[mx.array]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        count, extra = ids.size, 0 if guess is None else guess.size
        # Each size is a kernel to compile, so only decoding comes this way.
        if count != ids.shape[-1] or count + extra > MAILBOX:
            return super().receive(ids, guess, after)
        inputs = [self._box, ids, ids if guess is None else guess]
        mx.eval(_launch("mep_post", inputs, 128, IDS=count, GUESS=extra), after)
        chosen = self._received[:count].astype(np.int64).reshape(ids.shape)
        if guess is None:
            return chosen, None
        return chosen, self._received[count : count + extra].reshape(guess.shape).copy()

    def send(self, slots: list[int], shape: tuple[int, ...]) -> mx.array:
        if len(slots) != shape[-1]:
            return super().send(slots, shape)
        if shape not in self._slots:
            array = mx.zeros(shape, mx.uint32) + mx.zeros(shape, mx.uint32)
            self._slots[shape] = array, _address(array)
        array, address = self._slots[shape]
        self._sent[: len(slots)] = slots
        self._outbox.upload([(address, 4 * len(slots))])
        return array
