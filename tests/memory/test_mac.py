"""The budget on modelled Macs, and the small macOS paths against stand-ins. None ran on a Mac."""

import fcntl
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import mac
import mlx.core as mx
import pytest
import tiny
from mac import GIB, Chat, Mac
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager import backends
from mlx_expert_pager.backends import CpuBackend, metal, stand_ins
from mlx_expert_pager.measure import disk, memory_checks
from mlx_expert_pager.memory import governor
from mlx_expert_pager.memory.costs import Costs
from mlx_expert_pager.memory.lending import Chunk
from mlx_expert_pager.memory.limits import MlxLimits
from mlx_expert_pager.memory.system import Pressure, System
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from mlx_expert_pager.paging.observer import Observer
from shard_tools import files, power
from shard_tools.sources import local_files

MACS = [(8, "8GB"), (8, "auto"), (16, "8GB"), (16, "16GB")]


@pytest.fixture(scope="module")
def qwen():
    return mac.true_shape()


def converse(chat, minutes):
    dice = chat.mac.dice
    while chat.mac.time < 60 * minutes:
        chat.turn(dice.choice([20, 60, 200, 900]), dice.randrange(50, 500))
        chat.wait(dice.randrange(5, 40))
        yield


def most_in_ten_minutes(chat):
    times = [time for time, _ in chat.resizes]
    return max((sum(start <= t < start + 600 for t in times) for start in times), default=0)


@pytest.mark.parametrize(("ram", "budget"), MACS)
@pytest.mark.parametrize("seed", range(5))
def test_a_first_chat_resizes_once_at_most(ram, budget, seed, qwen):
    chat = Chat(Mac(ram, seed), qwen, budget)
    while chat.tokens < 1000:
        chat.turn(30, min(170, 1000 - chat.tokens))
        chat.wait(10)
    assert len(chat.resizes) <= 1 and chat.mac.peak <= chat.ledger.plan.budget


@pytest.mark.parametrize(("ram", "budget"), MACS)
@pytest.mark.parametrize("seed", range(5))
def test_a_long_chat_under_pressure_that_follows_our_size(ram, budget, seed, qwen):
    chat = Chat(system := Mac(ram, seed), qwen, budget)
    # Other programs leave us on the edge of a warning: a cut ends it, and regrowth brings it back.
    system.others = int(0.9 * system.total) - system.footprint()
    shares = [sum(chat.slots) / chat.first_slots for _ in converse(chat, 60)]
    assert system.peak <= chat.ledger.plan.budget
    assert 0 < most_in_ten_minutes(chat) < 10 and min(shares) >= 0.5


@pytest.mark.parametrize(("ram", "budget"), MACS)
def test_slots_come_back_only_once_a_loan_has_left_the_footprint(ram, budget, qwen):
    """Half of these prompts borrow, and each loan may resize a pool twice."""
    chat = Chat(system := Mac(ram, others=0), qwen, budget, borrows=True)
    shares = [sum(chat.slots) / chat.first_slots for _ in converse(chat, 15)]
    assert system.peak <= chat.ledger.plan.budget
    assert 0 < len(chat.resizes) < 2 * len(shares) and min(shares) > 0.75


@pytest.mark.parametrize(("ram", "budget"), MACS)
def test_a_steady_warning_leaves_most_slots(ram, budget, qwen):
    chat = Chat(system := Mac(ram), qwen, budget)
    system.forced = Pressure.WARNING
    shares = [sum(chat.slots) / chat.first_slots for _ in converse(chat, 30)]
    assert 0.5 <= min(shares) <= max(shares) < 0.9 and most_in_ten_minutes(chat) < 10
    assert system.peak <= chat.ledger.plan.budget


def test_critical_pressure_cuts_deeper_and_regrowth_backs_off(qwen):
    chat = Chat(system := Mac(16), qwen, "8GB")

    def seconds_until_regrowth():
        system.forced = Pressure.CRITICAL
        chat.wait(30)
        system.forced, low, began = Pressure.NORMAL, sum(chat.slots), system.time
        assert low < 0.3 * chat.first_slots
        while sum(chat.slots) == low:
            chat.wait(1)
        return system.time - began

    assert 1.9 * seconds_until_regrowth() < seconds_until_regrowth()
    chat.wait(3 * 3600)
    assert sum(chat.slots) > 0.9 * chat.first_slots and system.peak <= 8e9


def test_one_large_sample_is_not_believed_and_lasting_growth_is(qwen):
    chat = Chat(system := Mac(16), qwen, "8GB")
    chat.wait(5)
    system.process += GIB
    chat.wait(1)
    system.process -= GIB
    chat.wait(5)
    assert not chat.resizes
    system.process += GIB
    chat.wait(8)
    assert system.footprint() <= 8e9


