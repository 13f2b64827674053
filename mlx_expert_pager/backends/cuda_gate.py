"""CUDA's gate: a kernel that waits on the device, and the pinned memory that it shares with the
native core. MLX's own join of two streams would block the thread that submits the graph."""

from functools import cache
from typing import Any

import mlx.core as mx

from .. import native
from ..placement.policy import ScoreUpdate
from .base import are_scores
from .cuda_driver import Pinned, driver
from .cuda_kernels import header, types_of

THREADS = 512  # Of a block.
SOURCE = "mep::cuda::gate(reinterpret_cast<const mep::cuda::Word*>(given), ids, guess, slots);"


@cache
def _kernel() -> Any:
    """Traced, because MLX would otherwise put the kernel's source together for every call."""
    names = ["given", "ids", "guess", "after"], ["slots"]
    kernel = mx.fast.cuda_kernel("mep_gate", *names, SOURCE, header("channel.h", "kernel.h"))

    def launch(given: mx.array, ids: mx.array, guess: mx.array, after: mx.array) -> mx.array:
        # `after` is an input, because within one CUDA graph `mx.depends` orders nothing. It goes as
        # bytes, because the kernel is compiled again for each type.
        return kernel(
            inputs=[given, ids, guess, after.view(mx.uint8)],
            template=types_of(ids, guess),
            output_shapes=[ids.shape],
            output_dtypes=[mx.uint32],
            grid=(native.module().GATE_BLOCKS * THREADS, 1, 1),
            threadgroup=(THREADS, 1, 1),
        )[0]

    return mx.compile(launch)


class KernelGate:
    """Owns the kernels' arguments. Used by the thread that has the Pager."""

    latency = 0.0  # Seconds that a benchmark adds to each gate.

    def __init__(self, core: Any, readers: int, expert_bytes: int):
        """From now on the core fills slots through a pinned buffer for each reader."""
        channel = Pinned(native.module().CHANNEL_BYTES)
        buffers = [Pinned(expert_bytes) for _ in range(readers)]
        places = [(buffer.address, buffer.stream.value or 0) for buffer in buffers]
        owners = (channel, *buffers)
        core.use_device(driver().for_uploads(), places, channel.address, self.latency, owners)
        self._core, self._channel = core, channel.address
        # Kept on the device, since an array that is made on the host gets there by a page fault.
        self._given: dict[tuple[int, ...], mx.array] = {}

    def __call__(
        self,
        layer: int,
        update: ScoreUpdate,
        ids: mx.array,
        guess: mx.array | None,
        named: list[int] | None,
        after: list[mx.array],
    ) -> mx.array:
        guesses, scores = 0, 0
        if guess is not None:
            guesses, scores = (ids.size, guess.size) if are_scores(guess) else (guess.size, 0)
        sizes = ids.size, guesses
        given = (self._channel, self._core.expect(layer, update, *sizes, named), *sizes, scores)
        if given not in self._given:
            self._given[given] = mx.array(given, mx.uint64) + 0
        (last,) = after or [ids]
        return _kernel()(self._given[given], ids, ids if guess is None else guess, last)
