"""A long prompt is read layer by layer: the same logits, and each expert read once."""

import logging
import math
from contextlib import closing

import mac
import mlx.core as mx
import pytest
import tiny
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager import backends
from mlx_expert_pager.engine import turns
from mlx_expert_pager.measure import forecast
from mlx_expert_pager.memory.costs import Costs
from mlx_expert_pager.memory.ledger import Ledger
from mlx_expert_pager.memory.plan import Plan
from mlx_expert_pager.memory.system import System
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging import deferred, prefill
from mlx_expert_pager.paging.experts import Experts
from mlx_expert_pager.paging.observer import Observer, RoutingRecorder
from mlx_expert_pager.paging.slots import waves
from shard_tools import mlxlm

CHUNK = 16


def share_read(model):
    return mep.stats(model).bytes_read / runtime_of(model).plan.catalog.expert_bytes


def read(model, count):
    mx.eval(model(tiny.tokens(count), cache=mlxlm.cache.make_prompt_cache(model)))


@pytest.mark.parametrize("kind", ["stock", "hybrid", "windowed"])
@pytest.mark.parametrize(
    "options",
    [
        {"resident": 0.125, "one_graph": "off"},  # A layer doesn't fit its pool.
        {"resident": 0.25, "policy": "lru"},
        {"resident": 0.25},
        {"resident": 0.5, "one_graph": "off"},
        {"resident": 0.9, "paged_share": 0.5},  # Some layers are whole.
    ],
    ids=str,
)
def test_32_chunks_read_each_expert_once(kind, options, request):
    folder = request.getfixturevalue(kind)
    model, _ = tiny.load(folder, prefill_chunk=4, **options)
    read(model, 32 * 4)
    assert 0.5 < share_read(model) <= 1.05
    tiny.assert_same_in_chunks(model, tiny.resident(folder), 50, 4)
    runtime_of(model).check()


def test_experts_that_are_resident_are_not_read(stock):
    model, _ = mep.load(stock, resident=0.75, prefill_chunk=CHUNK, learn=False)
    read(model, 8 * CHUNK)
    runtime_of(model).quiesce()
    before = share_read(model)
    read(model, 8 * CHUNK)
    assert share_read(model) - before < 0.55  # A quarter is absent, and one layer passes through.


def test_a_short_prompt_reads_only_what_it_needs(roomy):
    model, _ = mep.load(roomy, resident=0.3, prefill_chunk=4, lookahead="off")
    runtime = runtime_of(model)
    runtime.observe(recorder := RoutingRecorder(runtime.plan.catalog.shape[0]))
    read(model, 160)
    routing = recorder.routing()
    assert routing.shape[1] == 160
    chosen = sum(len(set(layer.ravel())) for layer in routing)
    assert mep.stats(model).bytes_read == chosen * runtime.plan.costs.largest_expert


def test_a_wave_with_too_many_rows_for_one_gather(tmp_path, monkeypatch):
    """In float32, since a GPU multiplies so few rows with a kernel that rounds more coarsely."""
    stock = tiny.make(tmp_path / "stock", num_experts=16, dtype=mx.float32)
    reference = tiny.resident(stock)
    monkeypatch.setattr(prefill, "MAX_ROWS", 5)
    monkeypatch.setattr(deferred, "PART_ROWS", 5)
    model, _ = tiny.load(stock, resident=0.125, prefill_chunk=CHUNK)
    for count in (CHUNK, 3 * CHUNK):
        tiny.assert_same_in_chunks(model, reference, count, CHUNK)


@pytest.mark.parametrize("kind", ["stock", "windowed"])
def test_an_experts_rows_go_in_tiles(kind, request, monkeypatch):
    monkeypatch.setattr(backends.Backend, "tile_rows", 16)
    folder, heights, product = request.getfixturevalue(kind), [], mx.gather_qmm
    model, _ = tiny.load(folder, resident=0.25, prefill_chunk=40)
    for count in (40, 120):  # One chunk, and several together.
        tiny.assert_same_in_chunks(model, tiny.resident(folder), count, 40)

    def counted(x, *args, **kwargs):
        heights.append(x.shape[-2])
        return product(x, *args, **kwargs)

    monkeypatch.setattr(mx, "gather_qmm", counted)
    read(model, 120)
    assert set(heights) == {16}


