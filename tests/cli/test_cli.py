import json
import math
import random
import signal
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pexpect
import psutil
import pytest
import tiny
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager import backends
from mlx_expert_pager.backends import CpuBackend
from mlx_expert_pager.cli import default_model
from mlx_expert_pager.measure import bench, forecast, shapes, tune
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import TUNABLE, Options
from mlx_expert_pager.placement import curve
from mlx_expert_pager.storage.tuning import save_tuning
from shard_tools.report import size
from shard_tools.sources.folder import SHORT_NAMES

MEP = [sys.executable, "-m", "mlx_expert_pager"]


def test_help_needs_no_mlx():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *MEP[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "shard" in result.stdout and "click" in imported and not imported & {"mlx", "mlx_lm"}


def test_run_under_macos_open_file_limit(roomy, tmp_path, cli):
    cli("shard", roomy, "-o", tmp_path / "out")
    command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *MEP, "run", tmp_path / "out", "hi"]
    reply = json.loads(subprocess.check_output([*command, "--max-tokens", "2", "--json"]))
    keys = "hits misses prefetched bytes_read bytes_fetched resident_fraction prompt_tokens"
    keys += " cached_tokens prefill_tps decode_tps peak_memory_bytes task text tokens"
    assert set(keys.split()) <= set(reply) and reply["prefetched"] == 1024


def test_chat_in_a_terminal(stock, monkeypatch):
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    monkeypatch.setenv("TERM", "xterm")
    args = [*MEP[1:], "chat", str(stock), "--resident", "0.25"]
    chat = pexpect.spawn(
        MEP[0],
        args,
        encoding="utf-8",
        timeout=120,
        dimensions=(40, 120),
        # A suite that runs in a shell's background would pass on its deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def say(line, answer):
        chat.expect(">>>")
        chat.send(line + "\r")
        chat.expect(answer)

    say("Hi", "aaa")
    chat.sendcontrol("z")
    wait_until(lambda: psutil.Process(chat.pid).status() == psutil.STATUS_STOPPED)
    chat.kill(signal.SIGCONT)
    chat.expect("aaa")
    chat.sendintr()
    chat.expect(r"tokens/s.*% from memory.*stopped")
    say("/stats", "peak memory")
    say("\x1b[A", "peak memory")
    say("/map", "on disk")
    say("/task poems", "Task: poems")
    say("/nope", "no command /nope")
    say("/reset", "forgotten")
    chat.expect(">>>")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_chat_from_a_pipe_keeps_its_cache_and_remembers_the_model(stock, tmp_path, cli):
    lines = f"Hi\n/etc/hosts is what?\n/save {tmp_path}/c\n/reset\n/load {tmp_path}/c\n/help\n"
    result = cli("chat", stock, "--max-tokens", 3, "--system", "Be brief.", stdin=lines)
    first, second = [line for line in result.stderr.splitlines() if "tokens/s" in line]
    assert "(0 reused)" in first and "(0 reused)" not in second
    assert "Resumed 5 messages" in result.stdout and "/reset" in result.stdout
    assert f"Using {stock}" in cli("chat", "--budget", "8GB", stdin="").stderr


def test_chat_offers_a_model_that_fits_and_says_its_size(hub, stock, roomy, cli, monkeypatch):
    hub.add(SHORT_NAMES[default_model.SMALL], stock)
    hub.add(SHORT_NAMES[default_model.LARGE], roomy)
    monkeypatch.setattr(backend := type(backends.choose("mlx")), "suits_large_models", False)
    result = cli("chat", stdin="", fails=f"mep chat {default_model.SMALL}")
    catalog = ModelSpec(stock, Options()).catalog
    assert f"download of {size(catalog.trunk_bytes + catalog.expert_bytes)}" in result.stderr
    assert hub.sent < 100_000
    monkeypatch.setattr(backend, "suits_large_models", True)
    cli("chat", "--budget", "8GB", stdin="", fails=f"mep chat {default_model.LARGE}")


def test_cache_lists_and_removes_but_spares_profiles(tmp_path, cli):
    cli(
        "run",
        tiny.make(tmp_path / "wide", bits=None),
        "hi",
        "--bits",
        4,
        "--resident",
        0.5,
        "--max-tokens",
        1,
    )

    def kinds():
        return [item["kind"] for item in json.loads(cli("cache", "--json").stdout)]

    assert kinds() == ["shards", "profile"]
    cli("cache", "remove", "other", fails="Nothing is stored")
    cli("cache", "remove", "wide")
    assert kinds() == ["profile"]
    cli("cache", "remove", "wide", "--profiles")
    assert kinds() == []


def test_doctor(cli, monkeypatch):
    assert "bit for bit" in cli("doctor").stdout
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "1" if "mlx-" in name else version(name))
    assert "overwrite each other" in cli("doctor", fails="MLX build").stdout


