"""Paging in one graph: the native core evicts as the Python one does, and is never wrong.

scripts/check_native.py also runs these under the sanitizers.
"""

import math
import random
import shutil
import threading
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest
import sanitized
import tiny

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager import backends, native
from mlx_expert_pager.backends.cuda_gate import KernelGate
from mlx_expert_pager.errors import Cancelled
from mlx_expert_pager.model import embedding, kvcache
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.loading import open_model
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.model.step import Step
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging import mode
from mlx_expert_pager.paging.experts import Experts
from mlx_expert_pager.paging.layer import PagedLayers, Phase
from mlx_expert_pager.paging.observer import Observer, RoutingRecorder
from mlx_expert_pager.paging.slots import gates
from mlx_expert_pager.paging.trial import Trial
from mlx_expert_pager.storage.store import Throttle

FAULTS = 140 if sanitized.path else 1000  # A sanitizer makes each several times slower.
STALL = 2.2  # Seconds: longer than a gate waits.


def gated(folder, throttle=None, **options):
    defaults = {"resident": 0.25, "one_graph": "on", "kernels": "mlx", "learn": False}
    spec = ModelSpec(folder, Options(**defaults | options))
    model = open_model(spec, caller_owns_cache=True, throttle=throttle)
    assert runtime_of(model).paging is mode.Mode.GATED
    return model


def step(model, ids, cache, cancelled=None):
    """A decode step, however many tokens it has."""
    runner = runtime_of(model).runner
    return runner.run(
        Step(Phase.DECODE, ids, [cache], cancelled=cancelled.is_set if cancelled else bool)
    )


@contextmanager
def stalled(model, throttle, seconds):
    """The reads that start in the next moment take so long."""
    throttle.latency = seconds
    runtime_of(model).start_cold()
    try:
        yield
    finally:
        throttle.latency = 0
        runtime_of(model).quiesce()


@pytest.mark.parametrize("policy", ["lru", "task"])
@pytest.mark.parametrize("rows", [1, 3])
def test_both_cores_make_the_same_decisions(policy, rows, sharded, monkeypatch):
    seen = []
    for way in (mode.Mode.GATED, mode.Mode.PYTHON):
        monkeypatch.setattr(mode, "choose", lambda *_, way=way: way)
        options = {"policy": policy, "lookahead": "off", "learn": False}
        model, _ = mep.load(sharded, resident=0.375, **options)
        cache, maps = kvcache.make(model), []
        for ids in tiny.tokens(40 * rows).reshape(40, 1, rows):
            mx.eval(step(model, ids, cache))
            maps.append(runtime_of(model).expert_map().tolist())
        stats = mep.stats(model)
        seen.append((maps, stats.hits, stats.misses, stats.bytes_read))
    assert seen[0] == seen[1] and seen[0][2] > 40


def test_no_layer_waits_for_its_router(sharded, monkeypatch):
    model = gated(sharded, lookahead="on")
    model(tiny.tokens(1))
    waits, evaluate = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *args: waits.append(evaluate(*args)))
    misses = mep.stats(model).misses
    for token in range(8):
        model(mx.array([[token]]))
    assert len(waits) <= 8 * 2 < mep.stats(model).misses - misses
    assert mep.stats(model).foreseen > 0


@pytest.mark.parametrize(
    "guess", [mx.array([[0, 3, -9, 1, 7, 1, -1, 2] + [0] * 8], mx.bfloat16), mx.array([[4, 1]])]
)
def test_the_guess_may_be_scores_or_ids(guess, sharded):
    model = gated(sharded, resident=0.5)
    runtime = runtime_of(model)
    with runtime._lock:
        gates = runtime._pager.gates()
        gates.experts(0, mx.array([[2, 5]], mx.uint32), guess, None, lambda slots: slots)
        gates.settle()
        assert [e for e in range(16) if runtime.is_resident(1, e)] == [1, 4]


@pytest.mark.parametrize("kind", ["stock", "hybrid", "windowed"])
def test_the_metal_form_has_the_gate_on_a_stream_of_its_own(kind, request, monkeypatch):
    own, folder = mx.new_stream(mx.cpu), request.getfixturevalue(kind)
    monkeypatch.setattr(backends.Backend, "gate_stream", staticmethod(lambda: own))
    # On CUDA, waiting for a gate that was submitted earlier is a kernel that can spin for ever.
    monkeypatch.setattr(backends.Backend, "computes_during_gates", not mx.cuda.is_available())
    new_gate = backends.Backend().new_gate
    monkeypatch.setattr(KernelGate, "__call__", lambda k, *args: new_gate(k._core, 0, 0)(*args))
    model = gated(folder, lookahead="on")
    for _ in range(2):
        tiny.assert_same(model, tiny.resident(folder))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "nemotron_h", "deepseek_v3"])
