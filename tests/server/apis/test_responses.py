"""What only the Responses API has."""

import json

import openai
import pydantic
import pytest
from talks import Responses, shape

from mlx_expert_pager.server.apis import store

PATCH = '*** Begin\n+ say("é \\ 😀")\n' * 8


@pytest.fixture
def served(server):
    return server("qwen3_6")


@pytest.fixture
def api(served):
    return Responses(served.url).client.responses


def test_the_librarys_own_stream_and_parse(api, say):
    class Count(pydantic.BaseModel):
        n: int

    say("qwen3_6", "Count.", '{"n": 3}')
    with api.stream(model="any", input="How many?", text_format=Count) as stream:
        kinds = [event.type.removeprefix("response.") for event in stream]
        response = stream.get_final_response()
    assert response.output_parsed == Count(n=3)
    assert (kinds[:2], kinds[-1]) == (["created", "in_progress"], "completed")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    counted = api.input_tokens.count(model="any", input="Hi").input_tokens
    assert counted == api.create(model="any", input="Hi", max_output_tokens=1).usage.input_tokens


def test_previous_response_id_carries_all_but_the_instructions(api, say, script):
    tools = [{"type": "function", "name": "read", "parameters": shape(path="string")}]
    say("qwen3_6", "[why]", "[said]", [("read", {"path": "[path]"})])
    say("qwen3_6", "So.", "[answer]")
    say("qwen3_6", "", "Yes.")
    first = api.create(model="any", input="[question]", instructions="[old]", tools=tools)
    output = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "[R]"}
    options = {"model": "any", "tools": tools, "instructions": "[old]"}
    second = api.create(input=[output], previous_response_id=first.id, **options)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    api.create(model="any", input="[more]", previous_response_id=second.id)
    texts = ["[question]", "[said]", "[path]", "[R]", "[answer]", "[more]"]
    assert sorted(texts, key=script.prompt.index) == texts and "[old]" not in script.prompt
    assert api.retrieve(second.id).output == second.output
    api.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        api.retrieve(second.id)


def test_the_store_is_bounded_and_says_so(api, monkeypatch):
    monkeypatch.setattr(store, "MAX_RESPONSES", 2)
    options = {"model": "any", "input": "Hi", "max_output_tokens": 1}
    ids = [api.create(**options, store=number != 3).id for number in range(4)]
    for gone in (ids[0], ids[3], "resp_unknown"):
        with pytest.raises(openai.BadRequestError, match="keeps the last 256") as refusal:
            api.create(**options, previous_response_id=gone)
        assert refusal.value.code == "previous_response_not_found"
    assert api.create(**options, previous_response_id=ids[1]).previous_response_id == ids[1]


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss"])
def test_a_custom_tool_in_a_namespace_streams_its_text(name, server, say, script):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: [rule]"}
    custom = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "tools": [custom]}, {"type": "web_search"}]
    say(name, "", "", [("files__patch", {"input": PATCH})])
    events = server(name).post("responses", input="Edit.", tools=tools, stream=True)
    assert "[rule]" in script.prompt
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("custom_tool_call", "files", "patch")
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 20 and "".join(deltas) == call["input"] == PATCH
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "[done]"}
    server(name).post("responses", input=[call, output], tools=tools, max_output_tokens=1)
    assert script.prompt.count("*** Begin") == 8 and "[done]" in script.prompt


def test_reasoning_comes_back_by_its_summary_its_token_or_its_id(served, say, script):
    say("qwen3_6", "[why]", "", [("read", {})])
    body = {"tools": [{"type": "function", "name": "read"}], "max_output_tokens": 60}
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    thought, call = served.post("responses", input="Go.", **body, **asked)["output"]
    assert thought["summary"] == [{"type": "summary_text", "text": "[why]"}]
    output = {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}
    for form in (
        thought | {"encrypted_content": None},
        thought | {"summary": []},
        {"type": "item_reference", "id": thought["id"]},
    ):
        items = [{"role": "user", "content": "Go."}, form, call, output]
        served.post("responses", input=items, **body | {"max_output_tokens": 1})
        assert "[why]" in script.prompt


def test_a_call_that_the_limit_cuts_is_never_complete(served, say):
    say("qwen3_6", "", "", [("write", {"text": " the" * 200})])
    tools = [{"type": "function", "name": "write", "parameters": shape(text="string")}]
    events = served.post("responses", input="Go.", tools=tools, stream=True, max_output_tokens=80)
    response = events[-1]["response"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["incomplete"]
    assert not any(event["type"] == "response.output_item.done" for event in events)


def test_no_field_of_any_type_breaks_it(served):
    fields = "input instructions tools tool_choice reasoning text previous_response_id include "
    fields += "metadata model max_output_tokens chat_template_kwargs"
    items = [
        {"type": kind, **dict.fromkeys(keys, value)}
        for kind in ("message", "reasoning", "function_call", "custom_tool_call", "namespace", None)
        for keys, value in (
            (["role", "name", "id"], "user"),
            (["content", "summary", "tools"], [3]),
        )
    ]
    odd = [-1, "\ud800", [], [None], {"type": []}, {"format": {"type": "json_schema"}}]
    cases = [{field: value} for field in fields.split() for value in odd]
    cases += [{field: [item]} for field in ("input", "tools") for item in items]
    for case in cases:
        body = {"input": "Hi", "max_output_tokens": 1} | case
        status, _, text = served.request("POST", "/v1/responses", body)
        assert status in (200, 400) and json.loads(text), case
