"""CUDA's gate on a stand-in for the device. On a real one, test_gate.py tests it instead."""

import json
import sys

import fake_cuda
import mlx.core as mx
import pytest
import test_gate
import tiny
from mlx.utils import tree_flatten
from test_gate import (  # noqa: F401
    gated,
    step,
    test_a_stalled_read_ends_no_reply,
    test_evaluating_in_mid_pass_or_never,
    test_gates_wait_for_experts_that_are_on_the_hub,
    test_the_guess_may_be_scores_or_ids,
)
from test_layerwise import read, share_read

import mlx_expert_pager as mep
from mlx_expert_pager.backends import cuda_gate
from mlx_expert_pager.model import kvcache
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.paging import mode
from mlx_expert_pager.paging.slots import gates

pytestmark = pytest.mark.skipif(
    not tiny.ON_CPU or sys.platform != "linux", reason="the stand-in is for Linux's CPU build"
)


@pytest.fixture(scope="module", autouse=True)
def device(tmp_path_factory):
    device = fake_cuda.Device(tmp_path_factory.mktemp("device"))
    with pytest.MonkeyPatch.context() as patch:
        cuda_gate._kernel.cache_clear()
        device.install(patch)
        yield device


@pytest.mark.parametrize("readers", [1, 8])
def test_the_kernel_copies_experts_and_the_driver_is_not_needed(readers, tmp_path, device):
    folder = tiny.make(tmp_path / "stock", num_experts=64, num_experts_per_tok=5)
    model = gated(folder, resident=0.5, lookahead="off", readers=readers)
    reference, launches, uploads = tiny.resident(folder), device.launches, device.uploads
    ours, theirs = kvcache.make(model), kvcache.make(reference)
    for ids in tiny.tokens(36).reshape(3, 1, 12):
        assert mx.array_equal(step(model, ids, ours), reference(ids, cache=theirs))
        assert mep.stats(model).misses > 64  # The first step alone goes round the ring of copies.
    assert device.launches == launches + 3 * 4 and device.uploads == uploads


def test_guesses_and_prompts_reach_their_slots_too(hybrid, device):
    model, uploads = gated(hybrid, lookahead="on", readers=2), device.uploads
    tiny.assert_same(model, tiny.resident(hybrid))
    assert mep.stats(model).foreseen > 0 and device.uploads > uploads


def test_a_long_prompt_is_read_layer_by_layer(sharded, reference):
    model = gated(sharded, prefill_chunk=16)
    read(model, 128)
    assert 0.5 < share_read(model) <= 1.05
    tiny.assert_same_in_chunks(model, reference, 50, 16)


@pytest.mark.parametrize("tensor", ["scales", "bias"])
def test_no_gate_where_the_whole_pool_would_change_type(tensor, windowed, tmp_path, device):
    """The change doesn't depend on the slots, so a GPU would make it before they are filled."""
    weights = dict(tree_flatten(tiny.resident(windowed).parameters()))
    for name in [name for name in weights if ".experts." in name and name.endswith(f".{tensor}")]:
        weights[name] = weights[name].astype(mx.float16)
    config = json.loads((windowed / "config.json").read_text())
    folder = tiny.save(tmp_path / "mixed", config, weights)
    model, launches, ids = gated(folder), device.launches, tiny.tokens(1)
    assert mx.array_equal(model(ids), tiny.resident(folder)(ids))
    assert device.launches == launches


def test_a_kernel_that_gets_no_answer_gives_up_and_the_step_is_taken_again(
    sharded, reference, monkeypatch
):
    mode.try_gate(fake_cuda.Backend())
    monkeypatch.setattr(cuda_gate.KernelGate, "latency", test_gate.STALL)
    model, ids = gated(sharded), tiny.tokens(1)
    assert mx.array_equal(step(model, ids, kvcache.make(model)), reference(ids))
    runtime_of(model).check()


def test_ctrl_c_before_a_kernel_is_launched_leaves_no_reader_waiting(
    sharded, reference, monkeypatch
):
    def interrupt():
        raise KeyboardInterrupt

    model = gated(sharded)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cuda_gate, "_kernel", interrupt)
        model(tiny.tokens(1))
    assert mx.array_equal(model(tiny.tokens(9)), reference(tiny.tokens(9)))


def test_faults_give_no_wrong_token(sharded, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(gates, "FIRST_REST", 0)
    test_gate.inject_faults(40, sharded, reference, tmp_path)