def test_on_metal_the_shared_expert_is_built_once_and_before_the_routed_ones(
    family, tmp_path, monkeypatch
):
    folder, events, by_gate = tiny.make(tmp_path / family, family), [], Experts.by_gate
    monkeypatch.setattr(backends.Backend, "computes_during_gates", True)
    monkeypatch.setattr(Experts, "by_gate", lambda *a: events.append("routed") or by_gate(*a))
    model = gated(folder, resident=0.5)
    tiny.assert_same(model, tiny.resident(folder))
    for shared in (layers := runtime_of(model)._layers.shared).values():
        shared._original = lambda *a, own=shared._original: events.append("shared") or own(*a)
    events.clear()
    step(model, tiny.tokens(1), kvcache.make(model))
    assert layers and events == ["shared", "routed"] * len(layers)


@pytest.mark.skipif(mx.cuda.is_available(), reason="CUDA's gate leaves this out")
def test_the_embeddings_rows_pass_through_it(roomy, steady, monkeypatch):
    monkeypatch.setattr(embedding, "MIN_BYTES", 0)
    least = ModelSpec(roomy, Options("1GB", context=64)).ledger().smallest_budget
    model = gated(roomy, resident=None, budget=least, context=64)
    assert isinstance(model.model.embed_tokens, embedding.PagedEmbedding)
    monkeypatch.setattr(model.model.embed_tokens.store, "read_rows", None)
    assert tiny.greedy(model, [5], 12) == tiny.greedy(tiny.resident(roomy), [5], 12)


def test_profiles_and_traces_hear_what_went_through_it(sharded):
    routings = []
    for one_graph in ("on", "off"):
        model, _ = tiny.load(sharded, resident=0.25, one_graph=one_graph, task=one_graph)
        runtime_of(model).observe(recorder := RoutingRecorder(4))
        mx.eval(tiny.steps(model, 0, 10))
        runtime_of(model).learner.save()
        routings.append(recorder.routing())
    uses = runtime_of(model).learner.profile.uses
    assert np.array_equal(*routings) and np.allclose(uses["on"], uses["off"]) and uses["on"].any()


def test_evaluating_in_mid_pass_or_never(sharded, reference):
    class Impatient(Observer):
        def computed(self, layer, indices, output):
            if layer % 2:
                mx.eval(output)

    model = gated(sharded, resident=1 / 16, lookahead="on")
    dropped = [model(mx.array([[token]])) for token in range(6)]
    runtime_of(model).observe(Impatient())
    tiny.assert_same(model, reference)
    runtime_of(model).close()
    assert all(mx.array_equal(y, reference(mx.array([[t]]))) for t, y in enumerate(dropped))


@pytest.mark.parametrize("kind", ["stock", "hybrid", "windowed"])
def test_a_failed_read_leaves_every_kind_of_cache_as_it_was(kind, request, tmp_path):
    folder = request.getfixturevalue(kind)
    shards = shard_tools.shard(folder, tmp_path / "shards")
    model, resident, ids = gated(shards), tiny.resident(folder), tiny.tokens(44)
    ours, theirs = kvcache.make(model), kvcache.make(resident)
    for position in range(ids.size):
        token = ids[:, position : position + 1]
        if position % 11 == 10:
            runtime_of(model).start_cold()
            sound = {path: path.read_bytes() for path in shards.glob("experts/1/*")}
            for path in sound:
                path.write_bytes(b"")
            with pytest.raises(mep.PagerError):
                model(token + 1, cache=ours)
            for path, data in sound.items():
                path.write_bytes(data)
        assert mx.array_equal(model(token, cache=ours), resident(token, cache=theirs))


def test_a_stalled_read_ends_no_reply(hybrid):
    throttle, resident = Throttle(math.inf), tiny.resident(hybrid)
    model, ids = gated(hybrid, throttle, resident=0.5, lookahead="off"), tiny.tokens(1)
    ours, theirs = kvcache.make(model), kvcache.make(resident)

    class Recovering(Observer):
        passes = 0

        def choose(self, layer, indices):
            self.passes += layer == 0
            if self.passes == 2 and layer == 0:
                throttle.latency = 0
                runtime_of(model).quiesce()
            return indices

    runtime_of(model).observe(recovering := Recovering())
    with stalled(model, throttle, STALL):
        assert mx.array_equal(model(ids, cache=ours), resident(ids, cache=theirs))
    assert recovering.passes == 2
    for _ in range(gates.FIRST_REST + 2):
        assert mx.array_equal(model(ids, cache=ours), resident(ids, cache=theirs))


