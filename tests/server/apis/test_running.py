"""A server that is left running, and `mep launch`."""

import json
import logging
import os
import re
import shlex
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from serving import serving
from waiting import occupied, wait_until

from mlx_expert_pager.cli import display
from mlx_expert_pager.cli.commands.serve import LOADING
from mlx_expert_pager.cli.main import main
from mlx_expert_pager.server import listener
from mlx_expert_pager.server.guard import Access
from shard_tools import report

HI = [{"role": "user", "content": "Hi"}]
ASKER = """
import json, os, sys, urllib.request
body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
request = urllib.request.Request(
    os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages",
    json.dumps(body).encode(),
    {"Authorization": "Bearer " + os.environ["ANTHROPIC_AUTH_TOKEN"]},
)
answer = json.load(urllib.request.urlopen(request))
with open(sys.argv[-1], "w") as file:
    json.dump({"answer": answer, "environment": dict(os.environ)}, file)
sys.exit(int(sys.argv[-2]))
"""


def test_one_line_for_each_request_and_refusal_and_no_prompt(server, say, caplog):
    served, secret = server("qwen3"), [{"role": "user", "content": "walrus"}]
    caplog.set_level(logging.INFO, "mep")
    say("qwen3", "", "narwhal")
    served.post("chat/completions", messages=secret)
    served.post(
        "responses",
        400,
        input=secret,
        text={"format": {"type": "json_schema", "schema": {"type": "walrus"}}},
    )
    served.request("GET", "/health")
    served.request("GET", "/v1/models", Host="other.example")
    served.request("GET", "/new%0Aline%1B")
    wait_until(lambda: len(caplog.messages) >= 4)
    patterns = [
        r"POST /v1/chat/completions 200 .* prompt \d+ \(\d+ reused\) · reply \d+ .* stop",
        r"POST /v1/responses 400 .* refused: The JSON schema",
        r"GET /v1/models 403 .*--allow-host",
        r"GET /new line +404",
    ]
    assert [sum(bool(re.search(p, line)) for line in caplog.messages) for p in patterns] == [1] * 4
    assert len(caplog.messages) == 4 and not re.search("walrus|narwhal", caplog.text)


def test_the_flags_of_serve(model, cli, script, monkeypatch):
    seen = []

    async def look(app, *_):
        loaded = app.models.loaded
        options = loaded.session.runtime.plan.options
        seen.append((options, loaded.model.settings.reply, app.access, app.models.idle))
        assert loaded.session.sampling == "model"

    monkeypatch.setattr(listener, "_serve", look)
    flags = "--temp 0.3 --no-thinking --reasoning-budget 9 --allow-origin HTTPS://Chat.example:443/"
    cli(
        "serve", model("qwen3"), "--port", 0, "--resident", 1, *flags.split(), "--allow-host", "a:1"
    )
    ((options, defaults, allowed, idle),) = seen
    assert (options.parallel, options.prompt_cache) == (4, "10GB")
    assert defaults == {"temperature": 0.3, "thinking": False, "reasoning_budget": 9}
    assert (allowed.hosts, allowed.origins, idle) == ({"a"}, {"https://chat.example"}, 900)
    cli("serve", model("qwen3"), "--allow-origin", "*", fails="no origin")
    cli("serve", model("qwen3"), "--temp", -1, fails="temperature")


def test_defaults_yield_to_the_request(model, script):
    defaults = {"thinking": False, "reasoning_budget": 5, "max_tokens": 12}
    with serving(model("qwen3_6"), defaults=defaults) as served:
        assert (
            served.post("chat/completions", messages=HI, seed=0)["usage"]["completion_tokens"] == 12
        )
        assert script.prompt.endswith("</think>\n\n")
        usage = served.post("responses", input="Hi", reasoning={"effort": "low"}, seed=0)["usage"]
        assert 5 <= usage["output_tokens_details"]["reasoning_tokens"] <= 7
        (entry,) = json.loads(served.request("GET", "/v1/models")[2])["data"]
        assert (entry["id"], entry["context_length"]) == ("qwen3_6", 4096)


def test_replies_that_run_together_do_not_count_as_waiting(model):
    with serving(model("qwen3"), {"parallel": 2}, queue=0) as served, ThreadPoolExecutor() as pool:
        body = {"messages": HI, "max_tokens": 1}
        with occupied(served.session):
            both = [pool.submit(served.post, "chat/completions", **body) for _ in range(2)]
            wait_until(lambda: served.app.active == 2 or any(one.done() for one in both))
            assert served.app.active == 2
            served.post("chat/completions", 429, **body)
        assert all(one.result()["choices"] for one in both)


