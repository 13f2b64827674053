"""Each kernel against float64, on each instruction set that this machine runs."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from sanitized import MODULE

FLOATS = [mx.float32, mx.bfloat16, mx.float16]
ROUNDING = {mx.float32: 2**-24, mx.bfloat16: 2**-8, mx.float16: 2**-11}
FORMATS = [("affine", bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
FORMATS += [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)])


@pytest.fixture(params=MODULE.instruction_sets())
def ops(request):
    """By the number of threads."""
    with mx.stream(mx.cpu):
        yield {threads: MODULE.Ops(request.param, threads) for threads in (1, 3)}


def f64(array):
    return np.asarray(array.astype(mx.float32), np.float64)


def pick(dice, items):
    return items[dice.integers(len(items))]


def normal(dice, shape, dtype):
    """Sometimes a strided view, as slices and transposes in a model are."""
    shape = tuple(map(int, shape))
    if dice.random() < 0.3:
        array = mx.array(dice.normal(size=shape[::-1]), dtype).transpose()
    else:
        array = mx.array(dice.normal(size=shape), dtype)
    mx.eval(array)
    return array


def assert_close(got, wanted, scale):
    """One rounding to the output's type, and float32's error on sums of the size `scale`."""
    assert got.shape == wanted.shape
    allowed = ROUNDING[got.dtype] * np.abs(wanted) + 2e-6 * scale + 1e-7
    assert (np.abs(f64(got) - wanted) <= allowed).all()


def quantized(dice, shape, mode, bits, group, dtype):
    """Random packed weights with their scales and biases, and the values that they stand for."""
    codes = dice.integers(2**bits, size=shape)
    groups = (*shape[:-1], shape[-1] // group)
    if mode == "mxfp8":
        codes[codes & 127 == 127] = 0  # NaN.
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(*shape[:-1], -1)
    packed = mx.array(np.packbits(stream, axis=-1, bitorder="little").view(np.uint32))
    if mode == "affine":
        scales = mx.array(dice.normal(size=groups) / 2**bits, dtype)
        biases = mx.array(dice.normal(size=groups), dtype)
        values = codes * f64(scales).repeat(group, -1) + f64(biases).repeat(group, -1)
        return (packed, scales, biases), values
    table = E2M1 if bits == 4 else E4M3
    raw = dice.integers(0, 64, groups) if mode == "nvfp4" else dice.integers(115, 124, groups)
    scales = E4M3[raw] if mode == "nvfp4" else 2.0 ** (raw - 127)
    values = np.concatenate([table, -table])[codes] * scales.repeat(group, -1)
    return (packed, mx.array(raw, mx.uint8), None), values


def as_integers(x, group):
    """Each group as the nearest of 32,767 steps either way, in the kernel's arithmetic."""
    groups = f64(x).reshape(len(x), -1, group)
    peak = np.abs(groups).max(-1, keepdims=True)
    return (np.rint(groups * np.float32(32767 / peak)) * peak / 32767).reshape(x.shape)