def test_a_thousand_faults_give_no_wrong_token(sharded, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(gates, "FIRST_REST", 0)  # Or most faults would find the gates resting.
    inject_faults(FAULTS, sharded, reference, tmp_path)


def inject_faults(count, sharded, reference, tmp_path):
    folder, throttle = shutil.copytree(sharded, tmp_path / "model"), Throttle(math.inf)
    model, dice = gated(folder, throttle, resident=0.125, lookahead="on"), random.Random(0)
    runtime, files = runtime_of(model), sorted(folder.glob("experts/*/*"))
    ids, cache = tiny.tokens(20), kvcache.make(reference)
    wanted = [reference(ids[:, i : i + 1], cache=cache) for i in range(20)]
    cancelled = threading.Event()

    class Breaking(Observer):
        at, how = None, None

        def computed(self, layer, indices, output):
            if layer == self.at:
                self.at = None
                self.how()

    def interrupt():
        raise KeyboardInterrupt

    @contextmanager
    def damaged(change):
        sound = {path: path.read_bytes() for path in dice.sample(files, 10)}
        for path, data in sound.items():
            path.unlink() if change is None else path.write_bytes(change(data))
        yield
        runtime.quiesce()
        for path, data in sound.items():
            path.write_bytes(data)

    @contextmanager
    def in_mid_pass(how):
        breaking.at, breaking.how = dice.randrange(3), how
        yield
        cancelled.clear()

    @contextmanager
    def resized():
        runtime.rest()
        yield

    faults = [
        lambda: damaged(None),
        lambda: damaged(lambda data: data[: len(data) // 2]),
        lambda: damaged(lambda data: data[:-200] + bytes(200)),
        lambda: stalled(model, throttle, 0.002),
        lambda: in_mid_pass(cancelled.set),
        lambda: in_mid_pass(interrupt),
        resized,
    ]
    runtime.observe(breaking := Breaking())
    errors = 0
    for number in range(count):
        if not (position := number % 20):
            cache = kvcache.make(model)
        token, logits = ids[:, position : position + 1], None
        with dice.choice(faults)():
            try:
                logits = step(model, token, cache, cancelled)
            except (mep.PagerError, Cancelled, KeyboardInterrupt):
                errors += 1
        logits = step(model, token, cache) if logits is None else logits
        assert mx.array_equal(logits, wanted[position]), number
        runtime.check()
    assert errors > 0.3 * count


def test_gates_wait_for_experts_that_are_on_the_hub(hub, sharded, reference):
    model = gated(hub.add("org/model", sharded), on_demand=True, lookahead="on", readers=2)
    attempts = []

    class Counting(Observer):
        def computed(self, layer, indices, output):
            attempts.append(layer)

    runtime_of(model).observe(Counting())
    ours, theirs = kvcache.make(model), kvcache.make(reference)
    for ids in tiny.tokens(12).reshape(12, 1, 1):
        assert mx.array_equal(step(model, ids, ours), reference(ids, cache=theirs))
    stats = mep.stats(model)
    assert stats.bytes_fetched > 20 * tiny.EXPERT and stats.bytes_read > 0
    assert attempts.count(0) == 12, "a gate gave up"
    runtime_of(model).check()


def test_auto_uses_the_gate_only_where_it_is_right(sharded, monkeypatch, caplog):
    def paging(works, asked="auto"):
        monkeypatch.setattr(mode, "try_gate", lambda backend: works)
        return runtime_of(mep.load(sharded, resident=0.5, one_graph=asked)[0]).paging

    assert paging(True) is paging(True, "on") is mode.Mode.GATED
    assert paging(False) is mode.Mode.PYTHON and "fails its probe" in caplog.text
    with pytest.raises(mep.PagerError, match="fails its probe"):
        paging(False, "on")


@pytest.mark.parametrize("faster", [True, False])
def test_where_gates_are_unproven_they_stay_only_if_faster(faster, sharded, reference, monkeypatch):
    monkeypatch.setattr(backends.Backend, "gates_pay", False)
    used, report, record = [], PagedLayers.report, Trial.record
    monkeypatch.setattr(
        PagedLayers, "report", lambda *a, **k: used.append(a[1].gated) or report(*a, **k)
    )
    monkeypatch.setattr(Trial, "record", lambda trial, *_: record(trial, 1 + (trial.on != faster)))
    model = gated(sharded, one_graph="auto", lookahead="off")
    assert tiny.greedy(model, [5], 40) == tiny.greedy(reference, [5], 40)
    assert set(used[:12]) == {True, False} and set(used[-10:]) == {faster}


def test_metal_uses_no_gate_that_would_spin(sharded, monkeypatch):
    monkeypatch.setattr(backends.Backend, "gate_hazard", backends.MetalBackend.gate_hazard)
    assert runtime_of(gated(sharded, one_graph="auto")).paging is mode.Mode.GATED
    monkeypatch.setenv("MLX_METAL_FAST_SYNCH", "1")
    monkeypatch.setattr(mode, "try_gate", None)  # The probe has gates too.
    assert runtime_of(mep.load(sharded, resident=0.5)[0]).paging is mode.Mode.SYNCHRONOUS
    with pytest.raises(mep.PagerError, match="MLX_METAL_FAST_SYNCH"):
        gated(sharded)


def test_without_the_native_module_on_is_refused(sharded, reference, monkeypatch):
    def missing(backend):
        raise native.Unavailable("It was not built.")

    monkeypatch.setattr(mode, "try_gate", missing)
    tiny.assert_same(model := tiny.load(sharded, resident=0.5)[0], reference)
    assert runtime_of(model).paging is mode.Mode.PYTHON
    with pytest.raises(mep.PagerError, match=r"can't be on here\. It was not built"):
        tiny.load(sharded, resident=0.5, one_graph="on")
