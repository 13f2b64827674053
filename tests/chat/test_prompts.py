"""What reaches the model, on the real templates."""

import json
from dataclasses import replace

import dialects
import pytest
from dialects import DIALECTS, THINKERS
from talks import APIS, Chat, Messages, Responses, shape

from mlx_expert_pager.chat.messages import call_entry, check_messages
from mlx_expert_pager.chat.prompt import shared_length
from mlx_expert_pager.chat.request import Request
from mlx_expert_pager.chat.template import ChatTemplate
from shard_tools import mlxlm

READ = {"read": shape("path", path="string")}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": READ["read"]}}]
NUMBER = shape("n", n={"enum": [41, 42]}) | {"additionalProperties": False}


def turn(role, text, **more):
    return {"role": role, "content": text, **more}


def calling(text, *paths, **more):
    calls = [call_entry(f"id-{path}", "read", json.dumps({"path": path})) for path in paths]
    return turn("assistant", text, tool_calls=calls, **more)


def result(path):
    return turn("tool", f"[of {path}]", tool_call_id=f"id-{path}")


HI = [turn("user", "Hi")]


@pytest.fixture
def prompt_of(server, script):
    def render(name, messages, route="chat/completions", **body):
        server(name).post(route, messages=messages, max_tokens=0, **body)
        return script.prompt

    return render


def in_order(prompt, *texts):
    places = [prompt.index(text) for text in texts]
    return places == sorted(places)


@pytest.mark.parametrize("name", DIALECTS)
def test_every_system_message_reaches_the_prompt_in_its_place(name, prompt_of):
    first = [turn("system", "[one]"), turn("developer", "[two]"), turn("user", "[ask]")]
    first += [calling("", "[a]", reasoning_content="[why]"), result("[a]")]
    later = [turn("system", "[three]"), calling("", "[b]"), result("[b]"), turn("developer", "[4]")]
    before, after = (prompt_of(name, m, tools=TOOLS) for m in (first, first + later))
    assert in_order(after, "[one]", "[two]", "[ask]", "[of [a]]", "[three]", "[of [b]]", "[4]")
    assert after.startswith(before[: before.index("[of [a]]")])


@pytest.mark.parametrize("name", DIALECTS)
def test_odd_conversations_lose_nothing(name, prompt_of):
    for messages in (
        [turn("system", "[0]")],
        [turn("user", "<tool_response>[0]</tool_response>")],
        [turn("assistant", "[0]"), turn("user", "[1]"), turn("user", "[2]")],
        [
            *HI,
            turn("assistant", "[0]"),
            turn("assistant", "[1]", tool_calls=[]),
            turn("user", "[2]"),
        ],
        [turn("tool", "[0]", tool_call_id="unknown"), turn("user", "[1]")],
        [*HI, calling("[0]", "[1]"), turn("user", "[2]")],
        [*HI, turn("assistant", "[0] <think> [1] </think> [2]"), turn("user", "[3]")],
        [*HI, turn("assistant", "[0] <|channel|>final<|message|> [1] <channel|> [2]"), *HI],
        [*HI, calling(None, "[0]", "[1]"), result("[1]"), result("[0]")],
    ):
        prompt = prompt_of(name, messages, tools=TOOLS)
        marks = [f"[{n}]" for n in range(4) if f"[{n}]" in json.dumps(messages)]
        assert in_order(prompt, *marks), messages
    assert in_order(prompt, "[of [0]]", "[of [1]]")


@pytest.mark.parametrize("name", DIALECTS)
def test_text_reasoning_and_a_call_together_and_then_the_models_turn(name, prompt_of):
    history = [*HI, calling("[said]", "[a]", reasoning_content="[why]"), result("[a]")]
    prompt = prompt_of(name, history, tools=TOOLS, reasoning_effort="high")
    assert in_order(prompt, *["[why]"] * (name in THINKERS), "[said]", "[a]", "[of [a]]")
    if name.startswith("gemma"):  # Its turn goes on after a result.
        assert prompt.rindex("<|turn>model") > prompt.rindex("<turn|>")
    after = prompt_of(name, [*history, turn("assistant", "[end]"), *HI], tools=TOOLS)
    assert in_order(after, "[said]", "[of [a]]", "[end]")


