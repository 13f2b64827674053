"""Fields and blocks beyond the common ones are honoured or refused."""

import base64
import json

import anthropic
import pytest
from PIL import Image
from serving import HI, serving
from talks import shape

import mlx_expert_pager as mep
from mlx_expert_pager.chat.prompt import PromptBuilder
from mlx_expert_pager.pictures import Picture

ONE = {"max_tokens": 1}


@pytest.fixture
def post(server):
    return server("qwen3").post


def test_continue_final_message(post, script):
    begun = {"messages": [*HI, {"role": "assistant", "content": "The answer"}], **ONE}
    post("chat/completions", **begun, continue_final_message=True, add_generation_prompt=False)
    assert script.prompt.endswith("The answer")
    post("chat/completions", **begun)
    assert not script.prompt.endswith("The answer")
    post("chat/completions", 400, **begun, add_generation_prompt=False)
    post("chat/completions", 400, messages=HI, continue_final_message=True)
    for flag in ("prefix", "partial"):
        marked = [*HI, {"role": "assistant", "content": "The answer", flag: True}]
        post("chat/completions", messages=marked, **ONE)
        assert script.prompt.endswith("The answer")
        assert flag in post("responses", 400, input=marked)["error"]["message"]


def test_a_schema_is_honoured_wherever_it_stands(post, script):
    schema = shape("a", a="boolean")
    for given in ({"schema": schema}, {"json_schema": {"schema": schema}}):
        post(
            "chat/completions", messages=HI, response_format=given | {"type": "json_object"}, **ONE
        )
        assert script.turns[-1].sequence.request.schema == schema
        post("chat/completions", 400, messages=HI, response_format=given, **ONE)
    unique = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
    refusal = post("messages", 400, messages=HI, output_config={"format": unique}, **ONE)
    assert "uniqueItems" in refusal["error"]["message"]


def test_a_tool_that_only_its_makers_models_know_is_refused_unless_it_is_hosted(post, script):
    for route, body, hosted, others in (
        (
            "responses",
            {"input": "Hi", "max_output_tokens": 1},
            ["web_search_preview", "tool_search", "image_generation", "mcp"],
            ["shell", "local_shell", "apply_patch", "computer_use_preview"],
        ),
        (
            "messages",
            {"messages": HI, **ONE},
            ["web_search_20250305", "tool_search_tool_regex", "mcp_toolset"],
            ["bash_20250124", "text_editor_20250728", "memory_20250818"],
        ),
    ):
        tools = [{"type": kind, "name": kind} for kind in (*hosted, "custom")]
        post(route, **body, tools=tools)
        assert script.turns[-1].sequence.request.names == ["custom"]
        for kind in others:
            refusal = post(route, 400, **body, tools=[{"type": kind, "name": "t"}])
            assert kind in refusal["error"]["message"]


def test_a_field_that_would_change_the_answer_is_never_ignored(post):
    bodies = {
        "chat/completions": {"messages": HI, **ONE},
        "completions": {"prompt": "Hi", **ONE},
        "responses": {"input": "Hi", "max_output_tokens": 1},
        "messages": {"messages": HI, **ONE},
    }
    refused = {"min_tokens": 5, "guided_regex": "a", "best_of": 2, "temprature": 0, "think": False}
    refused |= {"temp": 0, "n_predict": 0, "max_new_tokens": 0, "repeat_penalty": 0.0, "top_a": 1}
    for route, body in bodies.items():
        for name, value in refused.items():
            assert name in post(route, 400, **body | {name: value})["error"]["message"]
        post(route, **body, best_of=1, ignore_eos=False, user="u", a_newer_field=1)
        post(route, **body, min_tokens=0, mirostat=0, top_a=0, dry_multiplier=0.0, top_logprobs=0)
    post("responses", **bodies["responses"], text={"verbosity": "low"})
    for route, other in (
        ("chat/completions", {"system": "Be brief."}),
        ("chat/completions", {"modalities": ["text", "audio"]}),
        ("completions", {"suffix": "end"}),
        ("responses", {"max_tokens": 5}),
        ("responses", {"truncation": "auto"}),
        ("messages", {"stop": ["a"]}),
        (
            "messages",
            {"context_management": {"edits": [{"type": "compact", "trigger": {"value": 9}}]}},
        ),
        ("messages", {"mcp_servers": [{"name": "s"}]}),
    ):
        assert next(iter(other)) in post(route, 400, **bodies[route] | other)["error"]["message"]


def test_each_way_to_turn_thinking_off(post, script):
    ways = {"thinking": [False, {"type": "disabled"}], "reasoning": [{"effort": "none"}]}
    for way in ({name: value} for name, values in ways.items() for value in values):
        post("chat/completions", messages=HI, **ONE, **way)
        assert script.prompt.endswith("</think>\n\n")


