"""Counting, reading once, and staying usable when things break."""

import gc
import io
import random
import shutil
import sys
import threading
import time
from collections import deque

import mlx.core as mx
import numpy as np
import pytest
import tiny
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager.runtime import layer, pager
from mlx_expert_pager.runtime.lookahead import Lookahead
from mlx_expert_pager.runtime.trial import Trial
from mlx_expert_pager.storage.queue import AHEAD, BACKGROUND, DEMAND, Read, ReadQueue
from mlx_expert_pager.storage.traffic import Traffic
from shard_tools import reading

EXPERT = 6912


def test_a_load_reads_no_expert(stock, monkeypatch):
    lengths, read = [], reading.read_fully
    monkeypatch.setattr(reading, "read_fully", lambda *args: lengths.append(args[3]) or read(*args))
    model, _ = mep.load(stock, resident=0.5)
    assert sum(lengths) == model._mep.plan.trunk


def test_prefill_reads_each_expert_once_however_few_slots(sharded):
    model, _ = mep.load(sharded, resident=1 / 16)
    model._mep.record_routing()
    mx.eval(model(tiny.tokens(200)))
    needed = sum(len(set(ids[0].ravel().tolist())) for ids in model._mep.routing)
    stats = mep.stats(model)
    assert (stats.misses, stats.bytes_read) == (needed, needed * EXPERT)
    assert stats.hits + stats.misses == 200 * 4 * 2


def test_what_lookahead_reads_is_not_a_hit(sharded):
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
    model, _ = mep.load(sharded, resident=resident)
    tiny.assert_same(model, reference)
    calls, evaluate = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *args: calls.append(evaluate(*args)))
    model(tiny.tokens(1))
    assert len(calls) == waits


def test_an_unplugged_drive_is_an_error_and_can_come_back(sharded, reference, tmp_path):
    drive = shutil.copytree(sharded, tmp_path / "drive")
    model, _ = mep.load(drive, resident=0.25)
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


@pytest.mark.parametrize("threaded", [False, True])
def test_ctrl_c_on_any_line_leaves_the_pager_usable(threaded, sharded, reference, monkeypatch):
    if threaded:
        monkeypatch.setattr(pager, "INLINE_BYTES", 0)
        monkeypatch.setattr(pager, "PART_BYTES", 1024)
        monkeypatch.setattr(layer, "SPLIT_BYTES", 0)
    model, _ = mep.load(sharded, resident=0.125, lookahead="on")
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
        for pool in model._mep.pager.pools:
            pool.table.check()
    assert interrupted > 30


def test_demand_goes_first_and_the_background_last():
    queue, order, gate, running = ReadQueue(1), [], threading.Event(), threading.Event()
    queue.submit(Read(lambda: (running.set(), gate.wait()), DEMAND))
    running.wait()
    done = threading.Semaphore(0)
    for priority in (BACKGROUND, AHEAD, DEMAND):
        queue.submit(Read(lambda p=priority: (order.append(p), done.release()), priority))
    gate.set()
    assert all(done.acquire(timeout=30) for _ in range(3))
    queue.close()
    assert order == [DEMAND, AHEAD, BACKGROUND]


def stretch(traffic, clock, sizes, seconds):
    for size in sizes:
        traffic.enter(size)
    clock[0] += seconds
    for _ in sizes:
        traffic.leave()


def test_traffic_tells_a_disk_that_gains_from_overlap_and_follows_a_change():
    clock = [0.0]
    traffic = Traffic(lambda: clock[0])
    for three_at_once, parallel in ((1.2, True), (2.9, False), (1.2, True)):
        for _ in range(10):
            stretch(traffic, clock, [100], 1)
            stretch(traffic, clock, [100] * 3, three_at_once)
            stretch(traffic, clock, [0], 0.01)  # Read in parts.
            stretch(traffic, clock, [100, 0], 0.01)
        stretch(traffic, clock, [100], 60)  # One stall decides nothing.
        assert traffic.parallel is parallel


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("inline", [False, True])
def test_guesses_wait_for_a_saturated_disk_and_demands_do_not(parallel, inline):
    queue, gate, running = ReadQueue(4), threading.Event(), threading.Event()
    queue.traffic.parallel = parallel
    slow = Read(lambda: (running.set(), gate.wait()), DEMAND)
    threading.Thread(target=queue.wait if inline else queue.submit, args=(slow,)).start()
    running.wait()
    guess, demand = Read(int, AHEAD), Read(int, DEMAND)
    queue.submit(guess)
    queue.submit(demand)
    try:
        wait_until(lambda: demand.finished and queue.traffic.running == 1)
        if parallel:
            wait_until(lambda: guess.finished)
        assert guess.started == parallel
    finally:
        gate.set()
    wait_until(lambda: guess.finished)
    queue.close()