@pytest.mark.parametrize("name", DIALECTS)
def test_any_schema_is_listed(name, prompt_of):
    parameters = shape(
        level={"type": "integer", "enum": [17, 23], "default": 17},
        either={"oneOf": [{"type": "string"}, {"type": "number"}], "default": 3},
        maybe=["string", "null"],
        rows={"type": "array"},
        nested={"$ref": "#/$defs/node"},
        anything={},
        type={"const": "[fixed]"},
    ) | {"$defs": {"node": shape(inner_name="string", next={"$ref": "#/$defs/node"})}}
    tools = [
        {"function": {"name": "odd", "parameters": parameters}},
        {"function": {"name": "bare"}},
    ]
    prompt = prompt_of(name, HI, tools=tools)
    assert all(word in prompt for word in ("odd", "bare", "23", "inner_name", "[fixed]"))


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_what_a_templates_own_notation_cannot_say_is_still_listed(name, prompt_of):
    todo = shape("state", state={"enum": ["[open]"]}, text={"description": "[text]"})
    one = shape(
        todos={"type": "array", "items": {"$ref": "#/$defs/todo"}},
        tags={"type": "array", "items": {"enum": ["[tag]"]}},
        pair={"type": "array", "prefixItems": [{"const": "[first]"}]},
        named={"type": "object", "additionalProperties": {"enum": ["[value]"]}},
        nested=shape(inner={"type": "string", "description": "[inner]"}),
        some={"anyOf": [{"type": "string"}, {"items": {"$ref": "#/$defs/other"}}]},
    ) | {"$defs": {"todo": todo, "other": {"const": "[other]"}}}
    either = {"anyOf": [shape("by_id", by_id="integer"), shape("by_name", by_name="string")]}
    tools = [{"name": "one", "parameters": one}, {"name": "either", "parameters": either}]
    prompt = prompt_of(name, HI, tools=tools)
    words = "[open] [text] [tag] [first] [value] [inner] [other] by_id by_name"
    assert [word for word in words.split() if word not in prompt] == []


def test_references_do_not_multiply_a_tools_length(server):
    def tokens(parameters):
        body = {"messages": HI, "tools": [{"name": "f", "input_schema": parameters}]}
        return server("gemma4").post("messages/count_tokens", **body)["input_tokens"]

    again, words = {"$ref": "#"}, {"enum": [f"word{n}" for n in range(300)]}
    assert tokens(shape(left=again, right=again, parent=again, name="string")) < 500
    many = shape(**{f"p{n}": {"$ref": "#/$defs/words"} for n in range(100)})
    assert tokens(many | {"$defs": {"words": words}}) < 20 * tokens(shape(p=words))


def test_effort_and_template_arguments_reach_the_template(prompt_of, server, script):
    for effort, level in {"high": "high", "minimal": "low", "xhigh": "high", "none": "low"}.items():
        assert f"Reasoning: {level}\n" in prompt_of("gptoss", HI, reasoning_effort=effort)
    assert "Reasoning: low" in prompt_of(
        "gptoss", HI, "messages", thinking={"type": "adaptive"}, output_config={"effort": "low"}
    )
    assert "Reasoning: high" in prompt_of(
        "gptoss", HI, "messages", output_config={"effort": "high"}
    )
    server("gptoss").post(
        "responses", input="Hi", reasoning={"effort": "high"}, max_output_tokens=1
    )
    assert "Reasoning: high" in script.prompt
    history = [*HI, turn("assistant", "Hello", reasoning_content="[why]"), *HI]
    assert "[why]" not in prompt_of("qwen3_6", history)
    assert "[why]" in prompt_of(
        "qwen3_6", history, chat_template_kwargs={"preserve_thinking": True}
    )
    history[1] = turn(
        "assistant", [{"type": "thinking", "thinking": "[why]"}, {"type": "text", "text": "Hello"}]
    )
    keeping = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # Claude Code's.
    assert "[why]" in prompt_of("qwen3_6", history, "messages", context_management=keeping)
    off = prompt_of("qwen3_6", HI, chat_template_kwargs={"enable_thinking": False})
    assert off.endswith("</think>\n\n")
    body = {"messages": HI, "chat_template_kwargs": {"tokenize": True}}
    assert "tokenize" in server("qwen3_6").post("chat/completions", 400, **body)["error"]["message"]