@pytest.mark.parametrize(("converts", "widest"), [(False, 8), (True, 2)])
def test_experts_in_slots_join_one_wave_unless_it_copies_them(
    converts, widest, stock, reference, monkeypatch
):
    monkeypatch.setattr(type(backends.choose("mlx")), "joined_waves", 4)
    monkeypatch.setattr(waves, "WAVE", 2)
    monkeypatch.setattr(Experts, "converts", lambda *_: converts)
    widths, by_row = [], Experts.by_row

    def counted(experts, tokens, token_of, slots, tile):
        widths.append(len(set(slots)))
        return by_row(experts, tokens, token_of, slots, tile)

    monkeypatch.setattr(Experts, "by_row", counted)
    model, _ = tiny.load(stock, resident=0.7, prefill_chunk=40)
    tiny.assert_same_in_chunks(model, reference, 160, 40)
    assert max(widths) == widest


def test_chunks_that_go_together_hold_one_copy_of_their_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(deferred, "PART_ROWS", 256)
    folder = tiny.make(tmp_path / "stock", num_experts=32, num_experts_per_tok=8)
    model, _ = mep.load(folder, resident=0.125, prefill_chunk=64, kernels="fast")
    peaks, experts = [], deferred.DeferredLayers._experts

    def measured(self, layer, xs, done):
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        outputs = yield from experts(self, layer, xs, done)
        peaks.append((mx.get_peak_memory() - before) / (8 * sum(x.nbytes for x in xs)))
        return outputs

    monkeypatch.setattr(deferred.DeferredLayers, "_experts", measured)
    read(model, 2048)
    assert len(peaks) == 4 and all(1 <= peak < 1.5 for peak in peaks)


@pytest.mark.skipif(mx.metal.is_available(), reason="Metal has a kernel for it")
def test_a_recurrence_without_a_kernel_is_built_only_in_its_turn(hybrid, monkeypatch):
    model, _ = mep.load(hybrid, resident=0.5, prefill_chunk=CHUNK, kernels="mlx")
    steps, seen, step = [], [], mlxlm.gated_delta._gated_delta_step_ops

    class Counter(Observer):
        def computed(self, layer, indices, output):
            seen.append(len(steps))

    monkeypatch.setattr(
        mlxlm.gated_delta, "_gated_delta_step_ops", lambda *a: steps.append(1) or step(*a)
    )
    runtime_of(model).observe(Counter())
    read(model, 4 * CHUNK)
    assert seen[0] < 5 * CHUNK and seen[-1] >= 2 * 4 * CHUNK  # One layer's, and then both.


@pytest.mark.parametrize("family", ["jamba", "nemotron_h", "lfm2_moe"])
def test_other_recurrences_are_charged_only_if_they_loop_over_tokens(family, tmp_path):
    plan = ModelSpec(tiny.make(tmp_path / "stock", family), Options(resident=0.5)).ledger().plan
    assert plan.shape.loops == (family == "jamba")


@pytest.mark.parametrize(("most", "cut"), [(32, [32] * 5), (256, [160])])
def test_a_gpu_joins_small_chunks_in_a_layerwise_prefill(most, cut, roomy, steady, monkeypatch):
    monkeypatch.setattr(backends.CpuBackend, "parallel_rows", True)
    monkeypatch.setattr(Plan, "next_chunk", lambda plan, at, left, batch=1: min(left, 4))
    monkeypatch.setattr("mlx_expert_pager.memory.costs.LAYER_GRAPH_BYTES", 500_000)
    options = {"context": 512, "prefill_chunk": most, "kernels": "fast"}
    least = ModelSpec(roomy, Options("1GB", **options)).ledger().smallest_budget
    model, _ = tiny.load(roomy, budget=least + 50 * 10**6, **options)
    runtime_of(model).observe(recorder := RoutingRecorder(4))
    tiny.assert_same_in_chunks(model, mep.load(roomy, resident=1.0, kernels="fast")[0], 160, most)
    assert [len(chunk) for chunk in recorder.passes[0][: len(cut) + 1]] == [*cut, 1]


def test_a_hook_that_evaluates_gets_the_same_answers(hybrid, caplog):
    class Impatient(Observer):
        def choose(self, layer, indices):
            mx.eval(indices)
            return indices

    model, _ = tiny.load(hybrid, resident=0.5, prefill_chunk=CHUNK)
    runtime_of(model).observe(Impatient())
    with caplog.at_level(logging.INFO, "mep"):
        for _ in range(2):
            tiny.assert_same_in_chunks(model, tiny.resident(hybrid), 3 * CHUNK, CHUNK)
    assert caplog.text.count("evaluates it in the middle of a pass") == 1


