"""Paging from a hub on loopback."""

import json
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import fake_hub
import mlx.core as mx
import pytest
import tiny
from huggingface_hub import constants, hf_hub_download
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.storage.fetched import FetchedStore, disk_cost
from shard_tools.files import checksum, folder_size
from shard_tools.sources import hub_api
from shard_tools.sources.hub_client import Quota

EXPERT = tiny.EXPERT
PROMPT = [5, 6, 7]


def entries(home):
    return list((home / "cache" / "fetched" / "v1").glob("?" * 32))


@pytest.mark.parametrize("form", ["stock", "sharded"])
def test_only_what_is_used_is_fetched_and_then_kept(form, request, hub, reference, monkeypatch):
    name = hub.add("org/model", request.getfixturevalue(form), private=True)
    model, _ = tiny.load(name, resident=0.25, on_demand=True)
    assert mep.stats(model).bytes_fetched == 0
    wanted = tiny.greedy(reference, PROMPT, 3)
    assert tiny.greedy(model, PROMPT, 3) == wanted
    assert 0 < mep.stats(model).bytes_fetched < 64 * EXPERT

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    before = hub.requests.total()
    again, _ = tiny.load(name, resident=0.25)
    assert tiny.greedy(again, PROMPT, 3) == wanted
    assert hub.requests.total() == before
    with pytest.raises(mep.PagerError, match="HF_HUB_OFFLINE"):
        tiny.steps(again)


def test_a_stock_repository_is_resolved_once_for_each_file(hub, stock, reference):
    name = hub.add("org/model", stock)
    tiny.assert_same(tiny.load(name, resident=0.25, on_demand=True)[0], reference)
    # Three weight files, and three small ones that the hub serves itself.
    assert hub.requests["resolve"] == 3 + 2 * 3
    assert hub.requests["download"] > 100


def test_the_rest_arrives_in_the_background(hub, sharded, reference, caplog):
    model, _ = tiny.load(hub.add("org/model", sharded), resident=0.25)
    assert "in the background" in caplog.text
    wait_until(lambda: (runtime_of(model).expert_map() == 2).all())
    before = mep.stats(model).bytes_fetched
    tiny.assert_same(model, reference)
    assert mep.stats(model).bytes_fetched == before


def test_the_background_leaves_half_the_quota(hub, sharded):
    hub.quota = 60
    model, _ = mep.load(hub.add("org/model", sharded), resident=0.25)
    wait_until(lambda: mep.stats(model).bytes_fetched > 3 * EXPERT)
    time.sleep(0.5)
    assert hub.requests["resolve"] <= 30


def test_the_quota_window():
    quota = Quota()
    assert [quota.delay(500) > 0 for _ in range(4)] == [False, False, False, True]


def test_the_hf_cache_is_used_where_it_lies(hub, stock, reference, home):
    name = hub.add("org/model", stock)
    for file in hub.repos[name].files:
        hf_hub_download(name, file)
    hub.fault = lambda kind: "drop"
    tiny.assert_same(tiny.load(name, resident=0.25, disk_budget="1MB")[0], reference)
    assert not entries(home)


def test_a_new_commit_neither_disturbs_a_run_nor_refetches(hub, stock, reference):
    name = hub.add("org/model", stock)
    repo, pinned = hub.repos[name], hub.repos[name].files
    model, _ = tiny.load(f"https://huggingface.co/{name}/tree/main", resident=0.25, on_demand=True)
    repo.commit({})
    hub.epoch += 1
    tiny.assert_same(model, reference)
    repo.commit({**pinned, "README.md": b"new"})
    again, _ = tiny.load(name, resident=0.25, on_demand=True)
    tiny.assert_same(again, reference)
    assert mep.stats(again).bytes_fetched == 0


