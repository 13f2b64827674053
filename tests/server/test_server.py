"""The official clients against a running server."""

import json
import random
import re
import socket
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import openai
import pytest
from serving import HI, ask, send, serving
from waiting import occupied, wait_until

import mlx_expert_pager as mep
from mlx_expert_pager import backends
from mlx_expert_pager.server import connections, exchange

BUDGET = 330 * 10**6 + backends.choose("mlx").driver_bytes * 2
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
NUMBER = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture
def served(stock):
    with serving(stock, {"resident": 0.25, "context": None}) as running:
        yield running


@pytest.fixture
def gpt(served):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{served.port}/v1", api_key="k", max_retries=0)


@pytest.fixture
def claude(served):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{served.port}", api_key="k", max_retries=0
    )


def test_openai_plain_and_streamed(gpt):
    options = {"model": "org/never-loaded", "messages": HI, "max_tokens": 9, "temperature": 0}
    whole = gpt.chat.completions.create(**options)
    chunks = list(
        gpt.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    )
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks[:-1])
        == whole.choices[0].message.content
    )
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    usage = chunks[-1].usage
    assert (usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (
        9,
        usage.prompt_tokens - 1,
    )
    assert [model.id for model in gpt.models.list()] == [whole.model] == ["tiny"]

    options = {"model": "m", "prompt": "Once", "temperature": 0}
    text = gpt.completions.create(**options)
    assert text.usage.total_tokens == 4 + 16
    assert (
        "".join(c.choices[0].text for c in gpt.completions.create(**options, stream=True))
        == text.choices[0].text
    )


def test_openai_tools_and_schemas(gpt, script):
    tools = [
        {"type": "function", "function": {"name": "add", "parameters": NUMBER, "strict": True}}
    ]
    options = {"model": "m", "messages": HI, "tools": tools}
    script += [CALL, CALL, "Two."]
    whole = gpt.chat.completions.create(**options).choices[0]
    with gpt.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        call = choice.message.tool_calls[0]
        assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"a": 1}')
    history = [*HI, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
    assert (
        gpt.chat.completions.create(**options | {"messages": history}).choices[0].message.content
        == "Two."
    )

    forced = gpt.chat.completions.create(
        **options, tool_choice={"type": "function", "function": {"name": "add"}}
    )
    assert json.loads(forced.choices[0].message.tool_calls[0].function.arguments)["a"] in (1, 2)
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}
    shaped = gpt.chat.completions.create(model="m", messages=HI, response_format=shape).choices[0]
    assert json.loads(shaped.message.content)["a"] in (1, 2) and shaped.finish_reason == "stop"


def test_anthropic_plain_and_streamed(claude, script):
    options = {"model": "m", "messages": HI, "system": [{"type": "text", "text": "Be brief."}]}
    script += ["Hello END there"] * 3
    whole = claude.messages.create(**options, max_tokens=99, stop_sequences=["END"])
    assert (whole.content[0].text, whole.stop_reason, whole.stop_sequence) == (
        "Hello ",
        "stop_sequence",
        "END",
    )
    with claude.messages.stream(**options, max_tokens=99) as stream:
        assert "".join(stream.text_stream) == "Hello END there"
        last = stream.get_final_message()
    counted = claude.messages.count_tokens(**options).input_tokens
    assert last.stop_reason == "end_turn" and last.usage.cache_read_input_tokens > 0
    assert last.usage.input_tokens + last.usage.cache_read_input_tokens == counted
    assert claude.messages.create(**options, max_tokens=2).stop_reason == "max_tokens"
    assert [model.id for model in claude.models.list()] == ["tiny"]