@pytest.mark.parametrize(("mode", "bits", "group"), FORMATS)
def test_quantised_products(mode, bits, group, ops):
    dice, settings = (
        np.random.default_rng(bits * group),
        dict(group_size=group, bits=bits, mode=mode),
    )
    for _ in range(8):
        width = max(group, 32) * pick(dice, [1, 2, 3, 8, 17, 21])
        rows, columns = pick(dice, [1, 2, 3, 7, 110]), pick(dice, [1, 3, 16, 37, 130])
        dtype = pick(dice, FLOATS)
        parts, values = quantized(dice, (3, columns, width), mode, bits, group, dtype)
        x = normal(dice, (rows, width), pick(dice, [dtype, dtype, mx.float32]))
        one = [None if part is None else part[2] for part in parts]
        dense = ops[3].quantized_matmul(x, *one, **settings)
        assert dense.dtype == x.dtype
        seen = as_integers(x, group) if mode == "affine" and x.dtype != mx.float32 else f64(x)
        assert_close(dense, seen @ values[2].T, np.abs(seen) @ np.abs(values[2]).T)
        # The reference reads the bits as MLX does.
        theirs = mx.dequantize(*one, **settings, dtype=mx.float32)
        assert np.allclose(f64(theirs), values[2], rtol=0.02, atol=0.05)

        ids = dice.integers(3, size=(rows, 2))
        given = x[:, None, None, :]
        gathered = ops[3].gather_qmm(
            given, *parts, rhs_indices=mx.array(ids, mx.uint32), **settings
        )
        every = [
            ops[1].quantized_matmul(x, *[None if p is None else p[e] for p in parts], **settings)
            for e in range(3)
        ]
        wanted = np.stack([f64(y) for y in every])[ids, np.arange(rows)[:, None]]
        assert np.array_equal(f64(gathered)[:, :, 0], wanted), "the slot or the threads mattered"
        alone = ops[1].quantized_matmul(x[-1], *one, **settings)
        assert mx.array_equal(alone, dense[-1]), "the batch mattered"


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("bits", [4, 8])
def test_integer_activations_at_their_extremes(bits, rows, ops):
    """The largest weights times the largest integers, which must not overflow at any scale."""
    w, scales = mx.full((40, 8 * bits), 2**32 - 1, mx.uint32), mx.ones((40, 2), mx.bfloat16)

    def product(x):
        x = mx.broadcast_to(mx.array(x, mx.bfloat16), (rows, 256))
        return f64(ops[1].quantized_matmul(x, w, scales, scales, group_size=128, bits=bits))

    for value in (0, 1, -1, 2.0**100, -(2.0**-90)):
        assert (product(value) == 256 * 2**bits * value).all()
    assert (product([2.0**-20] * 128 + [0] * 128) == 2.0 ** (bits - 13)).all()
    for value in (np.nan, np.inf):
        assert not np.isfinite(product([1] * 200 + [value] + [1] * 55)).any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_unquantised_products(dtype, ops):
    dice = np.random.default_rng(0)
    for _ in range(12):
        width, columns = pick(dice, [1, 7, 64, 515, 1100]), pick(dice, [2, 5, 70])
        stack = normal(dice, (3, columns, width), dtype)
        x, w, bias = normal(dice, (2, 2, 5, width), dtype), stack[1], normal(dice, [columns], dtype)
        mx.eval(w)
        wanted, scale = f64(x) @ f64(w).T, np.abs(f64(x)) @ np.abs(f64(w)).T
        y = ops[3].matmul(x, w.T)
        assert_close(y, wanted, scale)
        assert_close(ops[3].addmm(bias, x, w.T), wanted + f64(bias), scale + 1)
        assert mx.array_equal(ops[1].matmul(x[1, 1, 4], w.T), y[1, 1, 4])
        ids = mx.array([[2, 1, 0], [1, 1, 2]])
        gathered = ops[3].gather_mm(x[:, :1], stack.swapaxes(-1, -2), rhs_indices=ids)
        assert gathered.shape == (2, 3, 5, columns)
        assert mx.array_equal(gathered[:, 1], y[:, 0])