def test_a_tool_is_offered_from_its_addition_to_its_removal(post, script, say):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    def offered(*turns):
        post("messages", messages=[*HI, *turns], tools=tools, **ONE)
        return set(script.turns[-1].sequence.request.names)

    tools = [{"name": "read", "input_schema": shape()}]
    tools.append({"name": "late", "description": "[late]", "defer_loading": True})
    inline = {"name": "new", "description": "[new]", "input_schema": shape(path="string")}
    added = [
        change("addition", type="tool_reference", name="late"),
        change("addition", type="tool_definition", definition=inline),
        change("addition", type="mcp_toolset_reference", server_name="theirs"),
    ]
    assert offered(*added) == {"read", "late", "new"}
    before, _, after = script.prompt.partition("Hi")
    assert all(text in after and text not in before for text in ("[late]", "[new]"))
    removed = change("removal", type="tool_reference", name="new")
    assert offered(*added, removed) == {"read", "late"}
    assert "new" in offered(*added, removed, change("addition", type="tool_reference", name="new"))
    say("qwen3", "", "", [("new", {"path": "a"})])
    (use,) = post("messages", messages=[*HI, *added], tools=tools, max_tokens=99)["content"]
    assert (use["name"], use["input"]) == ("new", {"path": "a"})
    unknown = change("addition", type="tool_reference", name="none")
    assert "not among" in post("messages", 400, messages=[*HI, unknown], **ONE)["error"]["message"]


def test_no_block_of_the_protocol_is_taken_for_media(post, script):
    found = {"type": "web_search_result", "title": "[title]", "encrypted_content": "[opaque]"}
    blocks = [
        {"type": "compaction", "content": "[summary]"},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "[query]"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [found]},
    ]
    note = {"role": "system", "content": "[passing]", "clear_at": "next_user_message"}
    post("messages", messages=[*HI, note, {"role": "assistant", "content": blocks}, *HI], **ONE)
    shown = [w for w in ("summary", "query", "title", "opaque", "passing") if w in script.prompt]
    assert shown == ["summary", "query", "title"]


def test_a_huge_prompt_gets_the_context_error_whatever_the_budget(model, monkeypatch):
    def full(nbytes):
        raise mep.BudgetError("Use --budget 9GB.", 9 * 10**9)

    with serving(model("qwen3")) as served:
        monkeypatch.setattr(served.session.engine, "charge", lambda *charge: full(charge[-1]))
        for messages in (
            [{"role": "user", "content": "word " * 200_000}],
            [{"role": "user", "content": "word " * 2_000_000}],
            HI * 30_000,
        ):
            error = served.post("chat/completions", 400, messages=messages)["error"]
            assert error["code"] == "context_length_exceeded"
            error = served.post("messages", 400, messages=messages, **ONE)["error"]
            assert error["message"].startswith("prompt is too long")


def test_the_list_of_models_is_as_anthropics_library_requires(server):
    (entry,) = json.loads(server("qwen3").request("GET", "/v1/models")[2])["data"]
    assert anthropic.types.ModelInfo.model_validate(entry).lifecycle == "active"


def test_every_api_hands_over_pictures_and_none_reads_a_path(post, monkeypatch, tmp_path):
    Image.new("RGB", (8, 6), "red").save(path := tmp_path / "red.png")
    data = base64.b64encode(path.read_bytes()).decode()
    seen, build = [], PromptBuilder.chat

    def text_only(builder, messages, *more, **named):
        seen[:] = [*messages[-1].get("images", ()), messages[-1]["content"]]
        return build(builder, HI, *more, **named)

    def requests(value, url, result=False):
        def message(part):
            return [*HI, {"role": role, "content": [part]}]

        role = "tool" if result else "user"
        block = {"type": "image", "source": {"type": "base64", "data": value}}
        block = {"type": "tool_result", "content": [block]} if result else block
        item = {"type": "input_image", "image_url": url}
        output = [*HI, {"type": "function_call_output", "call_id": "1", "output": [item]}]
        ollama = {"role": role, "images": [value]}
        yield (
            "chat/completions",
            {"messages": message({"type": "image_url", "image_url": {"url": url}}), **ONE},
        )
        yield "chat/completions", {"messages": message({"type": "image", "image": value}), **ONE}
        yield "chat/completions", {"messages": [*HI, ollama], **ONE}
        yield "messages", {"messages": [*HI, {"role": "user", "content": [block]}], **ONE}
        yield "responses", {"input": output if result else message(item), "max_output_tokens": 1}
        yield (
            "/api/chat",
            {"messages": [*HI, ollama], "options": {"num_predict": 1}, "stream": False},
        )

    monkeypatch.setattr(PromptBuilder, "chat", text_only)
    for result in (False, True):
        for route, body in requests(data, f"data:image/png;base64,{data}", result):
            post(route, **body)
            assert seen[0] == Picture.open(path), route
    for route, body in requests(str(path), path.as_uri()):
        assert "reads no file" in json.dumps(post(route, 400, **body))
    for route, body in requests(str(path), path.as_uri(), result=True):
        if "images" not in str(body):
            post(route, **body)
            assert "left out" in seen[0]
