"""The arrays that hold a pool's slots, and how bytes get into them."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from shard_tools.formats.arrays import clear_cache, dtype_of, filled, placeholder
from shard_tools.formats.catalog import Layout
from shard_tools.formats.tensorfile import Spec

Fill = Callable[[list[memoryview]], object]
HUGE_PAGE = 2 * 2**20
FREES_AS_IT_COPIES = sys.platform == "linux"  # It can give back part of an array at once.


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
        return _on_a_page(spec)

    def _attach(self, layout: Layout) -> None:
        self._views = [memoryview(array).cast("B") for array in self.arrays.values()]
        self.touched_early = HUGE_PAGE * sum(map(_use_huge_pages, self._views))

    def carry(self, layout: Layout, slots: int, moves: list[tuple[int, int]], unused: bool) -> None:
        """Become so many slots, and copy each of `moves` from its old slot to its new. Each array
        is freed before the next is copied, if nothing else holds it. If no graph can still read
        them, they are `unused`, and may be freed even as they are copied."""
        for spec, size in zip(layout.tensors, self.sizes):
            copy = functools.partial(_move_slots, self._views.pop(0), size, moves, unused)
            self.arrays[spec.name] = _on_a_page(
                Spec(spec.name, spec.dtype, (slots, *spec.shape)), copy
            )
            del copy
            clear_cache()
        self._attach(layout)

    def stacks(self) -> list[tuple[int, int]]:
        """Each array's address and a slot's bytes of it, for the native core."""
        return list(zip(map(_address, self._views), self.sizes))

    @staticmethod
    def overwrite(target: mx.array, source: mx.array) -> None:
        """Give one computed, contiguous array the bytes of another. Only if `in_place`."""
        memoryview(target).cast("B")[:] = memoryview(source).cast("B")

    def write(self, slot: int, fill: Fill) -> None:
        """Have `fill` write one expert's tensors. Any thread may call this."""
        fill([view[slot * n : (slot + 1) * n] for view, n in zip(self._views, self.sizes)])

    def commit(self, slot: int) -> None:
        """Called after `write` and before the slot is used, by the thread that has the Pager."""


def _on_a_page(spec: Spec, fill: Callable[[memoryview], object] = len) -> mx.array:
    """An array that starts on a page, as a shard's data does. A CPU array starts a few bytes past
    one, and at just that distance AMD's processors copy three times more slowly."""
    if mx.default_device() != mx.cpu:
        return filled(spec, fill)

    def skipped(view: memoryview) -> int:
        return -_address(view) % mmap.PAGESIZE

    count, itemsize = math.prod(spec.shape), dtype_of(spec).size
    flat = Spec(spec.name, spec.dtype, (count + mmap.PAGESIZE // itemsize,))
    padded = filled(flat, lambda view: fill(view[skipped(view) :][: spec.nbytes]))
    start = skipped(memoryview(padded).cast("B")) // itemsize
    mx.eval(array := padded[start : start + count].reshape(spec.shape))
    return array


def _address(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


def _advise(view: memoryview, advice: int) -> None:
    """For the pages that lie wholly in `view`."""
    start = -(-_address(view) // mmap.PAGESIZE) * mmap.PAGESIZE
    length = max(0, _address(view) + len(view) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def _use_huge_pages(view: memoryview) -> bool:
    """Products and reads both sweep whole experts, and gain from fewer, larger pages."""
    if sys.platform == "linux" and len(view) >= 8 * HUGE_PAGE:
        _advise(view, mmap.MADV_HUGEPAGE)
        return True
    return False


def _move_slots(
    old: memoryview, size: int, moves: list[tuple[int, int]], unused: bool, new: memoryview
) -> None:
    _use_huge_pages(new)
    freed = 0
    for source, target in sorted(moves):
        if unused and FREES_AS_IT_COPIES and source * size - freed >= HUGE_PAGE:
            _advise(old[freed : source * size], mmap.MADV_DONTNEED)
            freed = source * size
        new[target * size : (target + 1) * size] = old[source * size : (source + 1) * size]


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
        mx.eval(target := mx.arange(8192), source := 2 * target)
        memory.overwrite(target, source)
        return bool(mx.array_equal(target, source))
    except Exception:  # Whatever went wrong, the fallback is the answer.
        return False


def _painter(value: int) -> Fill:
    return lambda views: np.frombuffer(views[0], np.uint8).fill(value)
