"""Signals, other processes and a home that can't be written lose no work."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import pexpect
import pytest
import tiny
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager.cli import signals
from mlx_expert_pager.model.runner import Runner
from mlx_expert_pager.storage.traces import load_trace
from shard_tools import files

MEP = [sys.executable, "-m", "mlx_expert_pager"]
TEXT = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
HOLD_THE_SPLIT = """
import os, sys, time, shard_tools.writer as writer
from mlx_expert_pager.__main__ import run
finish, go_on, sys.stdin = writer._Writer.run, sys.stdin, None
def slowly(self):
    print("holding", file=sys.stderr, flush=True)
    go_on.readline()
    finish(self)
writer._Writer.run = slowly
run()
"""


def test_the_second_of_two_first_runs_waits(tmp_path):
    args = [
        "run",
        tiny.make(tmp_path / "model", bits=None),
        "Hi",
        "--bits",
        "4",
        "--max-tokens",
        "3",
    ]
    first = subprocess.Popen(
        [sys.executable, "-c", HOLD_THE_SPLIT, *args], stdin=subprocess.PIPE, **TEXT
    )
    assert any("holding" in line for line in first.stderr)
    second = subprocess.Popen([*MEP, *args], **TEXT)
    assert any("Waiting for another process" in line for line in second.stderr)
    assert first.communicate("\n")[0] == second.communicate()[0] != ""
    assert (first.returncode, second.returncode) == (0, 0)


@pytest.mark.parametrize("end", ["hang up", "terminate"])
def test_a_chat_that_is_ended_from_outside_saves_what_it_learned(
    end, stock, tmp_path, home, monkeypatch
):
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    args = ["chat", stock, "--resident", 0.25, "--max-tokens", 3, "--trace", tmp_path / "trace.npz"]
    chat = pexpect.spawn(MEP[0], [*MEP[1:], *map(str, args)], encoding="utf-8", timeout=300)
    chat.expect(">>>")
    chat.send("Hi\r")
    chat.expect("tokens/s")
    chat.expect(">>>")
    chat.ptyproc.fileobj.close() if end == "hang up" else chat.kill(signal.SIGTERM)
    wait_until(lambda: not chat.isalive())
    assert load_trace(tmp_path / "trace.npz")[0].size and list(home.glob("data/profiles/*.npz"))


def test_ctrl_z_waits_for_the_end_of_the_step(stock, monkeypatch):
    events, run = [], Runner.run

    def interrupted(runner, step):
        events.append("step")
        if len(events) == 1:
            os.kill(os.getpid(), signal.SIGTSTP)
            wait_until(lambda: any(t.name == "mep-suspend" for t in threading.enumerate()))
            time.sleep(0.2)  # Enough for a stop that doesn't wait.
            events.append("still in it")
        return run(runner, step)

    monkeypatch.setattr(signal, "raise_signal", events.append)
    with mep.Session(stock, resident=0.25) as session, signals.unwinding():
        monkeypatch.setattr(Runner, "run", interrupted)
        stream = session.stream("Hi", max_tokens=3)
        wait_until(lambda: signal.SIGSTOP in events)
        assert len(stream.result().tokens) == 3
    assert events[:4] == ["step", "still in it", signal.SIGSTOP, "step"]


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_a_home_that_cannot_be_written(source, hub, stock, tmp_path, monkeypatch, cli):
    name = hub.add("org/model", stock) if source == "hub" else stock
    args = ("run", name, "Hi", "--resident", 0.25, "--max-tokens", 3, "--on-demand")
    wanted = cli(*args).stdout
    (tmp_path / "file").touch()
    monkeypatch.setenv(
        "MEP_HOME", str(tmp_path / "file" / "home")
    )  # Not even root can write there.
    result = cli(*args)
    assert result.stdout == wanted and result.stderr.count("The profile can't be saved") == 1
    assert result.stderr.count("What is fetched can't be saved") == (source == "hub")
    assert json.loads(cli("plan", name, "--json").stdout)["fits"]


@pytest.mark.parametrize("module", ["click", "numpy", "mlx.core", "transformers"])
def test_ctrl_c_while_it_starts_prints_no_traceback(module, stock):
    code = f"""
import os, signal, sys
class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
from mlx_expert_pager.__main__ import run
run()"""
    result = subprocess.run([sys.executable, "-c", code, "run", stock, "Hi"], **TEXT)
    assert result.returncode in (130, -signal.SIGINT) and "Traceback" not in result.stderr


def test_a_history_that_no_longer_fits_is_cut_in_a_few_renderings(stock, monkeypatch):
    with mep.Session(stock, resident=0.25, context=512) as session:
        renderings, template = [], session.engine.template
        render = template.render
        monkeypatch.setattr(
            template, "render", lambda *a: renderings.append(len(a[0])) or render(*a)
        )
        turn = [{"role": role, "content": "x" * 20} for role in ("user", "assistant")]
        session.messages = turn * 500
        reply = session.chat("Hi", max_tokens=1)
    assert 256 - 64 < reply.stats.prompt_tokens <= 256 and sum(renderings) < 3 * 1000


def test_what_a_killed_save_left_is_cleared_by_the_next(tmp_path):
    code = "import os, sys, pathlib, shard_tools.files as f\n"
    code += "with f.atomic(pathlib.Path(sys.argv[1])): os._exit(9)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "old"])
    with files.atomic(tmp_path / "ours"):
        assert len(list(tmp_path.glob(".*partial"))) == 1
        files.write_bytes(tmp_path / "other", b"")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "ours"]


def test_the_docs_send_nobody_to_catch_what_is_never_raised(stock):
    with mep.Session(stock, resident=0.25) as session:
        (stream := session.stream("Hi", max_tokens=5000)).cancel()
        assert stream.result().finish_reason == "cancelled"
    assert "A cancelled reply raises nothing" in (tiny.ROOT / "docs/python.md").read_text()


RESTING_TOGETHER = """
import sys, threading, mlx_expert_pager as mep
def use(session):
    for _ in range(15):
        session.rest()
        session.complete("Hi", max_tokens=1).result()
sessions = [mep.Session(sys.argv[1], resident=0.5) for _ in range(2)]
threads = [threading.Thread(target=use, args=[session]) for session in sessions]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
"""


def test_two_sessions_may_free_and_allocate_slots_at_once(stock):
    subprocess.run([sys.executable, "-c", RESTING_TOGETHER, stock], check=True, timeout=120)