def test_anthropic_tools_and_schemas(claude, script):
    options = {
        "model": "m",
        "messages": HI,
        "max_tokens": 200,
        "tools": [{"name": "add", "input_schema": NUMBER}],
    }
    script += ["Adding." + CALL] * 2 + ["Two."]
    whole = claude.messages.create(**options)
    with claude.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    for reply in (whole, streamed):
        assert (reply.stop_reason, reply.content[0].text, reply.content[1].input) == (
            "tool_use",
            "Adding.",
            {"a": 1},
        )
    result = {"type": "tool_result", "tool_use_id": whole.content[1].id, "content": "2"}
    history = [
        *HI,
        {"role": "assistant", "content": whole.content},
        {"role": "user", "content": [result]},
    ]
    assert claude.messages.create(**options | {"messages": history}).content[0].text == "Two."

    assert claude.messages.create(**options, tool_choice={"type": "any"}).content[0].input["a"] in (
        1,
        2,
    )
    shape = {"format": {"type": "json_schema", "schema": NUMBER}}
    shaped = claude.messages.create(model="m", messages=HI, max_tokens=99, output_config=shape)
    assert json.loads(shaped.content[0].text)["a"] in (1, 2)


def test_errors_follow_each_api(gpt, claude, served):
    long = [{"role": "user", "content": "x" * 40000}]
    with pytest.raises(openai.BadRequestError) as theirs:
        gpt.chat.completions.create(model="m", messages=long, stream=True)
    assert theirs.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError) as ours:
        claude.messages.create(model="m", messages=long, max_tokens=1)
    assert ours.value.body["error"]["type"] == "invalid_request_error"
    status, text = ask(served, path="/v2/nothing")
    assert status == 404 and json.loads(text)["error"]["message"]
    assert ask(served, b"", **{"Content-Length": str(10**9)})[0] == 413


def test_no_field_of_any_type_breaks_the_server(served):
    fields = [
        "messages",
        "prompt",
        "max_tokens",
        "stream",
        "stop",
        "tools",
        "tool_choice",
        "temperature",
        "top_k",
        "seed",
        "n",
        "task",
    ]
    fields += [
        "response_format",
        "system",
        "thinking",
        "stop_sequences",
        "output_config",
        "stream_options",
    ]
    odd = [-1, "\ud800", [], [None], {"type": []}, [{"role": "user", "content": [3]}], 1e400]
    odd.append([{"role": "assistant", "tool_calls": [3]}, {"role": [], "function": {"name": 1}}])
    odd.append([{"role": "assistant", "tool_calls": 3, "name": "\ud800"}])
    for path in ("chat/completions", "completions", "messages", "messages/count_tokens"):
        base = {"max_tokens": 1} | ({"prompt": "Hi"} if path == "completions" else {"messages": HI})
        for body in [base | {field: value} for field in fields for value in odd]:
            assert ask(served, body, f"/v1/{path}")[0] in (200, 400), (path, body)


def test_sampling_differs_between_requests_unless_seeded(gpt):
    def text(**options):
        return (
            gpt.chat.completions.create(model="m", messages=HI, max_tokens=12, **options)
            .choices[0]
            .message.content
        )

    assert text() != text() and text(seed=1) == text(seed=1)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_disconnect_cancels_and_the_queue_is_bounded(streamed, served):
    served.app.queue, endless = 1, {"messages": HI, "temperature": 0, "stream": streamed}
    served.session.engine.tokenizer.eos_token_ids = []
    links = [send(served, endless) for _ in range(2)]
    wait_until(lambda: served.app.active == 2)
    assert ask(served, endless)[0] == 429
    for connection in links:
        connection.sock.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: served.app.active == 0)
    assert ask(served, {"messages": HI, "max_tokens": 2})[0] == 200
    assert "mep_cancelled_total 2\n" in ask(served, path="/metrics")[1]