def test_a_guess_that_is_called_off_costs_no_expert_its_slot(sharded, reference):
    model, _ = mep.load(sharded, resident=0.25, lookahead="off")
    mx.eval(tiny.steps(model))
    paging = model._mep.pager
    (pool,), read = paging.pools, paging.store.bytes_read
    held = dict(pool.table.slot_of)
    paging.queue.traffic.parallel = False
    paging.queue.traffic.enter(0)
    assert paging.prefetch([key for key in range(64) if key not in held][:3], AHEAD) == 3
    assert paging.survey(pool, list(held), len(held)) == []
    paging.queue.traffic.leave()
    assert (pool.table.slot_of, paging.store.bytes_read) == (held, read)
    tiny.assert_same(model, reference)


def test_a_cpu_computes_experts_in_the_order_they_arrive(sharded, monkeypatch):
    monkeypatch.setattr(layer, "SPLIT_BYTES", 0)
    model, _ = mep.load(sharded, resident=0.25)
    first, (pool,) = model._mep.layers[0], model._mep.pager.pools
    slots = pool.table.claim([0, 1, 2, 3], model._mep.pager.policy.worth)
    pool.reads = {slot: Read(int, DEMAND) for slot in slots}
    pool.reads[slots[1]].began, pool.reads[slots[2]].began = 2.0, 1.0
    pool.reads[slots[3]].run()
    claimed = deque(range(4))
    assert [first._next_wave(pool, claimed) for _ in range(4)] == [[3], [2], [1], [0]]


def test_guesses_are_read_likeliest_first(sharded, monkeypatch):
    paging, asked = mep.load(sharded, resident=0.25)[0]._mep.pager, []
    monkeypatch.setattr(paging, "prefetch", lambda keys, _: asked.append(keys))
    choices = mx.array([[[3, 9, 5]]]), mx.array([[[0.2, 0.1, 0.7]]])
    scores = mx.zeros((1, 1, 16)).at[..., choices[0][0, 0]].add(choices[1])
    for output in (choices, scores):
        lookahead = Lookahead(paging, [None, lambda x, output=output: output], "on")
        lookahead.act(0, np.asarray(lookahead.guess(0, mx.ones((1, 1, 64)), 3)), 3)
    assert asked == [[16 + 5, 16 + 3, 16 + 9]] * 2


def test_a_decode_step_numbers_no_rows_and_builds_its_experts_once(sharded, monkeypatch):
    model, _ = mep.load(sharded, resident=0.5)
    experts, x = model.layers[0].mlp.switch_mlp, mx.ones((1, 1, 64), mx.bfloat16)
    ids, graph = mx.array([[[1, 2]]], mx.uint32), io.StringIO()
    experts(x, ids)
    monkeypatch.setattr(mx, "gather_qmm", None)
    monkeypatch.setattr(model._mep.pager, "lazy", True)
    mx.export_to_dot(graph, experts(x, ids))
    assert graph.getvalue().count("GatherQMM") == 3 and "Arange" not in graph.getvalue()


@pytest.mark.parametrize("cheaper", [True, False])
def test_a_trial_settles_on_the_cheaper(cheaper):
    trial, right = Trial("auto", samples=4, rest=50), 0
    for _ in range(1000):
        right += trial.on == cheaper
        trial.record(1.0 if trial.on == cheaper else 1.2)
    assert right > 970


def test_dropping_a_model_stops_its_threads(sharded):
    before = set(threading.enumerate())
    model, _ = mep.load(sharded, resident=0.25)
    started = {t for t in set(threading.enumerate()) - before if t.name.startswith("mep")}
    del model
    gc.collect()
    assert started and not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize("damaged", [False, True])
def test_prefetching_comes_to_an_end(damaged, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "model")
    model, _ = mep.load(folder, resident=1 / 16, task="mine")
    mx.eval(tiny.steps(model, 0, 2))
    if damaged:
        shutil.rmtree(folder / "experts")
    runtime = model._mep
    runtime.pager.policy.set_profiles({"mine": np.random.default_rng(0).random((4, 16))})
    rounds = [runtime.prefetcher._round(idle=True) and not time.sleep(0.01) for _ in range(60)]
    assert rounds[0] and not any(rounds[-10:])


def test_a_resize_that_breaks_off_is_finished_later(sharded, reference, monkeypatch):
    model, _ = mep.load(sharded, resident=0.5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pager, "memory_class", lambda: 1 / 0)
        model._mep.pager.resize(model._mep.pager.pools[0], 8)
    tiny.assert_same(model, reference)
