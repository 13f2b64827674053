"""A long prompt is read layer by layer: the same logits, and each expert read once."""

import logging

import mlx.core as mx
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.paging import prefill
from mlx_expert_pager.paging.observer import Observer, RoutingRecorder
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
    model, _ = mep.load(folder, prefill_chunk=4, **options)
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


def test_a_wave_with_too_many_rows_for_one_gather(stock, reference, monkeypatch):
    monkeypatch.setattr(prefill, "MAX_ROWS", 5)
    model, _ = mep.load(stock, resident=0.125, prefill_chunk=CHUNK)
    tiny.assert_same_in_chunks(model, reference, 3 * CHUNK, CHUNK)


def test_a_hook_that_evaluates_gets_the_same_answers(hybrid, caplog):
    class Impatient(Observer):
        def choose(self, layer, indices):
            mx.eval(indices)
            return indices

    model, _ = mep.load(hybrid, resident=0.5, prefill_chunk=CHUNK)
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
    model, reference = mep.load(folder, resident=0.5, prefill_chunk=CHUNK)[0], tiny.resident(folder)
    ours, theirs = map(mlxlm.cache.make_prompt_cache, (model, reference))
    model(ids[:, :CHUNK], cache=ours), reference(ids[:, :CHUNK], cache=theirs)
    runtime_of(model).observe(interrupt := Interrupt())
    with pytest.raises(KeyboardInterrupt):
        model(ids[:, CHUNK:], cache=ours)
    runtime_of(model).stop_observing(interrupt)
    tiny.assert_close(model(ids[:, :5], cache=ours), reference(ids[:, :5], cache=theirs))
