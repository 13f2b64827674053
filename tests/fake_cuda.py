"""A stand-in for a CUDA device, on which the gate's own kernel runs, compiled for the CPU.

It shows that the kernel, the core and Python agree. It says nothing of a GPU's memory or timing,
and it runs each kernel when it is built, where a GPU would be left behind.
"""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_expert_pager import backends
from mlx_expert_pager.backends import cuda_driver, cuda_gate

THREADS = 2


class Backend(backends.CudaBackend):
    device_bytes = backends.CpuBackend.device_bytes
    widens = backends.CpuBackend.widens


class Device:
    def __init__(self, folder):
        self._folder, self._blocks = folder, []
        self._pool = ThreadPoolExecutor(64)
        self._builds = {}  # The types of the inputs that each template was first used with.
        self.launches = 0

    def install(self, patch):
        patch.setattr(mx.fast, "cuda_kernel", self._compile)
        patch.setattr(backends, "choose", lambda *_, **__: Backend())
        patch.setattr(cuda_gate, "THREADS", THREADS)
        patch.setattr(cuda_driver, "LIBRARY", str(self._folder / "device.so"))
        patch.setattr(cuda_driver, "_address", address)
        with patch.context() as meanwhile:  # This kernel runs as it is called, and can't be traced.
            meanwhile.setattr(mx, "compile", lambda function: function)
            cuda_gate._kernel()

    @property
    def uploads(self):
        """Of tensors, by the driver."""
        return ctypes.c_int.in_dll(self._driver, "uploads").value

    def _compile(self, name, inputs, outputs, source, header):
        assert (inputs, outputs) == (["given", "ids", "guess", "after"], ["slots"])
        (self._folder / "header.h").write_text(header)
        (self._folder / "source.h").write_text(source)
        library, code = self._folder / "device.so", Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"]
        subprocess.run(["c++", *flags, "-I", self._folder, code, "-o", library], check=True)
        self._driver = ctypes.CDLL(library)
        return self._launch

    def _launch(self, inputs, template, output_shapes, output_dtypes, grid, threadgroup):
        types = [array.dtype for array in inputs]
        assert self._builds.setdefault(tuple(template), types) == types, "MLX would misread them"
        count = grid[0] // threadgroup[0]
        # A copy of the library for each block, so that each has its own shared memory.
        for block in range(len(self._blocks), count):
            copy = shutil.copy(self._folder / "device.so", self._folder / f"block-{block}.so")
            self._blocks.append(ctypes.CDLL(copy))
            self._blocks[-1].place(block, count, threadgroup[0])
        given, ids, guess, after = inputs
        arrays = list(map(np.ascontiguousarray, (given, ids, guess.astype(mx.float32), after)))
        arrays.append(np.full(output_shapes[0], 2**31, np.uint32))
        assert [array.itemsize for array in arrays] == [8, 4, 4, 1, 4]
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        spinning = ctypes.c_int.in_dll(self._driver, "spinning")
        spinning.value, self.launches = 1, self.launches + 1
        threads = [(block, thread) for block in self._blocks for thread in range(threadgroup[0])]
        for running in [self._pool.submit(block.run, n, *pointers) for block, n in threads]:
            running.result()
        spinning.value = 0
        return [mx.array(arrays[-1], output_dtypes[0])]


def address(array):
    return np.frombuffer(memoryview(array).cast("B"), np.uint8).ctypes.data
