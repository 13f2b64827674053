"""The second promise: never over budget."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.backends import Backend, CpuBackend
from mlx_expert_pager.backends.slot_memory import SlotMemory
from mlx_expert_pager.memory import governor
from mlx_expert_pager.memory.ledger import JITTER
from mlx_expert_pager.memory.system import Pressure, parse_rusage
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging.observer import RoutingRecorder
from mlx_expert_pager.sizes import parse_size, spell_up
from shard_tools.formats.arrays import clear_cache

pytestmark = pytest.mark.usefixtures("steady")


def run(*args):
    command = [sys.executable, "-m", "mlx_expert_pager", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


def tight(folder, share, **options):
    """A budget for this process that leaves slots for about `share` of the experts."""
    with pytest.raises(mep.BudgetError) as refusal:
        tiny.load(folder, budget="1MB", **options)
    return refusal.value.min_budget_bytes + int(share * 113e6)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *((text, 8 * 10**9) for text in ("8GB", "8 gb", "8G", " 8g ", "8\u00a0GB", 8 * 10**9)),
        ("7.5GiB", int(7.5 * 2**30)),
        ("512MB", 512 * 10**6),
        ("7,5GB", 75 * 10**8),
        ("50%", 500),
    ],
)
def test_sizes(text, count):
    assert parse_size(text, whole=1000) == count <= parse_size(spell_up(count))


@pytest.mark.parametrize(
    "text", ["8", "", "-1GB", "0GB", "lots", "150%", "1,024MB", "8GBs", float("inf")]
)
def test_what_is_not_a_size(text):
    with pytest.raises(mep.PagerError, match="unit" if text == "8" else None):
        parse_size(text)


def test_the_smallest_budget_named_does_and_holds_with_a_full_context(roomy):
    options = ("--context", 512, "--max-tokens", 8, "--json")
    refused = run("run", roomy, "hi", "--budget", "50MB", *options)
    least = re.search(r"--budget ([\d.]+\w+)", refused.stderr)[1]
    result = run("run", roomy, "x" * 480, "--budget", least, *options)
    assert result.returncode == 0, result.stderr
    reply = json.loads(result.stdout)
    assert reply["peak_memory_bytes"] <= parse_size(least)
    # Above a gigabyte, as on a GPU, the budget that is named is rounded up by as much as 10 MB.
    assert reply["resident_fraction"] < 0.25 + (0 if tiny.ON_CPU else (10**7 + JITTER) / 113e6)


def test_plan_says_what_a_load_does(roomy):
    least = json.loads(run("plan", roomy, "--json", "--budget", "1MB", "--read-rate", "1GB").stdout)
    budget = f"{least['min_budget_bytes'] + 80 * 10**6}B"
    plan = json.loads(run("plan", roomy, "--json", "--budget", budget).stdout)
    reply = json.loads(
        run("run", roomy, "hi", "--budget", budget, "--max-tokens", 2, "--json").stdout
    )
    assert plan["fits"] and not least["fits"] and 0.3 < plan["resident_fraction"] < 0.95
    # A GPU's driver takes a few megabytes more or less from one process to the next.
    jitter = 0 if tiny.ON_CPU else JITTER / plan["expert_bytes"]
    assert reply["resident_fraction"] == pytest.approx(plan["resident_fraction"], 0.05, jitter)
    assert sum(plan["memory_bytes"].values()) <= plan["budget_bytes"]


@pytest.mark.parametrize("kind", ["stock", "hybrid", "windowed"])
@pytest.mark.parametrize("kv_bits", [None, 4])
def test_the_kv_estimate_is_an_upper_bound(kind, kv_bits, request):
    folder = request.getfixturevalue(kind)
    tiny.need_quantized_cache(kv_bits)
    if kv_bits and kind == "windowed":
        with pytest.raises(mep.PagerError, match=r"gpt_oss .* Drop --kv-bits"):
            mep.load(folder, resident=0.5, kv_bits=kv_bits)
        return
    model, _ = mep.load(folder, resident=0.5, kv_bits=kv_bits, prefill_chunk=128)
    cache, cost = kvcache.make(model), runtime_of(model).plan.shape
    for count in (1, 255, 1, 300):
        model(tiny.tokens(count), cache=cache)
        length = kvcache.position(cache)
        assert kvcache.nbytes(cache) <= cost.cache_bytes(length) <= 2.1 * kvcache.nbytes(cache)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("mask", ["causal", "array"])
def test_attention_without_a_kernel_holds_about_what_it_is_charged(mask, sinks, request):
    """MLX fuses heads of 256 on no backend, for so few queries."""
    folder = request.getfixturevalue("windowed" if sinks else "stock")
    costs = ModelSpec(folder, Options(kernels="mlx")).ledger().plan.costs
    shape = replace(costs.shape, heads=16, head_dims=frozenset([256]), plain_attention=True)
    costs = replace(costs, shape=shape)
    queries, keys = mx.ones((1, 16, 32, 256), mx.bfloat16), mx.ones((1, 1, 2048, 256), mx.bfloat16)
    mask = mx.ones((32, 2048), mx.bool_) if mask == "array" else mask
    mx.eval(queries, keys, mask, sinks := mx.ones(16, mx.bfloat16) if sinks else None)
    mx.synchronize()
    clear_cache()
    mx.reset_peak_memory()
    before, attend = mx.get_active_memory(), mx.fast.scaled_dot_product_attention
    mx.eval(output := attend(queries, keys, keys, scale=0.1, mask=mask, sinks=sinks))
    held = mx.get_peak_memory() - before - queries.nbytes - output.nbytes
    assert held <= costs._attention(32, 2048) < 2.5 * held


def test_kv_bits_are_refused_where_mlx_has_no_product_for_them(stock, monkeypatch):
    def missing(*args, **kwargs):
        raise RuntimeError("[quantized_matmul] No implementation for problem shape")

    product = mx.quantized_matmul
    monkeypatch.setattr(
        mx, "quantized_matmul", lambda x, *a, **k: (missing if x.ndim == 5 else product)(x, *a, **k)
    )
    with pytest.raises(mep.PagerError, match=r"on this device. Drop --kv-bits"):
        mep.load(stock, resident=0.5, kv_bits=8)


def test_kv_bits_skip_windows_and_buy_slots(roomy, tmp_path):
    tiny.need_quantized_cache(8)
    mixed, _ = mep.load(tiny.make(tmp_path / "gemma", "gemma4"), resident=0.5, kv_bits=8)
    assert {type(c).__name__ for c in mixed.make_cache()} == {"RotatingKVCache", "QuantizedKVCache"}
    assert len(tiny.greedy(mixed, [1, 2, 3], 20)) == 20
    budget = tight(roomy, 0.2, context=16384)
    plain, small = (mep.load(roomy, budget, context=16384, kv_bits=n)[0] for n in (None, 4))
    assert mep.stats(small).resident_fraction > mep.stats(plain).resident_fraction + 0.1


def test_a_bare_load_refuses_to_pass_its_context(stock):
    model, _ = mep.load(stock, context=32)
    with pytest.raises(mep.ContextError, match="context of 32"):
        tiny.greedy(model, [1] * 20, 20)


def test_long_prompts_are_cut_into_chunks_without_changing_them(stock, reference):
    model, _ = tiny.load(stock, resident=0.25, prefill_chunk=7)
    tiny.assert_same(model, reference)


def test_slots_give_way_and_come_back_one_pool_at_a_time(roomy, monkeypatch):
    held, allocate = [], SlotMemory.__init__

    def watched(*args):
        allocate(*args)
        held.append(mx.get_active_memory())

    monkeypatch.setattr(SlotMemory, "__init__", watched)
    monkeypatch.setattr(Backend, "copies_slots", False)
    with mep.Session(roomy, tight(roomy, 0.3, context=32768), context=32768) as session:
        runtime, hello = session.runtime, [{"role": "user", "content": "Hi"}]
        wanted, start = session.chat(hello, max_tokens=4).tokens, session.stats().resident_fraction
        before, held[:] = mx.get_active_memory(), []
        runtime.ledger.hold_kv(runtime.plan.conversation(32768))
        session.engine.run(runtime.apply_budget)
        assert session.stats().resident_fraction < start - 0.2
        assert held and max(held) < before
        assert session.chat(hello, max_tokens=4).tokens == wanted
        assert session.stats().resident_fraction > start - 0.05


def test_slots_follow_memory_pressure_and_the_host_program(roomy, steady, monkeypatch):
    monkeypatch.setattr(governor, "CHECK_SECONDS", 0)
    monkeypatch.setattr(governor, "CALM_SECONDS", 0)
    model, _ = mep.load(roomy, tight(roomy, 0.6))

    def fraction_when(pressure, outside=0):
        steady.level, steady.used = Pressure.CRITICAL if pressure else Pressure.NORMAL, outside
        mx.eval(model(tiny.tokens(1)))
        return mep.stats(model).resident_fraction

    start = fraction_when(False)
    assert fraction_when(True) < 0.8 * start
    assert fraction_when(False) > 0.95 * start
    assert fraction_when(False, runtime_of(model).statement()["interpreter"]) < start - 0.15


def test_heap_that_a_compiler_has_freed_costs_no_slots(roomy, steady, monkeypatch):
    monkeypatch.setattr(governor, "CHECK_SECONDS", 0)
    model, _ = mep.load(roomy, tight(roomy, 0.6))
    slots, used = runtime_of(model).slots, steady.used
    monkeypatch.setattr(steady, "return_freed_memory", lambda _: setattr(steady, "used", used))
    steady.used += 3 * 10**9
    mx.eval(model(tiny.tokens(1)))
    assert runtime_of(model).slots == slots


@pytest.mark.skipif(not tiny.ON_CPU, reason="a GPU's cache evicts by itself")
@pytest.mark.parametrize("budgeted", [True, False])
def test_a_prompt_gets_a_cache_that_is_full_of_other_sizes_back(budgeted, stock, request):
    limit = mx.set_cache_limit(CpuBackend.cache_bytes)
    request.addfinalizer(lambda: mx.set_cache_limit(limit))
    model, _ = mep.load(stock, **({"budget": tight(stock, 1)} if budgeted else {"resident": 0.5}))
    mx.eval(model(tiny.tokens(40)))
    clear_cache()
    mx.eval(mx.zeros(CpuBackend.cache_bytes - 10**6, mx.uint8))
    mx.synchronize()
    mx.eval(model(tiny.tokens(40)))
    assert (mx.get_cache_memory() < CpuBackend.cache_bytes / 2) == budgeted


BESIDE_A_LOAD = """
import sys, threading, time
import mlx_expert_pager as mep
from shard_tools.formats import arrays, tensorfile