def test_a_small_mac_keeps_room_for_its_system(qwen, caplog):
    small, large = (Chat(Mac(ram), qwen, "8GB").ledger.plan.budget for ram in (8, 16))
    assert 5e9 <= small <= 8 * GIB - 3e9 and large == 8e9
    assert "lowered to the 5.09 GB that this Mac can spare" in caplog.text


def test_each_backend_is_charged_for_what_it_uses(qwen):
    plan = Chat(Mac(16), qwen, "8GB").ledger.plan
    scanning = replace(plan.shape, gated_delta=False)
    fused, scanned = (replace(plan.costs, shape=s).work(512, 512) for s in (plan.shape, scanning))
    assert scanned - fused > 512 * 500_000 and plan.chunk >= 256
    unrolled = Costs(plan.shape, CpuBackend(), plan.costs.layouts)
    assert unrolled.work(512, 512) > fused / 2


@pytest.mark.parametrize(("name", "fused"), [("qwen3-30b-a3b", True), ("qwen3.6-35b-a3b", False)])
def test_scores_are_charged_only_where_metal_computes_them(name, fused, qwen):
    """Its fused kernel takes heads of 128, and not of 256."""
    costs = Chat(
        Mac(16), mac.true_shape(mac.SHAPES[name]) if fused else qwen, "8GB"
    ).ledger.plan.costs
    scores = 256 * 8000 * costs.shape.heads * costs.shape.itemsize
    assert (costs.work(256, 8256) - costs.work(256, 256) < scores) == fused


@pytest.mark.parametrize(("ram", "budget", "share"), [(8, "5GB", 0.165), (16, "8GB", 0.33)])
def test_the_slots_get_what_decoding_does_not_need(ram, budget, share, qwen):
    chat = Chat(Mac(ram), qwen, budget)
    assert chat.ledger.plan.fraction(chat.slots) >= share


@pytest.mark.skipif(not tiny.ON_CPU, reason="the figures are the CPU's")
@pytest.mark.parametrize(("budget", "share"), [("4GB", 0.12), ("5GB", 0.18), ("8GB", 0.345)])
def test_the_slots_get_as_much_on_the_cpu(budget, share, qwen, monkeypatch):
    system = System(backends.choose(threads=2))
    monkeypatch.setattr(system, "footprint", lambda: mac.INTERPRETER)
    monkeypatch.setattr(system, "ram", lambda: (16 * GIB, 16 * GIB))
    ledger = mac.ledger(system, qwen, Options(budget))
    assert ledger.plan.fraction(ledger.slots()) >= share


@pytest.mark.parametrize(("tokens", "longest"), [(700, 256), (7900, 512)])
def test_chunks_are_joined_only_where_that_is_worth_the_slots(tokens, longest, qwen):
    ledger = Chat(Mac(16), qwen, "8GB").ledger
    ledger.hold_kv(ledger.plan.conversation(tokens))
    loan = ledger.lend(0, list(map(Chunk, ledger.plan.chunks(0, tokens))))
    assert loan.tokens == tokens and max(chunk.tokens for chunk in loan.chunks) == longest


@pytest.mark.parametrize("last", [[], [Chunk(1, has_logits=True)]])
def test_a_prompt_that_is_joined_into_one_chunk_still_gets_its_loan(last, qwen):
    loan = Chat(Mac(16), qwen, "8GB").ledger.lend(0, [Chunk(16)] * 8 + last)
    assert loan.chunks == [Chunk(128), *last]


def test_a_prompt_that_needs_two_loans_anyway_takes_longer_chunks(qwen):
    ledger = mac.ledger(Mac(16), qwen, Options("8GB", context=20_480))
    ledger.hold_kv(ledger.plan.conversation(20_000))
    loan = ledger.lend(0, list(map(Chunk, ledger.plan.chunks(0, 20_000))))
    assert 10_000 < loan.tokens < 20_000 and loan.chunks[0].tokens == 512


@pytest.mark.parametrize("name", ["replies", "batch", "scores"])
def test_a_charge_for_arrays_hides_no_growth_of_the_process(name, qwen):
    ledger = mac.ledger(Mac(16), qwen, Options("8GB"))
    ledger.measured(10**9)
    room = ledger.room()
    ledger.charge(name, 200 * mac.MB)
    ledger.measured(10**9)
    assert ledger.room() <= room - 190 * mac.MB