def test_keep_alives_cover_a_wait(served, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE", 0.01)
    with occupied(served.session):
        response = send(
            served, {"messages": HI, "max_tokens": 1, "stream": True}, "/v1/messages"
        ).getresponse()
        lines = [response.readline() for _ in range(4)]
    assert (lines[0], lines[3]) == (b"event: message_start\n", b"event: ping\n")
    assert b"message_stop" in response.read()


def test_who_may_call(served, cli, stock):
    path = "/v1/models"
    assert ask(served, path=path, Host="site.example")[0] == 403
    for origin, status in (
        ("https://site.example", 403),
        ("null", 403),
        ("http://localhost:3000", 200),
    ):
        assert ask(served, path=path, Origin=origin)[0] == status
    served.app.access.keys = ["secret"]
    assert ask(served, path=path)[0] == ask(served, path=path, Authorization="Bearer é")[0] == 401
    assert ask(served, path=path, Authorization="Bearer secret")[0] == 200
    assert (
        ask(served, path=path, **{"x-api-key": "secret"})[0]
        == ask(served, path="/health")[0]
        == 200
    )
    cli("serve", stock, "--host", "0.0.0.0", fails="--api-key")
    cli("serve", stock, "--port", served.port, fails="another --port")


def storm(served, requests):
    """Sixteen clients, some malformed and some dropped. Every answer must be its own prompt's."""

    def body(number):
        return {
            "messages": [{"role": "user", "content": f"{number:02}" * 20}],
            "max_tokens": 3,
            "temperature": 1,
            "seed": number,
        }

    def answer(number):
        status, text = ask(served, body(number))
        assert status == 200, text
        return json.loads(text)["choices"][0]["message"]["content"]

    wanted = [answer(number) for number in range(16)]
    assert len(set(wanted)) > 8

    def client(seed):
        dice = random.Random(seed)
        number, fate = dice.randrange(16), dice.random()
        if fate < 0.15:
            assert ask(served, json.dumps(body(number)).encode()[: dice.randrange(30)])[0] == 400
        elif fate < 0.3:
            connection = send(served, body(number) | {"max_tokens": 200, "stream": fate < 0.25})
            time.sleep(dice.random() / 5)
            connection.close()
        else:
            assert answer(number) == wanted[number]

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(requests)))


def test_a_thousand_requests_within_the_budget(stock, home):
    command = [
        sys.executable,
        "-m",
        "mlx_expert_pager",
        "serve",
        stock,
        "--port",
        "0",
        "--budget",
        f"{BUDGET}B",
        "--context",
        "512",
        # Neither memory nor this holds all the prompts, so files come and go throughout.
        *("--parallel", "4", "--prompt-cache", f"{(on_disk := 900_000)}B"),
    ]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            port = next(
                found for line in process.stderr if (found := re.search(r"0\.1:(\d+)", line))
            )
            served = types.SimpleNamespace(port=int(port[1]))
            log = pool.submit(process.stderr.read)  # A line a request would fill the pipe.
            storm(served, 1000)
            metrics = ask(served, path="/metrics")[1]
        finally:
            process.terminate()
        assert process.wait(60) == 0 and "Traceback" not in log.result()
    assert 'status="500"' not in metrics
    assert on_disk / 2 < sum(f.stat().st_size for f in home.rglob("prompts/*/*")) <= on_disk
    assert int(re.search(r"\nmep_peak_memory_bytes (\d+)", metrics)[1]) <= BUDGET


def test_anthropic_continues_a_final_assistant_message(claude):
    begun = [*HI, {"role": "assistant", "content": "The"}]
    counts = [claude.messages.count_tokens(model="m", messages=m).input_tokens for m in (HI, begun)]
    assert counts[1] == counts[0] + len("The")


def test_a_reply_that_memory_cannot_hold_is_no_failure_of_the_server(served, monkeypatch):
    def refuse(name, nbytes):
        raise mep.BudgetError("Use --budget 9GB.", 9 * 10**9)

    monkeypatch.setattr(served.session.runtime, "charge", refuse)
    body = {"messages": HI, "response_format": {"type": "json_object"}}
    for more, wanted in (({}, 413), ({"stream": True}, 200)):
        status, text = ask(served, body | more)
        assert status == wanted and "9GB" in text and "server_error" not in text
        wait_until(lambda: not served.app.active)
    with closing(send(served, b"{", **{"Content-Length": "2"})):  # Another request is under way.
        wait_until(lambda: served.app.active)
        response = send(served, body).getresponse()
    assert (response.status, response.getheader("Retry-After")) == (429, "1")


def test_idle_connections_make_way_and_time_out(served, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 2)
    idle = [socket.create_connection(("127.0.0.1", served.port), 60) for _ in range(195)]
    idle[-1].send(b"GET /hea")
    assert ask(served, path="/health")[0] == 200
    for connection in idle:
        with connection:
            assert connection.recv(1) == b""