@pytest.mark.parametrize("kind", ["stock", "hybrid", "windowed"])
def test_ctrl_c_leaves_the_cache_as_it_was(kind, request):
    class Interrupt(Observer):
        def computed(self, layer, indices, output):
            if layer == 2:
                raise KeyboardInterrupt

    folder, ids = request.getfixturevalue(kind), tiny.tokens(4 * CHUNK)
    model, reference = (
        tiny.load(folder, resident=0.5, prefill_chunk=CHUNK)[0],
        tiny.resident(folder),
    )
    ours, theirs = map(mlxlm.cache.make_prompt_cache, (model, reference))
    model(ids[:, :CHUNK], cache=ours), reference(ids[:, :CHUNK], cache=theirs)
    runtime_of(model).observe(interrupt := Interrupt())
    with pytest.raises(KeyboardInterrupt):
        model(ids[:, CHUNK:], cache=ours)
    runtime_of(model).stop_observing(interrupt)
    tiny.assert_close(model(ids[:, :5], cache=ours), reference(ids[:, :5], cache=theirs))


def generate_together(model, *lengths):
    from mlx_lm.generate import BatchGenerator

    with closing(BatchGenerator(model, max_tokens=2)) as batch:
        batch.insert([tiny.tokens(count, count)[0].tolist() for count in lengths])
        return mx.stack([reply.logprobs for _ in range(2) for reply in batch.next_generated()])


@pytest.mark.parametrize("chunk", [1, 8])
def test_a_padded_batch_is_never_cut_to_one_token(chunk, windowed):
    if chunk == 1 and not tiny.ON_CPU:
        pytest.skip("cut so finely on a GPU, mlx-lm's own model flips a near tie in this batch too")
    model, _ = tiny.load(windowed, resident=0.5, prefill_chunk=chunk)
    got, wanted = (generate_together(m, 26, 9) for m in (model, tiny.resident(windowed)))
    assert tiny.distance(got, wanted) < tiny.TOLERANCE


def test_the_context_holds_for_a_batch_whose_first_layer_is_a_window(windowed, steady):
    model, _ = mep.load(windowed, budget="4GB", context=64)
    cache = [layer.merge([layer]) for layer in mlxlm.cache.make_prompt_cache(model)]
    model(tiny.tokens(40), cache=cache)
    with pytest.raises(mep.PagerError, match="80 tokens don't fit"):
        model(tiny.tokens(40), cache=cache)


def peak_of(call):
    """With MLX holding work back, as it does near a budget, so that timing adds nothing."""
    mx.synchronize()
    mx.reset_peak_memory()
    before, limit = mx.get_active_memory(), mx.set_memory_limit(0)
    try:
        call()
    finally:
        mx.set_memory_limit(limit)
    return mx.get_peak_memory() - before


@pytest.mark.parametrize("kind", ["batch", "window"])
def test_a_cache_that_the_plan_does_not_know_is_not_held_twice(kind, stock):
    model, _ = mep.load(stock, resident=0.5, prefill_chunk=2, kernels="fast")
    cache = mlxlm.cache.make_prompt_cache(model, max_kv_size=8192 if kind == "window" else None)
    cache = [layer.merge([layer]) for layer in cache] if kind == "batch" else cache
    for each in cache:
        mx.eval(each.update_and_fetch(*mx.ones((2, 1, 2, 4000, 32), mx.bfloat16)))
    mx.eval(model(tiny.tokens(2), cache=cache))
    peak = peak_of(lambda: mx.eval(model(tiny.tokens(4), cache=cache)))
    assert peak < 0.8 * kvcache.nbytes(cache) or not tiny.EXACT


@pytest.mark.parametrize(
    ("family", "sizes", "position", "tokens"),
    [
        ("glm4_moe_lite", {"num_attention_heads": 8, "v_head_dim": 256}, 500, 2),
        ("jamba", {"mamba_d_state": 128}, 0, 64),
    ],
)
def test_what_a_family_expands_in_a_pass_is_charged(family, sizes, position, tokens, tmp_path):
    """Latent attention makes each head's keys and values, and Jamba a state for each token."""
    folder = tiny.make(tmp_path / "stock", family, num_hidden_layers=2, **sizes)
    model, _ = mep.load(folder, resident=0.5)
    plan, cache = runtime_of(model).plan, mlxlm.cache.make_prompt_cache(model)
    for each in cache if position else ():
        shapes = [(1, 1, position, width) for width in (tiny.WIDTH, 32)]
        mx.eval(each.update_and_fetch(*(mx.ones(shape, mx.bfloat16) for shape in shapes)))
    peak = peak_of(lambda: mx.eval(model(tiny.tokens(tokens), cache=cache)))
    assert peak < plan.costs.work(tokens, position + tokens)


def long_prompt(tokens):
    return "".join(chr(97 + n % 26) for n in tiny.tokens(tokens)[0].tolist())


