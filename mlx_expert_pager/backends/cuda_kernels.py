"""Our CUDA kernels, which MLX compiles from native/cuda on their first use."""

from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from .. import native

WARP, WARPS = 32, 4  # Threads of one, and how many make a block.
GATED_DELTA = """
mep::cuda::gated_delta<KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, DECAYS>(
    v_shape[1], q, k, v, g, beta, start, y, end);
"""


def header(*names: str) -> str:
    folder = Path(native.__file__).with_name("cuda")
    return "".join((folder / name).read_text("utf-8") for name in names)


def types_of(*arrays: mx.array) -> list[tuple[str, Any]]:
    """Template arguments that only tell builds apart. Without them MLX 0.32.5 reuses a kernel that
    it built for inputs of other types, which then misreads these."""
    return [(f"Input{number}", array.dtype) for number, array in enumerate(arrays)]


@cache
def _gated_delta() -> Any:
    names = ["q", "k", "v", "g", "beta", "start"], ["y", "end"]
    return mx.fast.cuda_kernel("mep_gated_delta", *names, GATED_DELTA, header("gated_delta.h"))


def gated_delta(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    mask: mx.array | None = None,
) -> list[mx.array] | None:
    """In place of mlx-lm's `gated_delta_ops`. One token is left to that, since decoding must give
    the resident model's logits bit for bit."""
    batch, tokens, heads, value_size = v.shape
    if tokens == 1:
        return None
    g = g.reshape(batch, tokens, heads, -1)
    if mask is not None:  # Padding neither decays the state nor adds to it.
        g, beta = mx.where(mask[..., None, None], g, 1), mx.where(mask[..., None], beta, 0)
    sizes = {"KEY_HEADS": k.shape[2], "HEADS": heads, "KEY_SIZE": k.shape[3]}
    sizes |= {"VALUE_SIZE": value_size, "DECAYS": g.shape[3]}
    inputs = [q, k, v, g, beta, state]
    return _gated_delta()(
        inputs=inputs,
        template=[*sizes.items(), *types_of(*inputs)],
        output_shapes=[v.shape, state.shape],
        output_dtypes=[q.dtype, mx.result_type(state, g, k)],
        grid=(WARP, -(-value_size // WARPS) * WARPS, batch * heads),
        threadgroup=(WARP, WARPS, 1),
    )