def test_slots_that_a_short_prompt_borrowed_come_back_without_churn(qwen):
    chat, returns = Chat(Mac(16), qwen, "8GB"), []
    for _ in range(20):
        for nbytes in (300 * mac.MB, 0):
            chat.ledger.charge("loan", nbytes)
            chat.wait(15)
        returns.append(sum(chat.slots) > 0.955 * chat.first_slots)
    assert returns[0] and most_in_ten_minutes(chat) < 10


def test_the_process_is_measured_after_a_kernel_has_run(stock, steady, monkeypatch):
    def interpreter():
        return ModelSpec(stock, Options(kernels="mlx")).ledger().statement()["interpreter"]

    before, backend = interpreter(), type(backends.choose("mlx"))
    monkeypatch.setattr(backend, "warm_up", lambda _: setattr(steady, "used", steady.used + 7))
    assert interpreter() == before + 7


@pytest.mark.parametrize(
    ("version", "switch", "wired"),
    [("15.1", "", False), ("15.1", "0", False), ("15.1", "1", True), ("14.6", "1", False)],
)
def test_weights_are_wired_only_on_request(version, switch, wired, stock, monkeypatch, caplog):
    """Even under mlx-lm's loops, which raise the limit as far as it goes."""
    limits = [7]
    metal._can_wire.cache_clear()
    monkeypatch.setenv("MEP_WIRE", switch)
    monkeypatch.setattr(metal.platform, "mac_ver", lambda: (version, "", ""))
    monkeypatch.setattr(mx, "set_wired_limit", lambda nbytes: limits.append(nbytes) or limits[-2])
    monkeypatch.setattr(type(backends.choose()), "may_wire", mac.Metal(8 * GIB).may_wire)
    runtime = runtime_of(model := mep.load(stock)[0])
    weights = runtime.statement()["trunk"] + runtime.statement()["slots"]
    assert max(limits[1:]) == limits[-1] == weights * wired
    mx.set_wired_limit(5 * GIB)
    model(tiny.tokens(1))
    assert limits[-1] == weights * wired
    runtime.close()
    assert limits[-1] == 7 and ("macOS 14 can't wire" in caplog.text) == (version == "14.6")


def test_a_pool_has_left_the_gpu_before_the_next_is_made(stock, monkeypatch):
    """Metal holds the inputs of a command buffer until that has retired."""
    model, _ = mep.load(stock, resident=0.5)
    pager = runtime_of(model)._pager
    in_flight = list(pager._pools[0]._memory.arrays.values())
    nbytes, before, freed = sum(a.nbytes for a in in_flight), mx.get_active_memory(), []
    monkeypatch.setattr(mx, "synchronize", lambda *_: in_flight.clear())
    pager.resize(0, pager.slots[0], lambda: freed.append(before - mx.get_active_memory()))
    assert freed[0] >= nbytes


def test_a_mac_is_told_not_to_cache_and_shards_are_aligned_for_it(sharded, monkeypatch):
    """It reads straight into a slot only from an aligned offset, which stock files may lack."""
    calls = []
    monkeypatch.setattr(local_files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "fcntl", lambda _, *switch: calls.append(switch))
    local_files.no_cache(0)
    assert calls == [(48, 1), (45, 0)]
    headers = [path.read_bytes()[:8] for path in sharded.rglob("*.safetensors")]
    assert {(8 + int.from_bytes(header, "little")) % 16384 for header in headers} == {0}


@pytest.mark.parametrize(("chip", "rows"), [("g13g", 32), ("g16s", 32), ("g17g", 64)])
def test_tiles_are_tall_enough_for_each_chips_tiled_kernel(chip, rows, monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": f"applegpu_{chip}"})
    assert backends.MetalBackend().tile_rows == rows


def test_mlx_may_keep_all_that_a_step_frees(qwen):
    ledger = Chat(Mac(16), qwen, "8GB").ledger
    state = ledger.plan.shape.state_bytes
    (ours := MlxLimits(ledger)).follow(ledger.slots())
    mx.set_cache_limit(limit := mx.set_cache_limit(0))
    ours.release()
    parts = ledger.statement()
    assert 64e6 < state < 0.8 * limit and limit <= parts["buffers"] + parts["prefill"]


def test_a_function_that_mlx_lm_renames_stops_no_backend(monkeypatch):
    monkeypatch.setattr(stand_ins, "_owner", (looked_up := []).append)
    assert mac.Metal(8 * GIB).run(len, "ab") == 2 and not looked_up
    assert stand_ins.run(SimpleNamespace(gated_delta=None), len, "ab") == 2
    assert looked_up == ["mlx_lm.models.gated_delta"]


def test_prefill_waits_for_each_layer_even_if_all_are_whole(stock, monkeypatch):
    model, _ = mep.load(stock, resident=1)
    mx.eval(model(tiny.tokens(1)))
    waits, evaluate = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *args: waits.append(evaluate(*args)))
    model(tiny.tokens(9))
    assert len(waits) >= 4


