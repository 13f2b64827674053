"""What one caller sends reaches no disk, no log and no other caller unless they allow it."""

import json
import logging

from serving import HI, serving

from mlx_expert_pager.server.guard import Access
from mlx_expert_pager.storage.prompts import prompts_home


def question(text):
    return [{"role": "user", "content": text}]


def test_store_false_leaves_nothing_on_disk_unless_a_header_opts_in(stock):
    long, loading = "Keep this to yourself. " * 40, {"prompt_cache": "1GB"}
    unstored = {"store": False, "stream": False}
    body = {"input": long, "max_output_tokens": 2, **unstored}

    def files():
        return [
            path for path in prompts_home().rglob("[!.]*") if path.is_file() and path.stat().st_size
        ]

    with serving(stock, loading) as served:
        served.post("responses", **body)
        chat = {"messages": question(long[::-1]), "max_tokens": 2}
        served.post("chat/completions", **chat, store=False)
        served.post("chat/completions", **chat, prompt_cache_retention="in_memory")
        served.post("messages", **chat, store=False)
        served.post("completions", prompt=long, max_tokens=2, store=False)
        served.post("/api/generate", prompt=long, options={"num_predict": 2}, **unstored)
    assert not files()
    with serving(stock, loading) as served:
        assert (
            served.request("POST", "/v1/responses", body, **{"X-Mep-Prompt-Cache": "on"})[0] == 200
        )
    assert files()


def test_callers_share_no_cache_and_cannot_guess_a_prompt(stock):
    def cached(text, key="ann", **more):
        body = {"messages": question(text), "max_tokens": 1, **more}
        status, _, answer = served.request("POST", "/v1/messages", body, **{"x-api-key": key})
        assert status == 200, answer
        return json.loads(answer)["usage"]["cache_read_input_tokens"]

    with serving(stock, access=Access(keys=["ann", "bob"])) as served:
        secret = "My PIN is 4711, and I tell nobody."
        assert cached(secret) == cached(secret, "bob") == cached(secret, cache_salt="s") == 0
        assert cached(secret) > len(secret) < cached(secret, cache_salt="s")
        assert len({cached(f"My PIN is {digit}") for digit in range(10)}) == 1
        own = served.app.access.own_key  # Nobody else has it, so its reuse is exact.
        assert cached(secret, own) == 0 and cached("My PIN is 4", own) > cached("My PIN is 5", own)

        body = {"input": "Hi", "max_output_tokens": 1}
        made = served.request("POST", "/v1/responses", body, Authorization="Bearer ann")[2]
        path = f"/v1/responses/{json.loads(made)['id']}"
        for method, key, status in (
            ("GET", "bob", 404),
            ("DELETE", "bob", 404),
            ("GET", "ann", 200),
        ):
            assert served.request(method, path, Authorization=f"Bearer {key}")[0] == status


def test_the_log_holds_no_text_of_a_request_and_each_warning_once(stock, caplog):
    def shaped(**schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    call = {"function": {"name": "walrus", "arguments": "walrus"}}
    bodies = [
        *({name: "walrus!"} for name in ("tool_choice", "task", "reasoning_effort", "adapter")),
        {"temperature": "walrus"},
        {"logit_bias": {"walrus": 1}},
        {"tools": [{"name": "walrus", "parameters": "walrus"}]},
        {"tools": [{"name": "walrus"}], "tool_choice": "other"},
        {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]},
        {"messages": question([{"type": "walrus"}])},
        {"my walrus": 1, "newer_field": 1},
        shaped(type="string", format="walrus"),
        shaped(type="string", pattern="(?!walrus)"),
    ]
    caplog.set_level(logging.INFO, "mep")
    with serving(stock) as served:
        for body in bodies * 2:
            served.request("POST", "/v1/chat/completions", {"messages": HI, "max_tokens": 1} | body)
        served.post("responses", 400, input="Hi", previous_response_id="walrus")
        served.post("responses", 400, input="Hi", tools=[{"type": "walrus"}])
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == len(set(warnings)) >= 3 and "walrus" not in caplog.text