def attention64(q, k, v, scale, mask, sinks):
    k, v = (f64(a).repeat(q.shape[1] // a.shape[1], 1) for a in (k, v))
    scores = scale * f64(q) @ k.swapaxes(-1, -2) + mask
    sink = -np.inf if sinks is None else f64(sinks)[:, None, None]
    largest = np.maximum(scores.max(-1, keepdims=True), sink)
    weights = np.exp(scores - largest)
    return weights @ v / (weights.sum(-1, keepdims=True) + np.exp(sink - largest))


@pytest.mark.parametrize("masking", ["none", "causal", "window", "added"])
def test_attention(masking, ops):
    dice = np.random.default_rng(1)
    for _ in range(14):
        batch, heads, shared = (int(n) for n in dice.integers(1, [3, 3, 6]))
        tokens, dtype = pick(dice, [1, 2, 9, 70]), pick(dice, FLOATS)
        keys = tokens + pick(dice, [0, 1, 16, 141])
        width, value_width = pick(dice, [3, 32, 72]), pick(dice, [5, 64, 80])
        q = normal(dice, (batch, heads * shared, tokens, width), dtype)
        k = normal(dice, (batch, heads, keys + 3, width), dtype)[:, :, :keys]
        v = normal(dice, (batch, heads, keys, value_width), dtype)
        sinks = pick(dice, [None, normal(dice, [heads * shared], dtype)])
        age = np.arange(keys - tokens, keys)[:, None] - np.arange(keys)
        seen = {"causal": age >= 0, "window": (age >= 0) & (age < 20)}.get(masking, age < keys)
        mask = {"none": None, "causal": "causal", "window": mx.array(seen)}.get(masking)
        added = np.where(seen, 0, -np.inf)
        if masking == "added":
            mask = normal(dice, (batch, heads * shared, tokens, keys), dtype)
            added = f64(mask)
        got = ops[3].attention(q, k, v, scale=0.2, mask=mask, sinks=sinks)
        assert_close(got, attention64(q, k, v, 0.2, added, sinks), 4)
        if masking != "added":
            # One query as a decode step has it: alone, with only the keys that it sees.
            token = int(dice.integers(tokens))
            span = slice(int(seen[token].argmax()), keys - int(seen[token][::-1].argmax()))
            step = q[:, :, token : token + 1], k[:, :, span], v[:, :, span]
            alone = ops[1].attention(*step, scale=0.2, sinks=sinks)
            assert mx.array_equal(alone[:, :, 0], got[:, :, token])


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_quantized_attention_is_attention_on_the_values_that_it_stands_for(bits, ops):
    dice = np.random.default_rng(bits)
    for _ in range(12):
        batch, heads, shared = (int(n) for n in dice.integers(1, [3, 3, 4]))
        tokens, dtype, group = pick(dice, [1, 9, 40]), pick(dice, FLOATS), pick(dice, [32, 64])
        keys, widths = tokens + pick(dice, [0, 1, 70]), group * dice.integers(1, 4, 2)
        q = normal(dice, (batch, heads * shared, tokens, widths[0]), dtype)
        packed = []
        for width in widths:
            parts = mx.quantize(normal(dice, (batch, heads, keys + 3, width), dtype), group, bits)
            if dice.random() < 0.3:
                parts = [mx.contiguous(part.T).T for part in parts]
            packed.append(tuple(part[:, :, :keys] for part in parts))
        k, v = (
            mx.dequantize(w, *(x.astype(mx.float32) for x in rest), group, bits)
            for w, *rest in packed
        )
        age = np.arange(keys - tokens, keys)[:, None] - np.arange(keys)
        window = (age >= 0) & (age < 20)
        mask, seen = pick(dice, [("causal", age >= 0), (mx.array(window), window)])
        got = ops[3].quantized_attention(q, *packed, 0.1, mask, group, bits)
        assert_close(got, attention64(q, k, v, 0.1, np.where(seen, 0, -np.inf), None), 4)
        last = ops[1].quantized_attention(
            q[:, :, -1:], *packed, 0.1, mx.array(seen[-1:]), group, bits
        )
        assert mx.array_equal(last, got[:, :, -1:])
        assert ops[1].quantized_attention(q, *packed, 0.1, mask, 2 * group, bits) is None


def test_a_query_that_sees_nothing_gives_zeros(ops):
    x = mx.ones((1, 1, 2, 8))
    got = ops[1].attention(x, x, x, scale=1, mask=mx.array([[False, False], [False, True]]))
    assert got[0, 0, :, 0].tolist() == [0, 1]


@pytest.mark.parametrize("decay_by_key", [False, True])
def test_gated_delta(decay_by_key, ops):
    dice = np.random.default_rng(2)
    for _ in range(8):
        batch, heads, shared, tokens = (int(n) for n in dice.integers([1, 1, 1, 2], [3, 3, 4, 12]))
        width, rows, dtype = pick(dice, [16, 48, 128]), pick(dice, [16, 80]), pick(dice, FLOATS)
        q, k = (normal(dice, (batch, tokens, heads, width), dtype) / width**0.5 for _ in range(2))
        each = (batch, tokens, heads * shared)
        v, beta = normal(dice, (*each, rows), dtype), mx.sigmoid(normal(dice, each, dtype))
        g = mx.sigmoid(normal(dice, each + (width,) * decay_by_key, mx.float32))
        start = normal(dice, (batch, heads * shared, rows, width), mx.float32)
        state, wanted = f64(start), []
        for t in range(tokens):
            key, query = (f64(a)[:, t].repeat(shared, 1)[:, :, None] for a in (k, q))
            state = state * f64(g)[:, t].reshape(batch, heads * shared, 1, -1)
            delta = (f64(v)[:, t] - (state * key).sum(-1)) * f64(beta)[:, t, :, None]
            state = state + key * delta[..., None]
            wanted.append((state * query).sum(-1))
        before = f64(start)
        y, end = ops[3].gated_delta(q, k, v, g, beta, start)
        assert_close(y, np.stack(wanted, 1), 4)
        assert_close(end, state, 4)
        assert np.array_equal(f64(start), before), "a state that is still held was overwritten"
        stepped = start
        for t in range(tokens):
            last, stepped = ops[1].gated_delta(
                *[a[:, t : t + 1] for a in (q, k, v, g, beta)], stepped
            )
        assert mx.array_equal(stepped, end) and mx.array_equal(last[:, 0], y[:, -1])


@pytest.mark.parametrize("traditional", [False, True])
def test_rope(traditional, ops):
    dice = np.random.default_rng(3)
    for _ in range(12):
        dims, tokens, dtype = pick(dice, [2, 16, 70]), pick(dice, [1, 5, 300]), pick(dice, FLOATS)
        x = normal(dice, (2, *pick(dice, [(), (3,)]), tokens, dims + pick(dice, [0, 5])), dtype)
        offset = pick(dice, [7, mx.array(9), mx.array([0, 40])])
        periods = 1e4 ** (np.arange(0, dims, 2) / dims)
        periods[-1] = np.inf if (given := dice.random() < 0.5) else periods[-1]
        how = {"base": None, "freqs": mx.array(periods, mx.float32)} if given else {"base": 1e4}
        offsets = np.array(offset).reshape(-1, *[1] * (x.ndim - 1))
        angles = 0.5 * (offsets + np.arange(tokens)[:, None]) / periods
        halves = slice(dims // 2), slice(dims // 2, dims)
        first, second = (slice(0, dims, 2), slice(1, dims, 2)) if traditional else halves
        wanted = f64(x)
        turned = (wanted[..., first] + 1j * wanted[..., second]) * np.exp(1j * angles)
        wanted[..., first], wanted[..., second] = turned.real, turned.imag
        how |= {"traditional": traditional, "scale": 0.5, "offset": offset}
        assert_close(ops[3].rope(x, dims, **how), wanted, 4 + angles.max() / 2)
        assert np.allclose(f64(mx.fast.rope(x, dims, **how)), wanted, atol=0.1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norms_activations_and_convolutions(dtype, ops):
    dice = np.random.default_rng(4)
    for width in (1, 7, 64, 1003):
        x, gate = (normal(dice, (2, 23, width), dtype) * scale for scale in (1, 40))
        weight, taps = normal(dice, [width], dtype), normal(dice, (width, 4, 1), dtype)
        normed = f64(x) / np.sqrt((f64(x) ** 2).mean(-1, keepdims=True) + 1e-3)
        assert_close(ops[3].rms_norm(x, None, 1e-3), normed, 1)
        assert_close(ops[3].rms_norm(x, weight, 1e-3), normed * f64(weight), 4)
        wanted = f64(gate) / (1 + np.exp(-f64(gate))) * f64(x)
        assert_close(ops[3].swiglu(gate, x), wanted, np.abs(wanted))
        wanted = sum(f64(x)[:, i : i + 20] * f64(taps)[:, i, 0] for i in range(4))
        assert_close(ops[3].conv1d(x, taps, groups=width), wanted, 4)


def test_nan_is_not_hidden(ops):
    x = mx.full((1, 1, 1, 8), mx.nan, mx.bfloat16)
    for y in (ops[1].swiglu(x, mx.ones_like(x)), ops[1].attention(x, *[mx.ones_like(x)] * 2, 1)):
        assert mx.isnan(y).all()


def test_the_rest_is_left_to_mlx(ops):
    x, one = mx.ones((2, 64)), ops[1]
    parts = mx.quantize(mx.ones((64, 64)))
    assert one.quantized_matmul(x, *parts) is not None
    assert one.quantized_matmul(x, *parts, transpose=False) is None
    assert one.quantized_matmul(x[:, :32], *parts) is None
    assert one.quantized_matmul(x[:0], *parts) is None
    assert one.quantized_matmul(x, *parts, bits=8) is None
    assert one.matmul(x, x.T) is None, "only stored weights are known to be contiguous"
    assert one.rms_norm(x.astype(mx.int32), None, 1) is None
    traced = []
    mx.grad(lambda x: traced.append(one.rms_norm(x, None, 1)) or x.sum())(x)
    assert traced == [None]


def test_an_index_past_the_last_matrix_is_an_error(ops):
    """On another thread. On the main one, MLX may raise a kernel's error while it queues a task,
    and then counts that as running for good: a later test that passes the memory limit hangs."""

    def multiply():
        with mx.stream(mx.cpu):
            parts = mx.quantize(mx.ones((2, 8, 64)))
            mx.eval(ops[1].gather_qmm(mx.ones((1, 1, 64)), *parts, rhs_indices=mx.array([2])))

    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises((IndexError, RuntimeError), match="No matrix"),
    ):
        pool.submit(multiply).result()
