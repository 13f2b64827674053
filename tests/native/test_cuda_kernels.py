"""Our CUDA kernels against mlx-lm's own operations."""

import mlx.core as mx
import pytest

from mlx_expert_pager.backends import cuda_kernels
from shard_tools import mlxlm

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="they need an NVIDIA GPU")


@pytest.mark.parametrize(
    ("key_size", "value_size", "decay_by_key", "padded", "dtype"),
    [
        (128, 128, False, False, mx.bfloat16),
        (128, 128, False, False, mx.float32),  # Only the type tells it from the last.
        (48, 18, True, False, mx.float32),
        (16, 80, False, True, mx.float16),
    ],
)
def test_gated_delta(key_size, value_size, decay_by_key, padded, dtype):
    mx.random.seed(0)
    each = batch, tokens, heads = 2, 37, 6
    q, k = mx.random.normal((2, batch, tokens, 2, key_size), dtype) / key_size**0.5
    v = mx.random.normal((*each, value_size), dtype)
    g = mx.sigmoid(2 + mx.random.normal(each + (key_size,) * decay_by_key))
    beta = mx.sigmoid(mx.random.normal(each, dtype))
    start = mx.random.normal((batch, heads, value_size, key_size))
    real = mx.arange(tokens) >= mx.array([[0], [9 * padded]])
    inputs = q, k, v, g, beta, start, real if padded else None

    (y, end), wanted = cuda_kernels.gated_delta(*inputs), mlxlm.gated_delta.gated_delta_ops(*inputs)
    assert (y.dtype, end.dtype) == (dtype, mx.float32)
    assert mx.allclose(end, wanted[1], atol=1e-4)
    near = mx.isclose(y, wanted[0], rtol=mx.finfo(dtype).eps, atol=1e-4)
    assert mx.all(near | ~real[..., None, None])
    assert cuda_kernels.gated_delta(*(a[:, :1] for a in inputs[:5]), start) is None
