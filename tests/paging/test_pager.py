"""Counting, reading once, and staying usable when things break."""

import gc
import io
import math
import random
import shutil
import sys
import threading

import mlx.core as mx
import numpy as np
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.model import runtime as runtime_module
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.model.step import Step
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging import layer
from mlx_expert_pager.paging.layer import Phase
from mlx_expert_pager.paging.lookahead import Lookahead
from mlx_expert_pager.paging.observer import Observer, RoutingRecorder
from mlx_expert_pager.paging.pager import Pager
from mlx_expert_pager.paging.slots import waves
from mlx_expert_pager.paging.slots.waves import next_wave
from mlx_expert_pager.paging.trial import Trial, Trials
from mlx_expert_pager.placement.policy import Lru
from shard_tools import mlxlm
from shard_tools.sources import local_files

EXPERT = tiny.EXPERT


def test_a_load_reads_no_expert(stock, monkeypatch):
    lengths, read = [], local_files.read_fully
    monkeypatch.setattr(
        local_files, "read_fully", lambda *args: lengths.append(args[3]) or read(*args)
    )
    model, _ = mep.load(stock, resident=0.5)
    assert sum(lengths) == runtime_of(model).statement()["trunk"]


def test_prefill_reads_each_expert_once_however_few_slots(sharded, core):
    model, _ = mep.load(sharded, resident=1 / 16)
    runtime_of(model).observe(recorder := RoutingRecorder(4))
    mx.eval(model(tiny.tokens(200)))
    needed = sum(len(set(ids[0].ravel().tolist())) for ids in recorder.passes)
    stats = mep.stats(model)
    assert (stats.misses, stats.bytes_read) == (needed, needed * EXPERT)
    assert stats.hits + stats.misses == 200 * 4 * 2


def test_what_lookahead_reads_is_not_a_hit(sharded, core):
    stats = {}
    for mode in ("on", "off"):
        model, _ = mep.load(sharded, resident=0.5, lookahead=mode, learn=False)
        mx.eval(tiny.steps(model, 0, 1))
        stats[mode] = mep.stats(model)
    assert (
        (stats["on"].hits, stats["on"].misses) == (stats["off"].hits, stats["off"].misses) == (0, 8)
    )
    assert stats["on"].prefetched >= stats["on"].foreseen > 0 == stats["off"].prefetched


@pytest.mark.parametrize(("resident", "waits"), [(1.0, 0), (0.94, 2), (0.5, 4)])
def test_whole_layers_do_not_wait_on_the_host(resident, waits, sharded, reference, monkeypatch):
    model, _ = tiny.load(sharded, resident=resident, paged_share=0.8, one_graph="off")
    tiny.assert_same(model, reference)
    calls, evaluate = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *args: calls.append(evaluate(*args)))
    model(tiny.tokens(1))
    assert len(calls) == waits


def test_an_unplugged_drive_is_an_error_and_can_come_back(core, sharded, reference, tmp_path):
    drive = shutil.copytree(sharded, tmp_path / "drive")
    model, _ = tiny.load(drive, resident=0.25)
    mx.eval(tiny.steps(model, 0, 1))
    drive.rename(tmp_path / "away")
    with pytest.raises(mep.PagerError, match="Reconnect its drive"):
        tiny.steps(model)
    (tmp_path / "away").rename(drive)
    tiny.assert_same(model, reference)


def test_a_file_cut_short_while_running(stock, tmp_path):
    folder = shutil.copytree(stock, tmp_path / "model")
    model, _ = mep.load(folder, resident=0.25)
    next(folder.glob("model-00001*")).write_bytes(b"")
    with pytest.raises(mep.PagerError, match=r"model-00001.* is truncated"):
        tiny.steps(model)