@pytest.mark.parametrize("kind", ["stock", "hybrid", "windowed"])
@pytest.mark.parametrize("kv_bits", [None, 4])
def test_a_session_reads_once_and_keeps_its_checkpoints(kind, kv_bits, request, monkeypatch):
    if kv_bits and (kind == "windowed" or not tiny.ON_CPU):
        pytest.skip("its attention can't use a quantised cache")
    folder, text = request.getfixturevalue(kind), long_prompt(1100)
    replies = []
    for resident in (0.25, 1.0):
        options = {"resident": resident, "prefill_chunk": 32, "kv_bits": kv_bits, "learn": False}
        with mep.Session(folder, **options) as session:
            first = session.complete(text, max_tokens=1).result()
            share = first.stats.bytes_read / session.runtime.plan.catalog.expert_bytes
            assert share <= 1
            parted = session.complete(text[:1050] + "?", max_tokens=8).result()
            assert parted.stats.cached_tokens >= 1024
            assert session.runtime.statement()["prefill"] == session.runtime.plan.workspace
            replies.append((first.tokens, parted.tokens))
    assert replies[0] == replies[1] or not tiny.EXACT


@pytest.mark.parametrize("how", ["cancel", "budget"])
def test_a_layerwise_prefill_that_is_given_up_costs_no_answer(how, roomy, steady):
    text, options = long_prompt(400), {"context": 512, "prefill_chunk": 16}
    least = ModelSpec(roomy, Options("1GB", **options)).ledger().smallest_budget
    with mep.Session(roomy, least + 50 * 10**6, **options) as session:
        runtime, streams, lent = session.runtime, [], []
        before = runtime.statement()

        class Meddler(Observer):
            def computed(self, layer, indices, output):
                if layer == 1 and not lent:
                    lent.append(runtime.statement())
                    wait_until(lambda: streams)
                    streams[0].cancel() if how == "cancel" else runtime.set_budget(least)

        runtime.observe(Meddler())
        streams.append(session.complete(text, max_tokens=4))
        assert streams[0].result().finish_reason == ("cancelled" if how == "cancel" else "length")
        tokens = session.complete(text, max_tokens=4).result().tokens
        assert lent[0]["prefill"] > before["prefill"] and lent[0]["slots"] < before["slots"]
        assert runtime.statement()["prefill"] == runtime.plan.workspace
        tiny.assert_greedy(tokens, tiny.resident(roomy), tiny.encode(text), runtime.backend)


def test_a_reply_goes_on_during_layerwise(stock):
    order = []

    class Watcher(Observer):
        def computed(self, layer, indices, output):
            order.append("prompt" if indices.size > 2 * 2 else "reply")

    with mep.Session(stock, resident=0.5, prefill_chunk=16, parallel=2) as session:
        short = session.complete("a", max_tokens=3000)
        next(chunks := iter(short))  # Kept, since dropping it would cancel the reply.
        session.runtime.observe(Watcher())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(turns, "SLICE_SECONDS", 0)
            tokens = session.complete(text := long_prompt(161), max_tokens=4).result().tokens
        chunks.close()
        tiny.assert_greedy(tokens, tiny.resident(stock), tiny.encode(text), session.runtime.backend)
    during = order[order.index("prompt") : len(order) - order[::-1].index("prompt")]
    assert during.count("prompt") == 10 * 4 and during.count("reply") >= 3 * 4


def test_the_forecast_counts_one_reading_for_an_agents_prompt(stock):
    ledger = ModelSpec(stock, Options(resident=0.25, context=16384)).ledger()
    seconds = forecast.first_token(ledger, 10_000, ledger.plan.catalog.expert_bytes, math.inf)
    assert seconds == pytest.approx(0.75)
    assert forecast.first_token(ledger, 1, ledger.plan.catalog.expert_bytes, math.inf) < 0.1
    assert forecast.first_token(ledger, 20_000, 1, 1) is None


@pytest.mark.parametrize(
    "backend", [backends.CudaBackend(), backends.MetalBackend()], ids=lambda b: b.name
)
def test_the_plan_for_20000_tokens_of_qwen_in_8_gb_reads_its_experts_twice_at_most(backend):
    catalog, figures = mac.true_shape()
    costs, options = (
        Costs(figures, backend, (catalog.layers[0].layout,)),
        Options("8GB", context=20_480),
    )
    sizes = 700 * 10**6, catalog.trunk_bytes
    ledger = Ledger(catalog, costs, options, System(backend), *sizes, hypothetical=True)
    assert 0.7 < forecast.prompt_reads(ledger, 20_000) <= 2
