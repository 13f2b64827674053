"""Ollama's API, through its official client."""

import json

import ollama
import pytest
from serving import HI
from talks import shape

from mlx_expert_pager.server.apis import listings
from mlx_expert_pager.server.models import Models


@pytest.fixture
def client(server):
    return ollama.Client(server("qwen3").url)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_it_lists_and_shows(client):
    (listed,), (loaded,) = client.list().models, client.ps().models
    assert listed.model == loaded.model == "qwen3" and listed.size > 0
    assert loaded.context_length == 4096
    shown = client.show("qwen3:latest")
    assert {"tools", "thinking"} <= set(shown.capabilities)
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 4096


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gptoss", "gemma4"])
def test_capabilities_are_the_same_before_a_model_is_loaded(name, server):
    models = server(name).app.models
    (listed,) = models.catalog()
    before = listings.show(Models(models.catalog), listed)["capabilities"]
    assert before == listings.show(models, listed)["capabilities"]
    assert ("thinking" in before) == (name != "qwen3_coder")


@pytest.mark.parametrize("stream", [False, True])
def test_it_thinks_calls_a_tool_and_answers(stream, client, say, script):
    def chat():
        answer = client.chat("qwen3", messages, tools=[add], think=True, stream=stream)
        lines = list(answer) if stream else [answer]
        assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
        assert lines[-1].done_reason == "stop" and lines[-1].eval_count and lines[-1].eval_duration
        said = [line.message for line in lines]
        return {
            "role": "assistant",
            "thinking": "".join(part.thinking or "" for part in said),
            "content": "".join(part.content for part in said),
            "tool_calls": [call for part in said for call in part.tool_calls or ()],
        }

    say("qwen3", "I need the tool.", "", [("add", {"a": 1, "b": 2})])
    say("qwen3", "", "It is three.")
    messages = list(HI)
    messages.append(first := chat())
    (call,) = first["tool_calls"]
    assert (first["thinking"], add(**call.function.arguments)) == ("I need the tool.", 3)
    messages.append({"role": "tool", "tool_name": "add", "content": "[3]"})
    assert chat()["content"] == "It is three." and "[3]" in script.prompt


def test_options_format_and_generate(client, script):
    options = {"temperature": 0.5, "top_k": 3, "repeat_penalty": 1.25, "seed": -1, "stop": ["\0"]}
    options |= {"num_predict": 2, "num_ctx": 2048, "mirostat": 0}
    answer = client.generate("qwen3", "Hi", system="[system]", options=options, think=False)
    used = script.turns[-1].sequence.request
    assert (used.temperature, used.top_k, used.repetition_penalty, used.seed) == (
        0.5,
        3,
        1.25,
        None,
    )
    assert (answer.done_reason, answer.eval_count, used.thinking) == ("length", 2, False)
    assert "[system]" in script.prompt
    client.generate("qwen3", "Once", raw=True, options={"num_predict": 1})
    assert script.prompt == "Once"
    schema = shape("n", n={"enum": [1, 2]}) | {"additionalProperties": False}
    answer = client.chat("qwen3", HI, format=schema, think=False)
    assert json.loads(answer.message.content)["n"] in (1, 2)


def test_options_mean_what_they_do_in_ollama(server, script, say):
    def used(**options):
        say("qwen3", "", "Hello.")
        server("qwen3").post("/api/chat", messages=HI, options=options, stream=False)
        request = script.turns[-1].sequence.request
        assert not request.prefill_only
        return request.temperature, request.top_k, request.top_p, request.max_tokens

    assert used() == used(num_predict=0) == used(num_predict=-1.0) == (0.8, 40, 0.9, None)
    assert used(top_k=5.0, num_predict=99.0) == (0.8, 5, 0.9, 99) and used(top_k=-1)[1] == 0


def test_a_pull_succeeds_for_a_model_that_is_here_and_downloads_no_other(client):
    assert client.pull("qwen3:latest").status == "success"
    assert [line.status for line in client.pull("qwen3", stream=True)] == ["success"]
    with pytest.raises(ollama.ResponseError, match=r"has: qwen3\..*mep pull") as refusal:
        client.pull("org/name")
    assert refusal.value.status_code == 404


def test_what_it_refuses(client):
    for cause, call in (
        ("mirostat", lambda: client.chat("qwen3", HI, options={"mirostat": 2})),
        ("64", lambda: client.chat("qwen3", HI, options={"repeat_last_n": 9, "repeat_penalty": 2})),
        ("suffix", lambda: client.generate("qwen3", "Hi", suffix="end")),
        ("keep_alive", lambda: client.chat("qwen3", HI, keep_alive="soon")),
        ("--context", lambda: list(client.generate("qwen3", " the" * 5000, stream=True))),
        ("llama-server", lambda: client.embed("qwen3", "Hi")),
        ("mep rm", lambda: client.delete("qwen3")),
    ):
        with pytest.raises(ollama.ResponseError, match=cause) as refusal:
            call()
        assert refusal.value.status_code == 400


def test_desktop_apps_are_let_in_and_web_pages_stay_out(server):
    request, asking = server("qwen3").request, {"Access-Control-Request-Method": "POST"}
    for origin in ("app://obsidian.md", "vscode-webview://1a2b", "tauri://localhost"):
        for method, more in (("OPTIONS", asking), ("GET", {})):
            status, headers, _ = request(method, "/api/version", Origin=origin, **more)
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, origin)
    for origin in ("https://app.example", "null", "https://site.example/app://"):
        assert request("GET", "/api/version", Origin=origin)[0] == 403