@pytest.mark.parametrize(
    ("slow", "core"), [(False, "python"), (True, "python"), (True, "native")], indirect=["core"]
)
def test_ctrl_c_on_any_line_leaves_the_pager_usable(slow, core, sharded, reference, monkeypatch):
    if slow:
        monkeypatch.setattr(waves, "SLOW_READ_SECONDS", 0)
    model, _ = tiny.load(sharded, resident=0.125, lookahead="on")
    dice, interrupted = random.Random(0), 0
    for _ in range(40):
        lines = iter(range(dice.randrange(4000)))

        def interrupt(frame, event, _, lines=lines):
            # On calls and returns, which is where Python looks for signals.
            ours = "mlx_expert_pager" in frame.f_code.co_filename
            if ours and event in ("call", "return", "c_return") and next(lines, None) is None:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            tiny.steps(model, 12, 20)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.setprofile(None)
        tiny.assert_same(model, reference)
        runtime_of(model).check()
    assert interrupted > 30


@pytest.fixture
def bare(sharded, core):
    """A Pager with no model around it."""
    spec = ModelSpec(sharded, Options(resident=0.25, kernels="mlx"))
    ledger, store = spec.ledger(), spec.store()
    modules = [module for _, module in mlxlm.expert_modules(spec.checkpoint.build()[0])]
    paging = Pager(ledger.plan, ledger.slots(), modules, store, Lru(4, 16), core == "native")
    yield paging
    paging.close()
    store.close()


def use(paging, layer, experts, ahead=()):
    """Returns each expert's slot."""
    paging.reclaim()
    (wave,) = paging.acquire(layer, np.array([experts]), list(ahead), at_once=True)
    paging.release(wave, mx.zeros(1), submit=True)
    return wave.slot_of


def test_a_cpu_computes_experts_in_the_order_they_arrive():
    arrivals, order = {0: math.inf, 1: 2.0, 2: 1.0, 3: 0}, []
    assert next_wave({0: 2.0, 1: 1.0}, one_by_one=False) == [1, 0]
    while arrivals:
        order.append(wave := next_wave(arrivals, one_by_one=True))
        del arrivals[wave[0]]
    assert order == [[3], [2], [1], [0]]


def test_guesses_are_read_likeliest_first(bare):
    choices = mx.array([[[3, 9, 5]]]), mx.array([[[0.2, 0.1, 0.7]]])
    scores = mx.zeros((1, 1, 16)).at[..., choices[0][0, 0]].add(choices[1])
    for output in (choices, scores):
        lookahead = Lookahead(bare, [None, lambda x, output=output: output], "on", Trials())
        guess = lookahead.guess(0, mx.ones((1, 1, 64)), 3, decoding=True)
        assert lookahead.experts(np.asarray(guess), 3) == [5, 3, 9]


def test_guessing_is_timed_apart_for_one_token_and_for_several(bare):
    lookahead = Lookahead(bare, [None, lambda x: x[..., :16]], "auto", Trials())

    def guesses(rows):
        return lookahead.guess(0, mx.ones((rows, 1, 64)), 2, decoding=True) is not None

    for _ in range(70):
        lookahead.record(1.1 if guesses(1) else 1, tokens=1)
        lookahead.record(2 if guesses(4) else 3, tokens=4)
    assert (guesses(1), guesses(4)) == (False, True)


def test_a_decode_step_numbers_no_rows_and_builds_its_experts_once(sharded, monkeypatch):
    model, _ = tiny.load(sharded, resident=0.5, one_graph="off")
    graph = io.StringIO()

    class Drawing(Observer):
        def computed(self, layer, indices, output):
            if layer == 0:
                mx.export_to_dot(graph, output)

    model(tiny.tokens(1))
    monkeypatch.setattr(mx, "gather_qmm", None)
    runtime_of(model).observe(Drawing())
    model(tiny.tokens(1))
    assert graph.getvalue().count("GatherQMM") == 3 and "Arange" not in graph.getvalue()


def test_a_pass_is_decoded_or_prefilled_as_it_is_told(sharded, monkeypatch):
    model, _ = mep.load(sharded, resident=0.5, one_graph="off")
    paths = []
    for name in ("decode", "prefill"):
        real = getattr(layer, name)
        monkeypatch.setattr(layer, name, lambda *a, n=name, f=real: paths.append(n) or f(*a))
    for phase, tokens in ((Phase.DECODE, 3), (Phase.PREFILL, 1)):
        runtime_of(model).runner.run(Step(phase, tiny.tokens(tokens), []))
    assert paths == ["decode"] * 4 + ["prefill"] * 4