model, _ = mep.load(sys.argv[1])
reading = threading.Event()
args = tensorfile.Spec("x", "F32", (8,)), lambda view: (reading.set(), time.sleep(0.5))
threading.Thread(target=arrays.filled, args=args).start()
reading.wait()
runtime = mep.model.forward.runtime_of(model)
runtime.set_budget(runtime.plan.budget - 10**6)
runtime.apply_budget()
"""


def test_a_budget_can_change_while_another_thread_loads_weights(stock):
    """In a process of its own, because the fault is a hang that keeps the GIL."""
    subprocess.run([sys.executable, "-c", BESIDE_A_LOAD, stock], check=True, timeout=60)


def test_the_budget_can_change_while_running(roomy):
    with mep.Session(roomy, tight(roomy, 0.8, context=512), context=512) as session:
        hello = [{"role": "user", "content": "Hi"}]
        wanted, start = session.chat(hello, max_tokens=30).tokens, session.stats().resident_fraction
        with pytest.raises(mep.BudgetError):
            session.set_budget("10MB")
        small = tight(roomy, 0, context=512)
        stream = session.stream(hello, max_tokens=30)
        next(stream)
        session.set_budget(small)
        assert stream.result().tokens == wanted
        assert session.engine.run(session.stats).resident_fraction < start / 3
        session.set_budget(small + 10**9)
        assert session.stats().resident_fraction == 1


def test_a_budget_above_the_machines_is_lowered(stock, steady, monkeypatch, caplog):
    monkeypatch.setattr(steady, "ceiling", lambda _: (5 * 10**9, "the GPU may use"))
    assert runtime_of(mep.load(stock, "8GB")[0]).plan.budget == 5 * 10**9
    assert "lowered to the 5.00 GB that the GPU may use" in caplog.text


def test_the_macos_footprint_is_read_from_the_right_fields():
    info = bytes(16) + b"".join(n.to_bytes(8, "little") for n in range(35))
    assert parse_rusage(info) == (7, 28)


@pytest.mark.parametrize("family", ["jamba", "lfm2_moe", "nemotron_h"])
def test_recurrent_state_holds_no_more_than_it_says(family, tmp_path, request):
    model, _ = mep.load(tiny.make(tmp_path / "model", family), resident=0.5)
    # Otherwise an array may get a larger buffer that an earlier test freed.
    limit = mx.set_cache_limit(0)
    request.addfinalizer(lambda: mx.set_cache_limit(limit))
    clear_cache()
    cache = kvcache.make(model)
    mx.eval(model(tiny.tokens(200), cache=cache), kvcache.arrays(cache))
    runtime_of(model).quiesce()  # The Pager may let go of its last outputs at any moment.
    mx.synchronize()
    held, said = mx.get_active_memory(), kvcache.nbytes(cache)
    del cache
    # At a GPU's sizes, Nemotron's cache holds some 15 kB more than its arrays' 118.
    assert held - mx.get_active_memory() < (1.1 if tiny.EXACT else 1.2) * said


def test_a_call_without_a_cache_or_with_embeddings_is_chunked_too(stock, reference):
    model, _ = tiny.load(stock, resident=0.25, prefill_chunk=8)
    runtime_of(model).observe(recorder := RoutingRecorder(4))
    ids = tiny.tokens(20)
    tiny.assert_close(model(ids), reference(ids))
    embedded = model(ids, input_embeddings=model.model.embed_tokens(ids))
    tiny.assert_close(embedded, reference(ids))
    assert [len(chunk) for chunk in recorder.passes[0]] == [8, 8, 4] * 2


def test_what_a_schema_needs_is_refused_if_it_does_not_fit(stock, monkeypatch):
    from mlx_expert_pager.chat import grammar

    monkeypatch.setattr(grammar, "BUILDING_BYTES", 10**7)
    with (
        mep.Session(stock, tight(stock, 10)) as session,
        pytest.raises(mep.BudgetError, match="schemas"),
    ):
        session.chat("Hi", schema={"type": "boolean"})
