"""All that the operating system tells us: footprint, pressure, limits and the clock.

`MacSystem` is written from Apple's headers and has never been run; each call has a fallback.
"""

import contextlib
import ctypes
import gc
import resource
import struct
import sys
import time
from enum import IntEnum
from pathlib import Path

import mlx.core as mx
import psutil

from shard_tools.formats.arrays import clear_cache

from ..backends import Backend


class Pressure(IntEnum):
    """Numbered as macOS numbers them."""

    NORMAL = 1
    WARNING = 2
    CRITICAL = 4


class System:
    """Linux. It has no state, so any thread may use it."""

    linger_seconds = 0.0  # How long freed memory may stay in the footprint.

    def __init__(self, backend: Backend):
        self.backend = backend

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def footprint(self) -> int:
        """The memory that the budget limits. On CUDA that is the host's and MLX's on the device."""
        return psutil.Process().memory_info().rss + self.backend.device_bytes()[0]

    def peak_footprint(self) -> int:
        on_device = self.backend.device_bytes()[1]
        # getrusage carries over the peak of whichever process started this one; VmHWM doesn't.
        with contextlib.suppress(OSError, IndexError):
            status = Path("/proc/self/status").read_text()
            return int(status.split("VmHWM:")[1].split()[0]) * 1024 + on_device
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + on_device

    def array_bytes(self) -> int:
        """MLX's arrays, and the freed ones that it keeps for reuse."""
        return mx.get_active_memory() + mx.get_cache_memory()

    def ram(self) -> tuple[int, int]:
        """Total and available, within a container's limit."""
        memory = psutil.virtual_memory()
        with contextlib.suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
            anonymous = int(Path("/sys/fs/cgroup/memory.stat").read_text().split()[1])
            return min(memory.total, limit), min(memory.available, limit - anonymous)
        return memory.total, memory.available

    def pressure(self) -> Pressure:
        """Linux has no warning, and this near the end it starts to kill processes."""
        total, available = self.ram()
        short = self.backend.device_free() is None and available < 0.04 * total
        return Pressure.CRITICAL if short else Pressure.NORMAL

    def ceiling(self) -> tuple[int, str]:
        """The largest budget that can be honoured, and what sets it."""
        if limit := self.backend.device_limit():
            return limit, "the GPU may use"
        return self.ram()[0], "this machine has"

    def auto_budget(self) -> int:
        """Most of what is free, and never more than three quarters of the machine."""
        if free := self.backend.device_free():
            return int(0.85 * free)
        total, available = self.ram()
        return int(min(0.85 * available + self.footprint(), 0.75 * total))

    def return_freed_memory(self) -> None:
        """Make what is freed leave the footprint, now and from here on."""
        gc.collect()
        clear_cache()
        with contextlib.suppress(OSError, AttributeError):  # Only glibc has these.
            libc = ctypes.CDLL(None)
            # It would raise this threshold to 32 MB and keep such blocks in a fragmenting heap.
            libc.mallopt(-3, 256 * 1024)  # M_MMAP_THRESHOLD
            libc.malloc_trim(0)


class MacSystem(System):
    linger_seconds = 0.6  # A peer measured up to half a second for Metal's buffers.
    RESERVED = 3_500_000_000  # For macOS, its window server and one or two small programs.

    def footprint(self) -> int:
        return (self._footprints() or (super().footprint(),))[0]

    def peak_footprint(self) -> int:
        return (self._footprints() or (super().peak_footprint(),))[-1]

    def pressure(self) -> Pressure:
        level, size = ctypes.c_int(1), ctypes.c_size_t(4)
        with contextlib.suppress(OSError, AttributeError, ValueError):
            name = b"kern.memorystatus_vm_pressure_level"
            ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(level), ctypes.byref(size), None, 0)
            return Pressure(level.value)
        return Pressure.NORMAL

    def ceiling(self) -> tuple[int, str]:
        """Short of the GPU's whole allowance, which the window server shares."""
        total = self.ram()[0]
        limit = min(0.95 * (self.backend.device_limit() or total), total - self.RESERVED)
        return int(limit), "this Mac can spare"

    def auto_budget(self) -> int:
        total, available = self.ram()
        available = max(available, total // 2)  # macOS compresses idle apps when asked for more.
        return int(min(0.85 * available + self.footprint(), 0.95 * self.ceiling()[0]))

    def _footprints(self) -> tuple[int, int] | None:
        """Now and at its peak. RSS leaves out what Metal allocates."""
        info = ctypes.create_string_buffer(512)
        with contextlib.suppress(OSError, AttributeError):
            if ctypes.CDLL(None).proc_pid_rusage(psutil.Process().pid, 4, info) == 0:
                return parse_rusage(info.raw)
        return None


def parse_rusage(info: bytes) -> tuple[int, int]:
    """`ri_phys_footprint` and `ri_lifetime_max_phys_footprint` of a `rusage_info_v4`."""
    fields = struct.unpack_from("29Q", info, 16)  # After the UUID.
    return fields[7], fields[28]


def this_system(backend: Backend) -> System:
    return (MacSystem if sys.platform == "darwin" else System)(backend)