@pytest.mark.parametrize("cheaper", [True, False])
def test_a_trial_settles_on_the_cheaper(cheaper):
    trial, right = Trial(Trials(), "auto", lead=6, rest=50), 0
    for _ in range(1000):
        right += trial.on == cheaper
        trial.record(1.0 if trial.on == cheaper else 1.2)
    assert right > 970


@pytest.mark.parametrize("cheaper", [True, False])
def test_a_busy_start_does_not_mislead_a_trial(cheaper):
    dice, right = random.Random(0), 0
    for _ in range(100):
        trial = Trial(Trials(), "auto", lead=20, rest=256)
        for step in range(150):
            others = dice.expovariate(1) if step < 48 else 0
            trial.record((1.0 if trial.on == cheaper else 1.2) + others)
        right += trial.on == cheaper
    assert right >= 98


def test_one_trial_compares_at_a_time():
    trials, flips = Trials(), [0, 0]
    both = [Trial(trials, "auto", lead=6, rest=50) for _ in range(2)]
    for step in range(40):
        before = [trial.on for trial in both]
        for trial in both:
            trial.record(1 + 0.2 * before[0] + 0.5 * (not before[1]))
        changed = [trial.on != on for trial, on in zip(both, before)]
        assert not all(changed) or step == 6  # One ends as the other begins.
        flips = [n + c for n, c in zip(flips, changed)]
    assert [trial.on for trial in both] == [False, True] and min(flips) >= 6


def test_a_trial_compares_the_time_for_each_token():
    trial = Trial(Trials(), "auto", lead=6, rest=500)
    for _ in range(20):
        trial.record(*((3.0, 6) if trial.on else (1.0, 1)))
    assert trial.on and not trial.record(9.0) and trial.on


def test_dropping_a_model_stops_its_threads(sharded, core):
    before = set(threading.enumerate())
    model, _ = mep.load(sharded, resident=0.25)
    mx.eval(model(tiny.tokens(2)))
    started = {t for t in set(threading.enumerate()) - before if t.name.startswith("mep")}
    del model
    gc.collect()
    assert started and not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize("damaged", [False, True])
def test_prefetching_comes_to_an_end(damaged, core, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "model")
    model, _ = mep.load(folder, resident=1 / 16, task="mine")
    mx.eval(tiny.steps(model, 0, 2))
    if damaged:
        shutil.rmtree(folder / "experts")
    runtime_of(model).learner.use_rates({"mine": np.random.default_rng(0).random((4, 16))})
    before = mep.stats(model).prefetched
    (thread := threading.Thread(target=runtime_of(model).finish_prefetching, daemon=True)).start()
    thread.join(60)
    assert not thread.is_alive() and mep.stats(model).prefetched > before


def test_a_growth_that_fails_falls_back_and_two_resizes_lose_each_expert_once(bare):
    paging = bare
    with pytest.raises(ZeroDivisionError):
        paging.resize(0, 40, once_freed=lambda: 1 / 0)
    for _ in range(2):
        use(paging, 0, [1, 2])
        assert paging.slots == [16]
        paging.resize(0, 16)
    while paging.prefetch():
        paging.check()
    assert paging.counters.prefetched == 2


@pytest.mark.skipif(mx.cuda.is_available(), reason="the host can't read its slots")
def test_a_pool_with_room_to_be_copied_keeps_its_experts(core, roomy, steady):
    least = ModelSpec(roomy, Options("1GB", context=256)).ledger().smallest_budget
    model, _ = tiny.load(roomy, least + 40 * 10**6, context=256, learn=False)
    runtime, resident = runtime_of(model), tiny.resident(roomy)
    mx.eval(tiny.steps(model, 0, 3))
    runtime.quiesce()
    held, read, sizes = runtime.expert_map(), mep.stats(model).bytes_read, {sum(runtime.slots)}
    for change in (lambda: runtime.charge("test", 3 * 10**6), lambda: runtime.set_budget("2GB")):
        change()
        runtime.apply_budget()
        sizes.add(sum(runtime.slots))
        assert np.array_equal(runtime.expert_map(), held) and mep.stats(model).bytes_read == read
    assert len(sizes) == 3
    tiny.assert_same(model, resident)


