"""All that differs between the CPU, Metal and CUDA, in one class for each."""

from functools import cache

import mlx.core as mx

from shard_tools import report

from .. import native
from .base import Backend
from .cpu import CpuBackend
from .cuda import CudaBackend, FastCudaBackend
from .fast_cpu import FastCpuBackend
from .metal import MetalBackend


def choose(kernels: str | None = None, threads: int | None = None) -> Backend:
    """The backend of MLX's default device. Where we have fast kernels, they are the default."""
    if mx.default_device() != mx.cpu:
        if threads:
            _warn_once("This model computes on the GPU, so it has no use for --threads.")
        if mx.metal.is_available():
            return MetalBackend()
        return CudaBackend() if kernels == "mlx" else FastCudaBackend()
    if kernels != "mlx":
        try:
            return FastCpuBackend(threads)
        except native.Unavailable as error:
            _warn_once(f"Using MLX's CPU kernels, which are many times slower. {error}")
    return CpuBackend()


_warn_once = cache(report.warn)