def test_a_thousand_faults_give_no_wrong_token_and_no_bad_file(
    hub, sharded, reference, home, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    # The hub's own client sleeps for seconds before it asks for a listing again.
    brisk = vars(time) | {"sleep": lambda seconds: time.sleep(seconds / 1000)}
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**brisk))
    name, dice = hub.add("org/model", sharded), random.Random(0)
    weights = [0.1 if fault in ("402", "stall") else 1 for fault in fake_hub.FAULTS]
    hub.fault = lambda kind: (
        dice.choices(fake_hub.FAULTS, weights)[0] if dice.random() < 0.4 else None
    )
    wanted, answered = tiny.greedy(reference, PROMPT, 6), 0
    manifest = json.loads((sharded / "mep.json").read_text())
    sound = {e["checksum"] for layer in manifest["layers"] for e in layer["experts"]}
    sound.update(manifest["trunk"]["checksums"])
    while hub.injected.total() - hub.injected[None] < 1000:
        shutil.rmtree(home / "cache", ignore_errors=True)
        try:
            model, _ = tiny.load(name, resident=0.25, on_demand=True)
        except mep.PagerError:
            continue
        for _ in range(20):
            try:
                assert tiny.greedy(model, PROMPT, 6) == wanted
                answered += 1
                break
            except mep.PagerError:
                continue
        runtime_of(model).close()
        assert {checksum([file.read_bytes()[:-16]]) for file in entries(home)} <= sound
    assert answered >= 3 and all(hub.injected[fault] for fault in fake_hub.FAULTS)


def test_a_stock_repository_through_faults_that_can_be_seen(hub, stock, reference):
    name, dice = hub.add("org/model", stock), random.Random(1)
    model, _ = tiny.load(name, resident=0.25, on_demand=True)
    faults = ["429", "500", "drop", "no-range", "other-range", "expired"]
    hub.fault = lambda kind: dice.choice(faults) if dice.random() < 0.05 else None
    tiny.assert_same(model, reference)


def test_a_conversation_survives_losing_the_hub(core, hub, hybrid):
    with mep.Session(hybrid, resident=0.25) as local:
        wanted = local.chat("hello", max_tokens=8).tokens
    with mep.Session(hub.add("org/model", hybrid), resident=0.25, on_demand=True) as session:
        left = iter(range(100))
        hub.fault = lambda kind: "503" if next(left, None) is None else None
        with pytest.raises(mep.PagerError, match=r"Can't fetch .* 503"):
            session.chat("hello", max_tokens=8)
        hub.fault = lambda kind: None
        assert session.chat("hello", max_tokens=8).tokens == wanted


def test_a_rate_limit_is_announced_and_can_be_cancelled(core, hub, sharded, monkeypatch, caplog):
    with mep.Session(hub.add("org/model", sharded), resident=0.25, on_demand=True) as session:
        monkeypatch.setattr(hub_api, "retry_after", lambda _: 200)
        hub.fault = lambda kind: "429"
        stream = session.stream("hello")
        wait_until(lambda: "rate limit" in caplog.text)
        stream.cancel()
        assert stream.result().finish_reason == "cancelled"
        hub.fault = lambda kind: None
        assert len(session.chat("hello", max_tokens=2).tokens) == 2


def test_a_damaged_entry_is_fetched_again(hub, sharded, reference, home, cli):
    name = hub.add("org/model", sharded)
    assert "64 of 64" in cli("pull", name).stdout
    for file in entries(home):
        file.write_bytes(b"\1" * file.stat().st_size)
    (home / "cache" / "fetched" / "v1" / "index.db").write_bytes(b"junk" * 100)
    tiny.assert_same(tiny.load(name, resident=0.25, on_demand=True)[0], reference)