def test_thinking_is_the_templates_default(prompt_of):
    assert "<|think|>" not in prompt_of("gemma4", HI)
    assert "<|think|>" in prompt_of("gemma4", HI, reasoning_effort="low")
    assert prompt_of("qwen3_6", HI).endswith("<think>\n")


def test_claude_codes_billing_header_is_left_out(server, say, script):
    for number, end in enumerate((" cch=ab12f;", " cch=99e01;", " cch=0;\nBe brief.")):
        say("qwen3_6", "", "Hello")
        header = f"x-anthropic-billing-header: cc_version=2.1.7.c1a; cc_entrypoint=cli;{end}"
        texts = [header, "Be brief."][: 2 - ("\n" in end)]
        system = [{"type": "text", "text": text} for text in texts]
        usage = server("qwen3_6").post("messages", system=system, messages=HI, max_tokens=9)[
            "usage"
        ]
        assert "billing" not in script.prompt and "Be brief." in script.prompt
        assert usage["input_tokens"] == 1 or not number


@pytest.mark.parametrize("name", ["qwen3_6", "nemotron_3_nano", "gemma4_v10", "gptoss", "laguna"])
def test_a_new_question_reuses_all_up_to_where_the_template_rewrites(name, server, say, script):
    talk = Chat(server(name).url, tools=READ, thinking=name != "gemma4_v10")
    say(name, "Look." * talk.thinking, "", [("read", {"path": "a"})])
    say(name, "Seen." * talk.thinking, "Done.")
    say(name, "", "Yes.")
    talk.ask("Read" + " the" * 400)
    talk.give("text")
    cached = talk.ask("Sure?").cached
    before, now = (turn.sequence for turn in script.turns[-2:])
    # gpt-oss parts within the reply, a channel's name after its start.
    assert cached >= shared_length(before.history[:-1], now.prompt.tokens) - 2 * (name == "gptoss")


@pytest.mark.parametrize("name", DIALECTS)
def test_a_prefill_continues_the_answer(name, server, script):
    script.replies.append(" sky")
    talk = Messages(server(name).url)
    talk.history = [*HI, turn("assistant", "The blue")]
    assert talk.send().parts() == ("", " sky", [])
    before = script.prompt.removesuffix("The blue")
    assert before != script.prompt and before.count("<think>") <= before.count("</think>")
    assert before.endswith("<|channel|>final<|message|>") == (name == "gptoss")


def test_a_prefill_under_a_schema_may_be_indented(server, script):
    script.replies.append("42}")
    talk = Messages(server("qwen3").url)
    talk.history = [*HI, turn("assistant", '{\n  "n":  ')]
    shaped = {"format": {"type": "json_schema", "schema": NUMBER}}
    assert talk.send(output_config=shaped).text == "42}"


def test_blocks_that_are_text_in_another_shape(prompt_of):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    parts = [
        {"type": "text", "text": "[text]"},
        image,
        {"type": "tool_reference", "tool_name": "b"},
    ]
    source = {"type": "text", "media_type": "text/plain", "data": "[document]"}
    use = {"type": "tool_use", "id": "1", "name": "a", "input": {}}
    messages = [
        turn("user", [{"type": "document", "source": source, "title": "[title]"}]),
        turn("assistant", [use]),
        turn(
            "user",
            [{"type": "tool_result", "tool_use_id": "1", "content": parts, "is_error": True}],
        ),
    ]
    tools = [{"name": "a"}, {"name": "b", "description": "[deferred]", "defer_loading": True}]
    prompt = prompt_of("qwen3_6", messages, "messages", tools=tools)
    assert in_order(
        prompt, "[title]", "[document]", "Error: [text]", "image was left", "[deferred]"
    )