def test_running_out_of_memory_is_one_message_and_the_chat_goes_on(stock, qwen):
    class Failing(Observer):
        def routed(self, layer, ids):
            Mac(8).allocate(8 * GIB)

    with mep.Session(stock, resident=0.5) as session:
        session.runtime.observe(failing := Failing())
        with pytest.raises(mep.BudgetError, match="use a lower --budget"):
            session.chat("Hi", max_tokens=2)
        session.runtime.stop_observing(failing)
        assert len(session.chat("Hi", max_tokens=2).tokens) == 2


def test_the_thread_that_watches_memory_survives_an_error(stock, steady, monkeypatch, caplog):
    calls = []
    monkeypatch.setattr(governor, "CHECK_SECONDS", 0)
    model, _ = mep.load(stock)
    monkeypatch.setattr(steady, "pressure", lambda _: calls.append(1) or Mac(8).allocate(8 * GIB))
    wait_until(lambda: len(calls) > 1)
    assert caplog.text.count("use a lower --budget") == 1 and model


def test_what_cannot_be_made_again_is_flushed_past_the_drives_cache(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, command: calls.append(command))
    with files.atomic(tmp_path / "shard", durable=False):
        pass
    files.write_bytes(tmp_path / "profile", b"")
    assert calls == [51]


def test_a_mac_stays_awake_while_it_downloads(hub, sharded, cli, tmp_path, monkeypatch):
    started = []

    def start(command):
        started.append((command, process := subprocess.Popen(["sleep", "600"])))
        return process

    monkeypatch.setattr(power, "sys", type("Darwin", (), {"platform": "darwin"}))
    monkeypatch.setattr(power, "subprocess", type("Commands", (), {"Popen": start}))
    cli("pull", hub.add("org/model", sharded))
    assert started[0][0] == ["caffeinate", "-i", "-w", str(os.getpid())]
    assert all(process.poll() is not None for _, process in started)


@pytest.mark.skipif(sys.platform != "linux", reason="it watches Linux's way past the page cache")
def test_fetched_experts_bypass_the_page_cache_too(hub, sharded, cli, monkeypatch):
    cli("pull", name := hub.add("org/model", sharded))
    dropped = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *args: dropped.append(args[3]))
    monkeypatch.setenv("MEP_WRITER", "copied")  # So that Python does the reading.
    model, _ = mep.load(name, resident=0.5, bypass_cache=True, lookahead="off", one_graph="off")
    dropped.clear()
    mx.eval(model(tiny.tokens(1)))
    assert dropped.count(os.POSIX_FADV_DONTNEED) == mep.stats(model).misses > 0
    monkeypatch.setattr(disk, "sys", type("Darwin", (), {"platform": "darwin"}))
    assert not disk.evict([]), "a Mac's cache still serves what it holds"


def test_doctor_checks_what_the_model_assumes(cli, monkeypatch):
    lines = {line[5:17].strip(): line for line in cli("doctor").stdout.splitlines()}
    assert "left" in lines["footprint"] and "available" in lines["pressure"]
    assert "two resizes" in lines["budget"] and "no memory" in lines
    # A system that never lets go of freed memory is caught.
    system, readings = Mac(8), iter([0])
    monkeypatch.setattr(system, "footprint", lambda: next(readings, memory_checks.PROBE_BYTES))
    monkeypatch.setattr(system.backend, "warm_up", lambda: None)
    assert memory_checks.footprint(system)[0] is False


@pytest.mark.parametrize(
    ("version", "machine", "words"),
    [
        ("3 9", "arm64", "brew install python@3.13"),
        ("3 12", "x86_64", "Intel"),
        ("3 15", "arm64", "3.15"),
    ],
)
def test_an_unusable_python_is_named_with_the_way_out(version, machine, words, tmp_path):
    for name, text in {
        "python3": f"echo {version} Darwin {machine}",
        "uname": "echo Darwin",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    for tool in ("dirname", "find", "cksum", "sort", "cat", "rm"):
        (tmp_path / tool).symlink_to(subprocess.check_output(["which", tool], text=True).strip())
    (tmp_path / "clone/scripts").mkdir(parents=True)
    (tmp_path / "clone/mlx_expert_pager/native").mkdir(parents=True)
    (tmp_path / "clone/pyproject.toml").touch()
    (script := tmp_path / "clone/scripts/env").write_bytes((tiny.ROOT / "scripts/env").read_bytes())
    result = subprocess.run(
        ["/bin/sh", script, "true"], env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.returncode == 1 and words in result.stderr and "PYTHON=" in result.stderr
