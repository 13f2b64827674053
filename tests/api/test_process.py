"""What a Session does to the process that it lives in, and what it does unless told otherwise."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tiny
from waiting import wait_until

import mlx_expert_pager as mep
from mlx_expert_pager.chat.sampling import model_sampling
from mlx_expert_pager.model.forward import runtime_of
from shard_tools import power

FORKS = """
import asyncio, os, signal, sys
import mlx.core as mx
import mlx_expert_pager as mep
from mlx_expert_pager.chat.sampling import model_sampling

def refused(work):
    try:
        work()
    except mep.PagerError as error:
        return "forked" in str(error)

async def load_on_a_thread():
    session = mep.Session(sys.argv[1], resident=0.5)
    assert "mlx_lm" not in sys.modules, "the event loop waited for its import"
    async with session:
        await session.achat("Hi", max_tokens=2)

asyncio.run(load_on_a_thread())
model, _ = mep.load(sys.argv[1], resident=0.5)
mx.eval(model(mx.array([[1]])))
with mep.Session(sys.argv[1], resident=0.5, prompt_cache="100MB") as session:
    session.chat("Hi", max_tokens=2)
    running = session.stream("More", max_tokens=3000)
    if not (child := os.fork()):
        signal.alarm(60)
        assert refused(lambda: session.chat("Hi"))
        assert refused(lambda: asyncio.run(session.achat("Hi")))
        assert refused(lambda: session.save("never"))
        assert refused(lambda: model(mx.array([[1]])))
        assert refused(lambda: mep.Session(sys.argv[1]))
        assert refused(lambda: mep.load(sys.argv[1]))
        assert refused(running.result) and refused(lambda: next(running))
        assert next(session.aclose().__await__(), None) is None  # It needs no event loop.
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    running.close()
    assert len(session.chat([{"role": "user", "content": "Hi"}], max_tokens=2).tokens) == 2
    mx.eval(model(mx.array([[2]])))
"""


@pytest.mark.skipif(not tiny.ON_CPU, reason="a GPU's driver has its own rules for forked children")
def test_a_forked_child_is_refused_and_exits_and_its_parent_goes_on(stock):
    """The same new process shows that the slow imports are left to the thread that loads."""
    command = [sys.executable, "-W", "ignore", "-c", FORKS, stock]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_mac_stays_awake_while_a_reply_or_its_tools_run(stock, script, monkeypatch):
    clock, started = SimpleNamespace(now=0), []

    def start(command, **options):
        started.append(Mock(command=command))
        return started[-1]

    def slow() -> None:
        clock.now += power.RENEWAL_SECONDS
        wait_until(lambda: len(started) == 2)

    monkeypatch.setattr("mlx_expert_pager.api.turn.READER_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(power, "_latest", power._latest)
    monkeypatch.setattr(power, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(power, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(power, "subprocess", SimpleNamespace(Popen=start))
    with mep.Session(stock, resident=1) as session:
        assert not started
        session.chat("Hi", max_tokens=4)
        assert len(started) == 1
        script += ['<tool_call>{"name": "slow"}</tool_call>', "Done."]
        session.chat("Go", tools=[slow])
    assert [process.terminate.called for process in started] == [True, False]
    assert started[0].command == f"/usr/bin/caffeinate -i -t 300 -w {os.getpid()}".split()


def test_sampling_is_the_models_unless_the_caller_says_otherwise(stock, tmp_path):
    folder = shutil.copytree(stock, tmp_path / "model")
    theirs = {"temperature": 1.5, "top_k": 50}
    (folder / "generation_config.json").write_text(json.dumps(theirs | {"do_sample": True}))

    def ask(session, **options):
        question = [{"role": "user", "content": "Hi"}]
        return session.chat(question, max_tokens=6, seed=1, **options).tokens

    with mep.Session(folder, resident=1, sampling="greedy") as plain:
        greedy, sampled = ask(plain), ask(plain, **theirs)
    with mep.Session(folder, resident=1) as session:
        assert ask(session) == sampled != greedy == ask(session, temperature=0)


def test_a_bad_sampling_setting_costs_only_itself(tmp_path, caplog):
    theirs = {"do_sample": True, "temperature": 0.7, "top_k": "many", "top_p": 0.9}
    (tmp_path / "generation_config.json").write_text(json.dumps(theirs))
    assert model_sampling(tmp_path) == {"temperature": 0.7, "top_p": 0.9}
    assert "top_k" in caplog.text


def test_load_and_a_session_have_the_same_kernels(stock):
    def kernels(**options):
        return type(runtime_of(mep.load(stock, resident=1, **options)[0]).backend)

    with mep.Session(stock, resident=1) as session:
        assert kernels() is type(session.runtime.backend) is kernels(kernels="fast")
