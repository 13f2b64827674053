"""A server with no model of its own loads each local one when it is asked for."""

import json
import random
import re
import secrets
import string
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
from serving import HI, LOADING, Process, ask, running, send
from waiting import occupied, wait_until

from mlx_expert_pager import backends
from mlx_expert_pager.cli.commands.serve import _every_local_model


def set_up(home, **folders):
    """A table for each. The last has a system prompt and a context."""
    home.mkdir(exist_ok=True)
    tables = (f'[models.{name}]\nsource = "{folder}"\n' for name, folder in folders.items())
    (home / "config.toml").write_text("".join(tables) + 'system = "[brief]"\ncontext = 300\n')
    return folders


@pytest.fixture
def three(stock, hybrid, windowed, home):
    return set_up(home, a=stock, b=hybrid, c=windowed)


@pytest.fixture
def served(three, hub):
    """The hub's fixture is here for its empty cache."""
    flags = {name: value for name, value in LOADING.items() if name != "context"}
    with _every_local_model(flags, 0) as models, running(models) as server:
        yield server


def loaded(served):
    return [model["name"] for model in json.loads(ask(served, path="/api/ps")[1])["models"]]


def test_it_loads_on_request_and_lets_running_replies_finish(served, cli):
    listed = json.loads(ask(served, path="/v1/models")[1])["data"]
    assert [(m["id"], m["context_length"]) for m in listed] == [
        ("a", None),
        ("b", None),
        ("c", 300),
    ]
    error = served.post("chat/completions", 404, model="org/other", messages=HI)["error"]
    assert "a, b, c" in error["message"] and not loaded(served)
    assert served.post("/api/generate", model="A:latest")["done_reason"] == "load"

    order, body = [], {"messages": HI, "max_tokens": 3, "temperature": 0}

    def chat(name):
        answer = served.post("chat/completions", model=name, **body)
        order.append((answer["model"], answer["usage"]["completion_tokens"]))

    with ThreadPoolExecutor() as pool, occupied(served.session):
        for count, name in enumerate("acac", 1):
            pool.submit(chat, name)
            wait_until(lambda: len(served.app.models._waiting) == count - 1 < served.app.active)  # noqa: B023
        impatient = send(served, {"model": "b", **body})
        wait_until(lambda: served.app.active == 5)
        impatient.close()
        wait_until(lambda: served.app.active == 4)
        assert loaded(served) == ["a"]
    assert sorted(order[:3]) == [("a", 3), ("c", 3), ("c", 3)] and order[3] == ("a", 3)
    counted = [served.post("messages/count_tokens", model=n, messages=HI) for n in "ac"]
    assert counted[1]["input_tokens"] > counted[0]["input_tokens"] + len("[brief]")

    text = cli("launch", "codex", "a", "--port", served.port, "--print").stdout
    assert loaded(served) == ["a"] and f"model_context_window={served.session.context}" in text


def test_it_unloads_when_idle_or_when_told(served):
    served.app.models.idle = 0.01
    served.post("/api/generate", model="a", keep_alive="1h")
    time.sleep(0.05)
    assert loaded(served) == ["a"] and 3500 < served.app.models.expires - time.time() <= 3600
    assert served.post("/api/generate", model="b", keep_alive=0)["done_reason"] == "unload"
    assert loaded(served) == ["a"]
    session = served.session
    served.post("/api/generate", model="a", keep_alive=0)
    assert not loaded(served)
    with pytest.raises(Exception, match="closed"):
        session.chat("Hi")
    served.post("completions", model="a", prompt="Hi", max_tokens=1)
    wait_until(lambda: not loaded(served))


def test_health_fails_for_good_once_macos_ignores_the_gpus_work(served, monkeypatch):
    def ignored(*_, **__):
        raise RuntimeError(
            "[METAL] Command buffer execution failed: Ignored (for causing prior/excessive GPU "
            "errors) (00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)"
        )

    served.post("/api/generate", model="a")
    assert ask(served, path="/health")[0] == 200
    monkeypatch.setattr(served.session.runtime.runner, "_forward", ignored)
    error = served.post("chat/completions", 503, model="a", messages=HI)["error"]
    served.post("/api/generate", model="a", keep_alive=0)
    status, text = ask(served, path="/health")
    assert status == 503 and "Restart" in error["message"] and error["message"] in text


def test_a_request_starts_no_download_and_a_broken_model_harms_no_other(
    hub, stock, three, home, cli
):
    name = hub.add("org/partly", stock)
    cli("run", name, "Hi", "--on-demand", "--max-tokens", 1, "--resident", 0.25)
    (broken := home / "broken").mkdir()
    with (home / "config.toml").open("a") as file:
        file.write(f'[models.broken]\nsource = "{broken}"\n')
    hub.close()
    with _every_local_model(LOADING, 0) as models, running(models) as served:
        assert "mep pull org/partly" in served.post("/api/generate", 404, model=name)["error"]
        assert "can't be loaded" in served.post("/api/generate", 500, model="broken")["error"]
        served.post("completions", model="a", prompt="Hi", max_tokens=1)
    cli("serve", "--port", 0, "--bits", 4, fails="--bits is for one model")


@pytest.mark.parametrize("requests", [24, pytest.param(200, marks=pytest.mark.clients)])
def test_requests_over_three_models_stay_within_the_budget(requests, roomy, hybrid, home, hub):
    three = set_up(home, a=roomy, b=hybrid, c=roomy)
    budget = 330 * 10**6 + backends.choose("mlx").driver_bytes * 2
    command = ["-m", "mlx_expert_pager", "serve", "--port", 0, "--budget", f"{budget}B"]

    def body(name):
        """Many different tokens, read anew each time, so that they fill the slots."""
        messages = [{"role": "user", "content": string.printable[:94] + "0a1b2c3d"}]
        fresh = {"cache_salt": secrets.token_hex(), "max_tokens": 6, "temperature": 0}
        return {"model": name, "messages": messages, **fresh}

    def answer(name):
        status, text = ask(server, body(name))
        assert status == 200 and json.loads(text)["model"] == name, text
        return json.loads(text)["choices"][0]["message"]["content"]

    def client(number):
        name, dice = "abc"[number % 3], random.Random(number)
        if dice.random() < 0.2:
            link = send(server, body(name) | {"max_tokens": 200, "stream": dice.random() < 0.5})
            time.sleep(dice.random() / 3)
            link.close()
        else:
            assert answer(name) == wanted[name]

    def after(numbers):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(client, numbers))
        answer("a")
        peak = int(re.search(r"\nmep_peak_memory_bytes (\d+)", ask(server, path="/metrics")[1])[1])
        ask(server, {"model": "a", "keep_alive": 0}, "/api/generate")
        time.sleep(1)
        process = psutil.Process(server.process.pid)
        return peak, process.memory_info().rss, process.num_threads(), process.num_fds()

    with Process(*command, "--context", 512) as server:
        wanted = {name: answer(name) for name in three}
        assert len(set(wanted.values())) == 3
        early, late = after(range(requests // 4)), after(range(requests // 4, requests))
    print("peak, memory, threads and descriptors:", early, late)
    if tiny.ON_CPU:  # A large model fills over half of its 113 MB, so two at once would show.
        assert 56 * 10**6 < late[0] - late[1] < 113 * 10**6
    assert late[0] <= budget and late[1] < early[1] + 10**7
    assert late[2] <= early[2] and late[3] <= early[3]