def test_named_hosts_and_origins(model, server):
    origin, asking = "https://chat.example", {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization"
    closed = server("qwen3").request("OPTIONS", "/v1/messages", Origin=origin, **asking)
    assert closed[0] == 403 and "Access-Control-Allow-Origin" not in closed[1]
    access = Access(keys=["key"], hosts=["host.docker.internal"], origins=[origin])
    with serving(model("qwen3"), access=access) as served:

        def get(**headers):
            status, got, _ = served.request("GET", "/v1/models", **{"x-api-key": "key"} | headers)
            return status, got["Access-Control-Allow-Origin"]

        status, headers, _ = served.request("OPTIONS", "/v1/messages", Origin=origin, **asking)
        assert (status, headers["Access-Control-Allow-Headers"]) == (200, "authorization")
        assert get(Origin=origin) == (200, origin)
        assert get(Origin=origin, **{"x-api-key": "wrong"}) == (401, origin)
        assert get(Host="host.docker.internal:8080") == (200, None)
        assert get(Host="other.example") == get(Origin=f"{origin}.other.example") == (403, None)


def test_an_idle_server_gives_its_slots_back_and_warms_them_again(roomy):
    with serving(roomy, {"resident": 0.5, "learn": True, "context": 256}) as served:
        stats, body = served.session.stats, {"messages": HI, "max_tokens": 4, "temperature": 0}
        served.request("GET", "/health")  # It has started, so only the next request sets a timer.
        served.app.models.idle = 0.01
        first = served.post("chat/completions", **body)
        wait_until(lambda: stats().resident_fraction < 0.05)
        served.app.models.idle, before = 60, stats()
        assert served.post("chat/completions", **body)["choices"] == first["choices"]
        assert stats().resident_fraction == 0.5 and stats().prefetched > before.prefetched


@pytest.fixture
def claude(tmp_path, monkeypatch):
    """A stand-in for the agent. It asks the server once, notes what it got, and exits as told."""
    (program := tmp_path / "bin" / "claude").parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -c {shlex.quote(ASKER)} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    return tmp_path / "seen.json"


def test_launch_starts_a_server_and_stops_it_with_the_agent(claude, model, home, cli):
    flags = "--port 0 --resident 1 --api-key key --no-thinking --max-tokens 999 --"
    result = CliRunner().invoke(
        main, ["launch", "claude", str(model("qwen3")), *flags.split(), "7", str(claude)]
    )
    assert result.exit_code == 7, result.output
    seen = json.loads(claude.read_text())
    told = seen["environment"]
    assert seen["answer"]["model"] == told["ANTHROPIC_MODEL"] == "qwen3"
    assert told["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "32768"  # The most that this model has.
    assert (told["MAX_THINKING_TOKENS"], told["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("0", "999")
    assert "ANTHROPIC_MODEL" not in os.environ and "POST" not in result.output
    assert "POST /v1/messages 200" in next(home.rglob("launch-*.log")).read_text()
    listener.listen("127.0.0.1", int(told["ANTHROPIC_BASE_URL"].rpartition(":")[2]), None).close()
    cli("launch", "codex", fails="npm install -g @openai/codex")


def test_launchs_help_says_that_prompts_are_kept(cli):
    text = " ".join(cli("launch", "--help").stdout.split())
    assert "keeps the agent's prompts on disk" in text
    said = text.rpartition("--prompt-cache")[2].partition(" --")[0]
    assert said.endswith(f"[default: {LOADING['prompt_cache']}]")


def test_launch_uses_a_server_that_runs(claude, server, stock, cli):
    port = server("qwen3").port
    result = cli("launch", "claude", "--port", port, "--resident", 1, "--", 0, claude)
    assert "short for an agent" in result.stderr
    assert json.loads(claude.read_text())["environment"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "4096"
    cli("launch", "claude", stock, "--port", port, fails="runs qwen3")


def test_launch_refuses_what_a_running_server_was_not_started_with(model, cli):
    loading, defaults = {"prompt_cache": "1GB"}, {"thinking": False}
    with serving(model("qwen3"), loading, defaults) as served:
        launch = "launch", "claude", "--port", served.port, "--print"
        for flags in ("--prompt-cache off", "--bits 4", "--adapter a=b", "--thinking", "--idle 5"):
            cli(*launch, *flags.split(), fails=f"{flags.split()[0]} can't apply")
        cli(*launch, "--context", 5000, fails="only 4096 tokens")
        told = cli(*launch, "--no-thinking", "--prompt-cache", "1000MB", "--context", 999).stdout
    assert "MAX_THINKING_TOKENS=0" in told and "MAX_CONTEXT_TOKENS=999" in told


def test_the_variable_holds_one_key_even_with_spaces(model, cli, monkeypatch):
    with serving(model("qwen3"), access=Access(keys=["a long secret"])) as served:
        launch = "launch", "codex", "--port", served.port, "--print"
        cli(*launch, fails="needs its key")
        monkeypatch.setenv("MEP_API_KEY", "a long secret\n")
        assert "Using the server" in cli(*launch).stderr


def test_launch_prints_a_command_and_starts_nothing(model, cli, home, monkeypatch):
    monkeypatch.setenv("MEP_API_KEY", "walrus")

    def words(client):
        text = cli("launch", client, model("qwen3"), "--port", 0, "--print", "--", "a b").stdout
        assert text.startswith("# First: mep serve ") and "walrus" not in text
        return shlex.split(text.replace("\\\n", ""), comments=True)

    assert "CLAUDE_CODE_MAX_CONTEXT_TOKENS=32768" in words("claude")
    *flags, last = words("codex")[2:]
    assert (tomllib.loads("\n".join(flags[1::2]))["model_context_window"], last) == (32768, "a b")
    config = json.loads(words("opencode")[1].removeprefix("OPENCODE_CONFIG_CONTENT="))
    assert config["provider"]["mep"]["models"]["qwen3"]["limit"]["context"] == 32768
    assert not list(home.rglob("launch-*.log"))
    flags = ["--port", 0, "--print", "--no-thinking", "--max-tokens", 99999]
    text = cli("launch", "codex", model("qwen3"), *flags).stdout
    assert "--no-thinking" in text and "model_auto_compact_token_limit=16384" in text


def test_progress_shows_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(display, "time", clock)
    with display.showing():
        for clock.now, done in ((0, 0), (60, 1000), (540, 9000)):
            report.progress("Reading the prompt", done, 10000, "tokens")
    assert re.findall(r"tokens, (.*) left", capsys.readouterr().err) == ["9 min", "60 s"]