def test_a_resize_that_breaks_off_is_finished_later(bare):
    paging = bare
    use(paging, 0, [1, 2])
    with pytest.raises(ZeroDivisionError):
        paging.resize(0, 8, once_freed=lambda: 1 / 0)
    assert len(use(paging, 0, [1, 2])) == 2
    assert (paging.slots, paging.bytes_read) == ([8], 4 * EXPERT)
    paging.check()


def test_slots_are_freed_without_waiting_on_the_callers_own_arrays(sharded, monkeypatch):
    """The caller evaluates its logits with no lock, and MLX crashes if two threads wait for one."""
    released, awaited = [], []
    release, reclaim = Pager.release, Pager.reclaim

    def releasing(self, wave, output, *args, **kwargs):
        released.append(output)
        return release(self, wave, output, *args, **kwargs)

    def reclaiming(self, *more):
        awaited.extend([] if more else [wave.output for wave in self._waves.running])
        return reclaim(self, *more)

    model, _ = mep.load(sharded, resident=0.25, one_graph="off")
    monkeypatch.setattr(Pager, "release", releasing)
    monkeypatch.setattr(Pager, "reclaim", reclaiming)
    model(tiny.tokens(1))
    runtime_of(model).finish_prefetching()
    assert awaited and not {id(array) for array in awaited} & {id(array) for array in released}


@pytest.mark.parametrize("size", [{"resident": 0.5}, {"resident": 1.0}, {"budget": "8GB"}])
def test_a_model_at_rest_gives_its_slots_back_and_takes_them_again(size, sharded, reference):
    model, _ = tiny.load(sharded, **size)
    runtime = runtime_of(model)
    tiny.assert_same(model, reference)
    slots = runtime.slots
    runtime.rest()
    runtime.apply_budget()
    assert runtime.slots == [group.least for group in runtime.plan.groups] != slots
    tiny.assert_same(model, reference)
    assert runtime.slots == slots


@pytest.mark.parametrize("resident", [0.125, 1.0])
def test_an_adapter_is_told_the_routers_ids_whatever_the_slots(resident, sharded, stock):
    def adapt(name, x, y, ids, sorted_indices):
        return y + (0.01 * len(name) * ids[..., None, None]).astype(y.dtype)

    def adapted(name, plain):
        return lambda x, ids, sorted_indices: adapt(name, x, plain(x, ids), ids, sorted_indices)

    wanted, (model, _) = tiny.resident(stock), tiny.load(sharded, resident=resident)
    module = mlxlm.expert_modules(wanted)[1][1]
    for name, plain in mlxlm.projections(module).items():
        module[name] = adapted(name, plain)
    runtime_of(model).adapt_experts({1: adapt})
    tiny.assert_same(model, wanted)


def test_a_step_on_whole_layers_outlives_a_resize(roomy, steady, monkeypatch):
    """Nobody tracks such a step, so the slots that it reads must stay as they are."""
    monkeypatch.setattr(runtime_module, "LARGE_EXPERT", math.inf)  # Nothing is submitted early.
    least = ModelSpec(roomy, Options("1GB", context=256)).ledger().smallest_budget
    model, _ = tiny.load(roomy, "2GB", context=256, one_graph="off")
    runtime, ids = runtime_of(model), tiny.tokens(1)
    lazy = model(ids)
    assert runtime.all_resident
    runtime.set_budget(least + 80 * 10**6)
    runtime.apply_budget()
    assert not runtime.all_resident and mx.array_equal(lazy, tiny.resident(roomy)(ids))