@pytest.mark.parametrize("form", ["tiny", "sharded"])
def test_bench_reports_consistent_figures(form, sharded, cli, monkeypatch):
    if not tiny.EXACT:  # See tiny.WIDTH.
        monkeypatch.setitem(shapes.SHAPES, "tiny", shapes.SMALL)
    args = (
        "--resident",
        0.25,
        "--prompt-tokens",
        8,
        "--tokens",
        8,
        "--warm-up",
        2,
        "--read-rate",
        "50MB",
    )
    r = json.loads(cli("bench", sharded if form == "sharded" else form, *args, "--json").stdout)
    assert sum(r["breakdown_seconds"].values()) == pytest.approx(1 / r["decode_tps"])
    assert r["speed_against_resident"] == pytest.approx(r["decode_tps"] / r["resident_decode_tps"])
    assert 0 < r["miss_rate"] < 1 and not r["page_cache_bypassed"]
    assert ("stand-in" in r["lookahead"]) == (form == "tiny")


def test_time_spent_in_other_contenders_turns_is_not_counted(reference, monkeypatch):
    clock, pauses = [0.0], []

    def steps(*_, max_tokens, **__):
        for token in range(max_tokens):
            # The step that ran ahead during a pause is over sooner.
            clock[0] += 0.25 if pauses and pauses[-1] == clock[0] else 1
            yield token

    def pause():
        clock[0] += 1000
        pauses.append(clock[0])

    monkeypatch.setattr(sys.modules["mlx_lm.generate"], "generate_step", steps)
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    timing = bench.generate(reference, [1], bench.Workload(1, 40, 5, pause=pause))
    assert (timing.token, timing.first_token, len(pauses)) == (1, 1, 3)


def test_a_forecast_counts_whole_layers(stock):
    spec = ModelSpec(stock, Options(resident=0.75, paged_share=0.5))
    outlook = forecast.outlook(spec.ledger(), math.inf, math.inf)
    # Two of the four layers are whole, and the others have half their experts.
    assert outlook["forecast_miss_rate"] == pytest.approx(curve.miss_rate(0.5, 1 / 8) / 2)
    assert outlook["forecast_tps"] == pytest.approx(1 / (2 * forecast.LAYER_WAIT))


def test_tune_keeps_gains_and_not_noise():
    dice = random.Random(0)

    def measure(settings):
        return dice.gauss(1, 0.02) * (0.8 if settings["readers"] == 4 else 1)

    trials = tune.candidates(Options(), CpuBackend())
    assert tune.search(measure, trials)[0] == TUNABLE | {"readers": 4}
    assert tune.search(lambda _: None, trials) == (TUNABLE, [])


def test_later_loads_use_what_was_tuned_unless_told_otherwise(stock):
    save_tuning(ModelSpec(stock, Options()).key, {"readers": 3})
    for asked, used in ((None, 3), (5, 5)):
        assert runtime_of(mep.load(stock, readers=asked)[0]).plan.options.readers == used


def least_budget(model, **options):
    """A GPU's driver alone takes more than these models do on the CPU."""
    return ModelSpec(model, Options(**options)).ledger().smallest_budget


@pytest.mark.parametrize("asked", ["below the usual", "a usual one", "between two", "a share"])
def test_plan_has_one_row_for_what_was_asked(asked, cli, stock, steady):
    least = least_budget(stock)
    usual = next(each * 10**9 for each in forecast.BUDGETS if each * 10**9 > least)
    budget = {"below the usual": least, "a usual one": usual, "between two": 5 * 10**9}.get(asked)
    flag, value = ("--budget", f"{budget}B") if budget else ("--resident", 0.5)
    label = size(budget) if budget else "none"
    lines = cli("plan", stock, flag, value, "--read-rate", "1GB").stdout.splitlines()
    rows = [line.strip() for line in lines if line.strip().startswith(label)]
    assert len(rows) == 1 and rows[0].startswith(f"{label} (asked)")


def test_plan_says_which_context_the_smallest_budget_is_for(cli, roomy, steady):
    arguments = (
        "plan",
        roomy,
        "--budget",
        f"{least_budget(roomy) + 12 * 10**8}B",
        "--read-rate",
        "1GB",
    )
    first = cli(*arguments).stdout.splitlines()[0]
    assert first.endswith("B, for a context of 1024.") and first.count("1024") == 1
    assert cli(*arguments, "--context", 4096).stdout.splitlines()[0].endswith(("MB.", "GB."))


def test_plan_warns_where_a_long_prompt_rereads_the_experts(cli, roomy, steady):
    least = least_budget(roomy, context=8192)
    arguments = "plan", roomy, "--context", 8192, "--read-rate", "1GB", "--budget"
    last = cli(*arguments, f"{least}B").stdout.splitlines()[-1]
    assert last.startswith("A prompt of 8,191 tokens") and "Raise --budget" in last
    assert "times over" not in cli(*arguments, f"{least + 6 * 10**8}B").stdout
