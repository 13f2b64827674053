"""What this machine offers, and what this process takes of it.

The macOS branches are written from Apple's headers; each falls back if its call fails.
"""

import contextlib
import ctypes
import gc
import platform
import resource
import struct
import sys
from pathlib import Path

import mlx.core as mx
import psutil


def backend() -> str:
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def describe() -> str:
    """The hardware, to label figures with."""
    if backend() != "cpu":
        return f"{mx.device_info().get('device_name', 'GPU')} ({backend()})"
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if "model name" in line).split(": ")[1]
    return f"{name}, {psutil.cpu_count()} cores (cpu)"


def _mac_footprints() -> tuple[int, int] | None:
    """Now and at its peak. RSS leaves out what Metal allocates."""
    if sys.platform == "darwin":
        info = ctypes.create_string_buffer(512)
        with contextlib.suppress(OSError, AttributeError):
            if ctypes.CDLL(None).proc_pid_rusage(psutil.Process().pid, 4, info) == 0:
                return parse_rusage(info.raw)
    return None


def parse_rusage(info: bytes) -> tuple[int, int]:
    """`ri_phys_footprint` and `ri_lifetime_max_phys_footprint` of a `rusage_info_v4`."""
    fields = struct.unpack_from("29Q", info, 16)  # After the UUID.
    return fields[7], fields[28]


def footprint() -> int:
    """The memory that the budget limits. On CUDA that is the host's and MLX's on the device."""
    if mac := _mac_footprints():
        return mac[0]
    on_gpu = mx.get_active_memory() + mx.get_cache_memory() if backend() != "cpu" else 0
    return psutil.Process().memory_info().rss + on_gpu


def peak_footprint() -> int:
    if mac := _mac_footprints():
        return mac[1]
    on_gpu = mx.get_peak_memory() if backend() != "cpu" else 0
    # getrusage carries over the peak of whichever process started this one; VmHWM doesn't.
    with contextlib.suppress(OSError, IndexError):
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 + on_gpu
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit + on_gpu


def _ram() -> tuple[int, int]:
    """Total and available, within a container's limit."""
    memory = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = int(Path("/sys/fs/cgroup/memory.stat").read_text().split()[1])  # Anonymous pages.
        return min(memory.total, limit), min(memory.available, limit - used)
    return memory.total, memory.available


def ceiling() -> tuple[int, str]:
    """The largest budget that can be honoured, and what sets it."""
    if backend() == "cpu":
        return _ram()[0], "this machine has"
    info = mx.device_info()
    usable = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(usable or _ram()[0]), "the GPU may use"


def auto_budget() -> int:
    if backend() == "cuda":
        return int(0.85 * mx.device_info().get("free_memory", ceiling()[0]))
    total, available = _ram()
    if sys.platform == "darwin":
        available = max(available, total // 2)  # macOS compresses idle apps when asked for more.
    return int(min(0.85 * available + footprint(), 0.75 * total, 0.9 * ceiling()[0]))


def under_pressure() -> bool:
    if sys.platform == "darwin":
        level, size = ctypes.c_int(1), ctypes.c_size_t(4)
        with contextlib.suppress(OSError, AttributeError):
            name = b"kern.memorystatus_vm_pressure_level"
            ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(level), ctypes.byref(size), None, 0)
        return level.value > 1
    total, available = _ram()
    return backend() == "cpu" and available < 0.04 * total


def return_freed_memory() -> None:
    """Make what is freed leave the footprint, now and from here on."""
    gc.collect()
    mx.clear_cache()
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            # glibc would raise this threshold to 32 MB and keep such blocks in a fragmenting heap.
            libc.mallopt(-3, 256 * 1024)  # M_MMAP_THRESHOLD
            libc.malloc_trim(0)


class Limits:
    """MLX's process-wide limits, held to a plan until `restore`."""

    def __init__(self, arrays: int, cache: int):
        # Past the memory limit MLX finishes queued work before it allocates for more.
        self._undo = [
            (mx.set_memory_limit, mx.set_memory_limit(mx.get_active_memory() + arrays)),
            (mx.set_cache_limit, mx.set_cache_limit(cache)),
        ]
        if backend() == "metal":
            with contextlib.suppress(RuntimeError, ValueError):  # Needs macOS 15.
                wired = min(mx.get_active_memory() + arrays + cache, ceiling()[0])
                self._undo.append((mx.set_wired_limit, mx.set_wired_limit(wired)))

    def restore(self) -> None:
        while self._undo:
            setter, value = self._undo.pop()
            setter(value)
