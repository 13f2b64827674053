"""`chat`, `run`, `ps` and `stop` beside a running server."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import HfApi, constants
from serving import running, serving
from waiting import wait_until

from mlx_expert_pager.api.session import Session
from mlx_expert_pager.cli.remote import ServedConversation, Server
from mlx_expert_pager.local_models import local_models
from mlx_expert_pager.server.discovery import announced
from mlx_expert_pager.server.models import Models
from mlx_expert_pager.settings import Settings
from mlx_expert_pager.storage.prompts import prompts_home

SHORT = ("--max-tokens", 3)


@pytest.fixture
def served(model, home, monkeypatch):
    """A server of two models. Its `loads` are those that any Session has made."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hf"))
    home.mkdir(exist_ok=True)
    tables = "".join(f'[models.{n}]\nsource = "{model(n)}"\n' for n in ("qwen3", "qwen3_6"))
    (home / "config.toml").write_text(f"resident = 1\ncontext = 256\n{tables}")
    loads, load = [], Session.__init__
    monkeypatch.setattr(
        Session, "__init__", lambda self, *a, **k: loads.append(a[0]) or load(self, *a, **k)
    )
    models = Models(lambda: local_models(Settings.read(), prompt_cache="1GB"))
    with running(models) as server, announced("127.0.0.1", server.port, "key"):
        server.loads = loads
        yield server


def test_run_uses_it_and_gives_the_same_reply(served, model, cli):
    def run(name, *flags):
        result = cli("run", name, "Why?", *SHORT, "--json", *flags, stdin="A note.")
        return json.loads(result.stdout), result.stderr

    flags = ("--temp", 1, "--seed", 3, "--top-k", 9, "--system", "Be brief.", "--no-thinking")
    reply, said = run("qwen3", *flags, "--budget", "9GB", "--context", 200, "--lookahead", "auto")
    assert f"Using the server at {served.url}" in said and "within its own budget" in said
    assert run(model("qwen3"), *flags)[0]["tokens"] == reply["tokens"] and len(served.loads) == 1
    own, said = run("qwen3", *flags, "--no-server")
    assert own.keys() == reply.keys() and "server" not in said
    assert [own[key] for key in ("text", "tokens")] == [reply[key] for key in ("text", "tokens")]
    cli("run", "qwen3", "word " * 300, fails="context")


@pytest.mark.parametrize(
    ("flags", "why"),
    [(("--kernels", "mlx"), "another --kernels"), (("--context", 512), "only 256 tokens")],
)
def test_what_it_lacks_is_loaded_here_once_it_has_made_room(flags, why, served, cli):
    cli("run", "qwen3", "Hi", *SHORT)
    cli("run", "./mistyped", "Hi", fails="neither a folder nor")
    assert Server.find().loaded()
    assert why in cli("run", "qwen3", "Hi", *SHORT, *flags).stderr
    assert len(served.loads) == 2 and not Server.find().loaded()


def test_it_is_not_used_for_what_a_request_cannot_ask(hub, model, cli):
    name = hub.add("org/model", model("qwen3"))
    commit = HfApi().model_info(name).sha
    with (
        serving(name, {"sampling": "greedy", "revision": commit}) as server,
        announced("127.0.0.1", server.port, "key"),
    ):
        said = cli("run", name, "Hi", *SHORT, "--prompt-cache", "off").stderr
        assert f"with --revision {commit} --sampling greedy" in said
        for flag, value in (("--sampling", "model"), ("--prompt-cache", "5GB")):
            assert f"another {flag}" in cli("run", name, "Hi", *SHORT, flag, value).stderr
        for command in (["rm"], ["cache", "remove"]):
            cli(*command, name, fails="End that server first")
    assert "Freed" in cli("rm", name).stdout


def test_ps_and_stop(served, cli):
    assert "holds no model" in cli("ps").stdout
    cli("run", "qwen3", "Hi", *SHORT)
    assert cli("ps").stdout.splitlines()[2].split()[0] == "qwen3"
    cli("stop", "qwen3_6", fails="does not hold qwen3_6")
    assert "Stopped qwen3" in cli("stop", "qwen3").stdout
    assert json.loads(cli("ps", "--json").stdout) == []
    assert not list(prompts_home().glob("*/*")), "what mep run is asked stays off the disk"


def test_with_no_server(cli):
    assert "No server is running" in cli("ps").stdout
    cli("stop", fails="No server is running")


def test_a_chat_through_it(served, cli, say, script, tmp_path):
    for text in ("[one]", "[two]", "[three]"):
        say("qwen3_6", "[thought]", text)
    lines = f"[first]\n/save {tmp_path}/c\n/new\n/load {tmp_path}/c\n[second]\n/retry\n/map\n"
    result = cli("chat", "qwen3_6", "--system", "[system]", stdin=lines)
    assert "[three]" in result.stdout and "[thought]" in result.stderr
    assert "/map is not available" in result.stderr and len(served.loads) == 1
    assert all(part in script.prompt for part in ("[system]", "[first]", "[one]", "[second]"))
    lines = "".join(f"[{n}] {'word ' * 20}\n" for n in range(8))
    assert "dropped" in cli("chat", "--continue", *SHORT, stdin=lines).stderr
    assert cli("chats", "show", 2).stdout.count("user: ") == 10


def test_typing_is_read_ahead_by_it(served, at_a_terminal, script):
    def typist(press):
        press("a")
        wait_until(lambda: script.turns)
        press(" b.")
        wait_until(lambda: "a b." in script.prompt)
        press("\r")

    at_a_terminal(typist, "qwen3", *SHORT)
    (sent,) = (turn.sequence for turn in script.turns if not turn.sequence.request.prefill_only)
    assert not any(turn.sequence.request.store for turn in script.turns)
    assert sent.cached_tokens == len(sent.prompt.tokens) - 1


def test_a_reply_that_is_stopped_keeps_what_was_said(served):
    server = Server.find()
    conversation = ServedConversation(server, server.models()[0], {}, None)
    stream = conversation.stream("Hi")
    said = next(chunk.text for chunk in stream if chunk.text)
    stream.close()
    assert stream.result().finish_reason == "cancelled"
    assert conversation.messages[-1]["content"].strip() == said.strip()


def test_a_client_loads_no_mlx(served):
    command = [sys.executable, "-X", "importtime", "-m", "mlx_expert_pager", "chat", "qwen3"]
    result = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"mlx", "transformers", "starlette"}
