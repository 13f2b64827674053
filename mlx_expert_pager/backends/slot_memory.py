"""The arrays that hold a pool's slots, and how bytes get into them."""

import ctypes
import mmap
import sys
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from shard_tools.formats.arrays import filled, placeholder
from shard_tools.formats.catalog import Layout
from shard_tools.formats.tensorfile import Spec

Fill = Callable[[list[memoryview]], object]
HUGE_PAGE = 2 * 2**20


class SlotMemory:
    """Readers write straight into the arrays, which CPU and Metal both allow."""

    name = "direct"
    in_place = True  # A graph that is built before a write sees it all the same.
    touched_early = 0  # The most bytes of unwritten slots that share a page with written ones.

    def __init__(self, layout: Layout, slots: int):
        self.sizes = [spec.nbytes for spec in layout.tensors]
        specs = [Spec(spec.name, spec.dtype, (slots, *spec.shape)) for spec in layout.tensors]
        self.arrays = {spec.name: self._allocate(spec) for spec in specs}
        self._attach(layout)

    def _allocate(self, spec: Spec) -> mx.array:
        return filled(spec)

    def _attach(self, layout: Layout) -> None:
        self._views = [memoryview(array).cast("B") for array in self.arrays.values()]
        for (address, _), view in zip(self.stacks(), self._views):
            if sys.platform == "linux" and len(view) >= 8 * HUGE_PAGE:
                # Products and reads both sweep whole experts, and gain from fewer, larger pages.
                span = (
                    ctypes.c_void_p(address - address % mmap.PAGESIZE),
                    ctypes.c_size_t(len(view)),
                )
                ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
                self.touched_early += HUGE_PAGE

    def stacks(self) -> list[tuple[int, int]]:
        """Each array's address and a slot's bytes of it, for the native core."""
        addresses = (np.frombuffer(view, np.uint8).ctypes.data for view in self._views)
        return list(zip(addresses, self.sizes))

    def write(self, slot: int, fill: Fill) -> None:
        """Have `fill` write one expert's tensors. Any thread may call this."""
        fill([view[slot * n : (slot + 1) * n] for view, n in zip(self._views, self.sizes)])

    def commit(self, slot: int) -> None:
        """Called after `write` and before the slot is used, by the thread that has the Pager."""


class CopiedMemory(SlotMemory):
    """The fallback: slower, but within what MLX promises."""

    name = "copied"
    in_place = False

    def _allocate(self, spec: Spec) -> mx.array:
        array = placeholder(spec)
        mx.eval(array)
        return array

    def _attach(self, layout: Layout) -> None:
        self._written: dict[int, list[bytearray]] = {}

    def write(self, slot: int, fill: Fill) -> None:
        buffers = [bytearray(size) for size in self.sizes]
        fill([memoryview(buffer) for buffer in buffers])
        self._written[slot] = buffers

    def commit(self, slot: int) -> None:
        for array, buffer in zip(self.arrays.values(), self._written.get(slot, ())):
            row = mx.array(np.frombuffer(buffer, np.uint8)).view(array.dtype)
            array[slot] = row.reshape(array.shape[1:])
        mx.eval(self.arrays)
        self._written.pop(slot, None)


def works(memory_class: type[SlotMemory]) -> bool:
    """Whether kernels see what is written, also over what they have read before."""
    try:
        memory = memory_class(Layout((Spec("probe", "U32", (8192,)),), ()), 3)
        for value in (0x11, 0x22):
            memory.write(1, _painter(value))
            memory.commit(1)
            if not mx.all(memory.arrays["probe"][mx.array([1])] == value * 0x01010101).item():
                return False
    except Exception:  # Whatever went wrong, the fallback is the answer.
        return False
    return True


def _painter(value: int) -> Fill:
    return lambda views: np.frombuffer(views[0], np.uint8).fill(value)
