"""The quantised KV cache that rotates keys and values."""

import mlx.core as mx
import pytest
import tiny
from mlx_lm.models import base, qwen3_moe, switch_layers
from mlx_lm.models.base import scaled_dot_product_attention as attend

import mlx_expert_pager as mep
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.kvcache.attention import with_our_caches
from mlx_expert_pager.model.kvcache.rotated import RotatedKVCache
from shard_tools.mlxlm import cache as caches


@pytest.fixture(autouse=True)
def possible():
    tiny.need_quantized_cache(4)


def error_of(cache, width):
    """With a few large channels, as real keys and values have."""
    mx.random.seed(0)
    sizes = mx.where(mx.arange(width) % 64 == 5, 12, 1)
    queries = mx.random.normal((1, 4, 40, width)) / sizes
    keys, values = mx.random.normal((2, 1, 2, 40, width)) * sizes
    exact = attend(queries, keys, values, None, width**-0.5, "causal")
    stored = cache.update_and_fetch(keys, values)
    return tiny.distance(
        with_our_caches(attend, queries, *stored, cache, width**-0.5, "causal"), exact
    )


@pytest.mark.parametrize("bits", [3, 4])
def test_it_beats_plain_quantisation_of_the_same_size(bits):
    rotated, plain = RotatedKVCache(64, bits), caches.QuantizedKVCache(64, bits)
    assert error_of(rotated, 128) < 0.75 * error_of(plain, 128)
    assert rotated.nbytes == plain.nbytes


@pytest.mark.parametrize("width", [64, 192, 256])
def test_three_bits_at_each_width_of_head(width):
    assert error_of(cache := RotatedKVCache(64, 3), width) < 0.5
    assert cache.nbytes == 2 * 2 * 256 * width * (3 + 1) // 8  # Scales are float32 here.


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "deepseek_v2", "hunyuan"])
def test_the_rotation_itself_changes_nothing(family, tmp_path):
    model = tiny.build(family, mx.float32)[0]
    cache = [RotatedKVCache(32, 8) if type(c) is caches.KVCache else c for c in kvcache.make(model)]
    bound = 0.02 if tiny.EXACT else tiny.TOLERANCE  # At a GPU's sizes, plain 8 bits are 3% off.
    assert (
        tiny.distance(with_our_caches(model, tiny.tokens(30), cache=cache), model(tiny.tokens(30)))
        < bound
    )


@pytest.mark.parametrize(("bits", "rotated"), [(3, True), (4, True), (4, False)])
def test_a_saved_conversation_goes_on_as_it_would_have(bits, rotated, stock, tmp_path, monkeypatch):
    """Without the rotation, it is what the first release saved."""
    with monkeypatch.context() as patch:
        if not rotated:
            patch.setattr(kvcache, "ROTATED_BITS", ())
        with mep.Session(stock, resident=0.5, kv_bits=bits) as session:
            session.chat("Hello there", max_tokens=8)
            session.save(tmp_path / "saved")
            wanted = session.chat("More", max_tokens=12)
    with mep.Session(stock, resident=0.5, kv_bits=bits) as session:
        reply = session.resume(tmp_path / "saved").chat("More", max_tokens=12)
    assert reply.tokens == wanted.tokens
    assert reply.stats.cached_tokens == wanted.stats.cached_tokens > 10


@pytest.mark.parametrize("bits", [3, 4])
def test_it_comes_back_from_the_prompt_cache_and_decodes_in_a_batch(bits, stock):
    options = {"resident": 0.5, "kv_bits": bits, "prompt_cache": "100MB", "parallel": 2}
    prompts = ["All work and no play. " * 15, "Hello there"]
    with mep.Session(stock, **options) as session:
        wanted = [session.conversation().chat(prompt, max_tokens=16) for prompt in prompts]
    with mep.Session(stock, **options) as session:
        streams = [session.conversation().stream(prompt, max_tokens=16) for prompt in prompts]
        replies = [stream.result() for stream in streams]
    assert replies[0].stats.cached_tokens > 300
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in wanted]


def test_an_unrotated_conversation_is_kept_out_of_the_prompt_cache(stock, tmp_path, monkeypatch):
    options, prompt = {"resident": 0.5, "kv_bits": 4}, "All work and no play. " * 15
    with monkeypatch.context() as patch:
        patch.setattr(kvcache, "ROTATED_BITS", ())
        with mep.Session(stock, **options) as session:
            session.chat(prompt, max_tokens=2)
            session.save(tmp_path / "saved")
    with mep.Session(stock, prompt_cache="100MB", **options) as session:
        assert session.resume(tmp_path / "saved").chat("More", max_tokens=2).stats.cached_tokens
        session.conversation().chat(prompt + "Or not.", max_tokens=2)  # From a copy of it.
    with mep.Session(stock, prompt_cache="100MB", **options) as session:
        assert session.chat(prompt, max_tokens=2).stats.cached_tokens == 0


def test_mlx_lm_can_save_and_load_it(stock, tmp_path):
    model, _ = tiny.load(stock, resident=0.5, kv_bits=4)
    model(tiny.tokens(20), cache=(cache := model.make_cache()))
    assert {type(layer) for layer in cache} == {RotatedKVCache}
    caches.save_prompt_cache(path := str(tmp_path / "cache.safetensors"), cache)
    loaded = caches.load_prompt_cache(path)
    assert mx.array_equal(model(tiny.tokens(3), cache=loaded), model(tiny.tokens(3), cache=cache))


def test_mlx_lm_is_as_it_was_between_passes(stock):
    def functions():
        modules = (mx, mx.fast, base, switch_layers, qwen3_moe, caches.RotatingKVCache)
        return [{name: x for name, x in vars(m).items() if callable(x)} for m in modules]

    before = functions()
    with mep.Session(stock, resident=0.5, kv_bits=4, parallel=2) as session:
        for stream in [session.complete(text, max_tokens=8) for text in ("Hi", "Hello")]:
            stream.result()
        assert session.engine.run(functions) == before