def test_thinking_in_a_turn_of_its_own_is_kept(prompt_of):
    use = {"type": "tool_use", "id": "1", "name": "a", "input": {}}
    thought = {"type": "thinking", "thinking": "[why]"}
    results = turn("user", [{"type": "tool_result", "tool_use_id": "1"}])
    messages = [*HI, turn("assistant", [thought]), turn("assistant", [use]), results]
    assert "[why]" in prompt_of("qwen3_6", messages, "messages")


@pytest.mark.parametrize(
    ("name", "before"), [("qwen3_6", "</think>\n\n"), ("gptoss", "<|channel|>final<|message|>")]
)
def test_a_continuation_of_messages_is_scored_as_the_answer(name, before, server, script):
    score = server(name).session.score(HI, "Yes")
    assert script.prompt.endswith(f"{before}Yes")
    assert "".join(token.text for token in score.tokens) == "Yes"


def test_a_bad_image_is_a_note_in_a_result_and_refused_in_a_question(server, script, prompt_of):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}
    history = [*HI, calling("", "a"), turn("tool", [image], tool_call_id="id-a")]
    assert "image was left out" in prompt_of("qwen3_6", history)
    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]}
    server("qwen3_6").post("responses", input=[*HI, call, output], max_output_tokens=1)
    assert "image was left out" in script.prompt
    refusal = server("qwen3_6").post("chat/completions", 400, messages=[turn("user", [image])])
    assert "base64" in refusal["error"]["message"]
    sound = [turn("user", [{"type": "input_audio"}])]
    refusal = server("qwen3_6").post("chat/completions", 400, messages=sound)
    assert "text only" in refusal["error"]["message"]
    searched = [*HI, turn("assistant", [{"type": "server_tool_use"}]), *HI]
    assert "server_tool_use" in prompt_of("qwen3_6", searched, "messages")  # It is not media.


@pytest.mark.parametrize("api", APIS)
def test_a_schema_is_shown_and_applies_after_the_reasoning(api, server, say, script):
    wanted = {"type": "json_schema", "schema": NUMBER}
    options = {
        Chat: {"response_format": {"type": "json_schema", "json_schema": wanted | {"name": "n"}}},
        Responses: {"text": {"format": wanted | {"name": "n"}}},
        Messages: {"output_config": {"format": wanted}},
    }[api]
    talk = api(server("qwen3_6").url, tools=READ)
    say("qwen3_6", "Look first.", "", [("read", {"path": "a"})])
    say("qwen3_6", "It {is} 42.", '{"n": 42}')
    assert talk.ask("Which?", **options).calls == [("read", {"path": "a"})]
    assert json.dumps(NUMBER) in script.prompt
    assert talk.give("42", **options).parts() == ("It {is} 42.", '{"n": 42}', [])
    say("qwen3_6", "No {tools}.", '{"n": 41}')
    assert api(server("qwen3_6").url).ask("And now?", **options).text == '{"n": 41}'
    assert in_order(script.prompt, "And now?", json.dumps(NUMBER))


def test_other_templates_refuse_and_drop_nothing(tmp_path):
    """A sample of other families, whose calls mep has no parser of its own for."""
    messages = [turn("system", "[0]"), turn("user", "[1]"), calling("[2]", "[3]", "[4]")]
    messages += [turn("tool", f"[{n + 2}]", tool_call_id=f"id-[{n}]") for n in (3, 4)]
    messages += [turn("system", "[7]"), turn("assistant", "[8]"), turn("user", "[9]")]
    others = (
        "llama3_1 mistral_v3 gemma3 phi4 deepseekv3 lfm2_2_5 qwen2_5 glm4moe olmo3_think cohere"
    )
    for name in others.split():
        dialects.write_tokenizer(tmp_path / name, replace(DIALECTS["qwen3"], template=name))
        template = ChatTemplate(mlxlm.utils.load_tokenizer(tmp_path / name, {"bos_token": "<s>"}))
        prompt = template.render(check_messages(messages), Request(tools=TOOLS))
        assert [n for n in range(10) if f"[{n}]" not in prompt] == [], name
