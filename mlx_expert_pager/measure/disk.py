"""How fast this machine reads, without the page cache's help."""

import mmap
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from shard_tools.files import scratch_folder
from shard_tools.sources.local_files import no_cache

PIECE = 2 * 2**20  # About an expert.
SAMPLE = 64 * PIECE
SECONDS = 1.0


def read_rate(files: list[Path]) -> float:
    """Bytes a second, eight reads at a time, from the large `files` or else from a new one."""
    large = [file for file in files[:256] if file.stat().st_size >= PIECE // 4]
    if sum(file.stat().st_size for file in large) >= SAMPLE // 2:
        return _time(large)
    with tempfile.NamedTemporaryFile(dir=scratch_folder()) as file:
        no_cache(file.fileno())
        piece = os.urandom(PIECE)
        file.writelines([piece] * (SAMPLE // PIECE // 2))
        file.flush()
        os.fsync(file.fileno())
        return _time([Path(file.name)])


def evict(files: list[Path]) -> bool:
    """Drop the files from the page cache. False on a Mac, where only `sudo purge` does that."""
    if sys.platform == "linux":
        for file in files:
            with file.open("rb") as stream:
                os.fdatasync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sys.platform == "linux"


def _time(files: list[Path]) -> float:
    spots = [(file, at) for file in files for at in range(0, file.stat().st_size, PIECE)]
    chosen = np.random.default_rng().permutation(len(spots))[: SAMPLE // PIECE]
    began = time.perf_counter()

    def read(indices: np.ndarray) -> int:
        total = 0
        with mmap.mmap(-1, PIECE) as buffer:  # Page-aligned, as direct reads need.
            for index in indices:
                file, at = spots[index]
                try:
                    fd = os.open(file, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
                except OSError:
                    fd = os.open(file, os.O_RDONLY)
                try:
                    no_cache(fd)
                    total += os.preadv(fd, [buffer], at)
                finally:
                    os.close(fd)
                if time.perf_counter() - began > SECONDS:
                    break
        return total

    with ThreadPoolExecutor(8) as pool:
        total = sum(pool.map(read, np.array_split(chosen, 8)))
    return total / (time.perf_counter() - began)