DISK = 300_000 * (tiny.WIDTH // 64) ** 2  # The trunk and most of the experts.


def test_pull_takes_a_tasks_experts_as_far_as_the_disk_budget_goes(hub, sharded, home, cli):
    name = hub.add("org/model", sharded)
    cli("pull", name, "--disk-budget", "50kB", fails="at least --disk-budget")
    assert (
        "no profile for code"
        in cli("pull", name, "--task", "code", "--disk-budget", f"{DISK}B").stderr
    )
    cli("cache", "remove", name)
    assert not entries(home)
    cli("calibrate", sharded, "--task", "code", "--per-task", 1, "--max-tokens", 2)
    cli("pull", name, "--task", "code", "--disk-budget", f"{DISK}B")
    assert DISK * 2 / 3 < folder_size(home / "cache" / "fetched") <= DISK
    runtime = runtime_of(model := mep.load(name, resident=0.25, on_demand=True)[0])
    here, rates = runtime.expert_map() < 3, runtime.learner.profile.popularity("code")
    assert rates[here].min() >= rates[~here].max() and model


def test_plan_reads_headers_only(hub, roomy, cli):
    plan = json.loads(
        cli("plan", hub.add("org/model", roomy), "--json", "--read-rate", "1GB").stdout
    )
    assert plan["download_bytes"] == plan["trunk_bytes"] + plan["expert_bytes"]
    cli("run", "org/model", "hi", "--budget", "100MB", fails="smallest that would do")
    assert hub.sent < 100_000


def test_what_the_hub_refuses(hub, stock, cli, monkeypatch):
    hub.add("org/model", stock, private=True)
    cli("run", "org/absent", "hi", fails="Check the name")
    cli("run", "org/model", "hi", "--revision", "nope", fails="no revision 'nope'")
    monkeypatch.delenv("HF_TOKEN")
    cli("run", "org/model", "hi", fails="hf auth login")


def test_the_store_evicts_the_least_recently_used():
    store = FetchedStore(budget=65536 + 4 * disk_cost(100))
    data = [memoryview(bytearray(100))]
    store.write("t" * 32, data, "m", keep=True)
    for name in "abc":
        store.write(name * 32, data, "m")
    assert store.read("a" * 32, data, check=True)
    store.write("d" * 32, data, "m")
    assert [name for name in "tabcd" if store.has(name * 32)] == list("tacd")


def test_what_the_core_reads_counts_as_used(core, hub, sharded, home, cli):
    cli("pull", name := hub.add("org/model", sharded))
    model, _ = mep.load(name, resident=0.5, lookahead="off", learn=False)
    began = time.time()
    tiny.greedy(model, [5], 1)
    read = mep.stats(model).bytes_read // EXPERT
    runtime_of(model).close()
    with closing(sqlite3.connect(home / "cache" / "fetched" / "v1" / "index.db")) as index:
        query = "select count(*) from entries where used > ? and not keep"
        assert 0 < index.execute(query, [began]).fetchone()[0] == read < 64


def test_a_guess_at_an_expert_on_the_hub_evicts_nothing(core, hub, sharded):
    name = hub.add("org/model", sharded)
    model, _ = mep.load(name, resident=0.5, lookahead="on", on_demand=True)
    mx.eval(model(tiny.tokens(1)))
    assert (mep.stats(model).prefetched, mep.stats(model).bytes_fetched) == (0, 8 * EXPERT)


CHURN = """
import sys, mlx_expert_pager as mep
with mep.Session("org/model", resident=0.125, disk_budget=int(sys.argv[1])) as session:
    while True:
        print(session.chat([{"role": "user", "content": "hi"}], max_tokens=3).tokens, flush=True)
"""


def test_two_processes_share_a_store_and_either_can_be_killed(hub, sharded, home):
    hub.add("org/model", sharded)
    with mep.Session(sharded, resident=1) as local:
        wanted = f"{local.chat('hi', max_tokens=3).tokens}\n"
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            sizes.append(folder_size(home / "cache" / "fetched"))

    def start():
        return subprocess.Popen(
            [sys.executable, "-c", CHURN, str(DISK)], stdout=subprocess.PIPE, text=True
        )

    threading.Thread(target=watch, daemon=True).start()
    pair = [start(), start()]
    try:
        for victim in (0, 1):
            assert [process.stdout.readline() for process in pair] == [wanted] * 2
            pair[victim].kill()
            pair[victim].wait()
            assert [pair[1 - victim].stdout.readline() for _ in range(3)] == [wanted] * 3
            pair[victim] = start()
    finally:
        done.set()
        for process in pair:
            process.kill()
    assert DISK * 2 / 3 < max(sizes) <= DISK
