"""Each request option is honoured or refused, and errors come in each API's own words."""

import json
import re
import shutil

import openai
import pytest
from dialects import DIALECTS, ONE_OF_EACH, THINKERS
from serving import serving
from talks import APIS, Chat, Messages, Responses, shape

import mlx_expert_pager as mep

HI = [{"role": "user", "content": "Hi"}]
CLOSED = {"additionalProperties": False}
PICK = shape("colour", "n", colour={"enum": ["red", "blue"]}, n={"enum": [1, 2]}) | CLOSED
TOOLS = {"pick": PICK, "other": shape() | CLOSED}
RED = ("pick", {"colour": "red", "n": 1})


def in_format(schema, **more):
    wrapped = {"name": "n", "schema": schema, **more}
    return {"response_format": {"type": "json_schema", "json_schema": wrapped}}


def functions(**flags):
    return [{"name": name, "parameters": schema, **flags} for name, schema in TOOLS.items()]


def is_a_pick(value):
    return value in [{"colour": colour, "n": n} for colour in ("red", "blue") for n in (1, 2)]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_forced_call_and_a_schema_hold_even_for_random_weights(name, server, script, say):
    talk = Chat(server(name).url, tools=TOOLS)
    options = {"seed": 1, "extra_body": {"reasoning_budget": 3}}
    named = {"type": "function", "function": {"name": "pick"}}
    said = talk.ask("Pick.", tool_choice=named, **options)
    ((tool, arguments),) = said.calls
    assert (tool, said.text, talk.ending) == ("pick", "", "tool_calls") and is_a_pick(arguments)
    replies = [script.turns[-1].sequence]
    said = Chat(server(name).url).ask("Pick.", **in_format(PICK), **options)
    assert is_a_pick(json.loads(said.text))
    if name == "gptoss":
        decode = server(name).session.engine.tokenizer.decode
        call, answer = (decode(s.history) for s in (*replies, script.turns[-1].sequence))
        assert re.search(r"assistant(<\|channel\|>commentary to=| to=\S+<\|channel\|>comm)", call)
        assert re.search(r"assistant<\|channel\|>final[^{]*<\|message\|>{", answer)
    # The grammar also lets the model write as it was taught to.
    reasoning = "Red, then." * (name in THINKERS)
    say(name, reasoning, "", [RED])
    assert talk.give("ok", tool_choice="required").parts() == (reasoning, "", [RED])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_strict_tool_is_held_to_its_schema_once_it_is_called(name, server, script, say):
    tools = [{"type": "function", "function": function} for function in functions(strict=True)]
    say(name, "", "Picking.", [RED])
    assert Chat(server(name).url).ask("Pick.", tools=tools).parts() == ("", "Picking.", [RED])
    say(name, "", "", [("pick", {"colour": "green", "n": 1})])
    body = {"messages": HI, "tools": tools, "reasoning_effort": "low"}
    assert "schema" in server(name).post("chat/completions", 400, **body)["error"]["message"]


def test_a_forced_call_may_repeat_unless_loops_are_broken(server, model, say):
    def poll(served):
        talk = Chat(served.url, tools=TOOLS)
        for _ in range(5):
            say("qwen3_coder", "", "", [RED])
        talk.ask("Pick.", tool_choice="required")
        for result in ("pending", "same", "same"):
            assert talk.give(result, tool_choice="required").calls == [RED]
        return talk

    assert poll(server("qwen3_coder")).give("same", tool_choice="required").calls == [RED]
    with serving(model("qwen3_coder"), defaults={"break_loops": True}) as served:
        talk = poll(served)
        with pytest.raises(openai.BadRequestError, match="schema could not be followed"):
            talk.give("same", tool_choice="required")
        assert talk.send(tool_choice="required", temperature=0).calls == [("other", {})]


@pytest.mark.parametrize("api", APIS)
def test_one_call_at_most_or_none(api, server, script, say):
    one, none = {"parallel_tool_calls": False}, {"tool_choice": "none"}
    if api is Messages:
        one = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
        none = {"tool_choice": {"type": "none"}}
    for options, calls in (({}, [RED, RED]), (one, [RED]), (none, [])):
        say("qwen3", "", "Here.", [RED, RED])
        said = api(server("qwen3").url, True, TOOLS).ask("Pick.", **options)
        assert said.parts() == ("", "Here.", calls)
    assert "colour" not in script.prompt


def test_allowed_tools(server, script):
    flat = {"mode": "required", "tools": [{"type": "function", "name": "other"}]}
    nested = flat | {"tools": [{"type": "function", "function": {"name": "other"}}]}
    for api, choice in ((Responses, flat), (Chat, {"allowed_tools": nested})):
        talk = api(server("qwen3_coder").url, tools=TOOLS)
        said = talk.ask("Go.", tool_choice={"type": "allowed_tools", **choice})
        assert said.calls == [("other", {})]
    hosted = {"type": "web_search"}
    tools = [{"type": "namespace", "name": "n", "tools": functions()}, hosted]
    allowed = [{"type": "function", "namespace": "n", "name": "other"}, hosted]
    choice = {"type": "allowed_tools", "tools": allowed}
    body = {"input": "Go.", "tools": tools, "tool_choice": choice, "max_output_tokens": 0}
    server("qwen3_coder").post("responses", **body)
    assert "n__other" in script.prompt and "n__pick" not in script.prompt


def test_the_older_functions(server, script, say):
    post, messages = server("qwen3").post, list(HI)
    say("qwen3", "", "", [RED, RED])
    (choice,) = post("chat/completions", messages=messages, functions=functions())["choices"]
    assert choice["finish_reason"] == "function_call"
    assert json.loads(choice["message"]["function_call"]["arguments"]) == RED[1]
    messages += [choice["message"], {"role": "function", "name": "pick", "content": "[result]"}]
    body = {"functions": functions(), "function_call": {"name": "other"}, "reasoning_budget": 0}
    (choice,) = post("chat/completions", messages=messages, **body)["choices"]
    assert choice["message"]["function_call"]["name"] == "other"
    assert '"red"' in script.prompt.partition("Hi")[2] and "[result]" in script.prompt


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gptoss", "gemma4", "glm4_7"])
def test_a_reasoning_budget_ends_the_reasoning_and_the_answer_follows(name, server, script):
    start = DIALECTS[name].thought[0]
    script.replies.append(lambda prompt: opening(prompt, start) + " the" * 60)
    talk = Messages(server(name).url, streamed=True)
    said = talk.ask("Think.", thinking={"type": "enabled", "budget_tokens": 20})
    assert 12 <= said.reasoning.count("the") <= 20
    assert (said.reasoning + said.text).count("the") == 60 and "<" not in said.text


def test_reasoning_that_follows_text_is_ended_too(server, script):
    again = "<|end|><|start|>assistant<|channel|>analysis<|message|>"
    script.replies.append(f"<|channel|>commentary<|message|>Well, now.{again} the the")
    talk = Messages(server("gptoss").url, streamed=True)
    said = talk.ask("Think.", thinking={"type": "enabled", "budget_tokens": 1})
    assert not said.reasoning and said.text.count("the") == 2 and "<" not in said.text


def opening(prompt, start):
    return "" if prompt.rstrip().endswith(start.strip()) else start


def test_no_tokens_at_all_warms_the_cache(server):
    body = {"messages": [{"role": "user", "content": "Read this ahead. " * 9}], "max_tokens": 0}
    first, second = (server("qwen3_6").post("messages", **body) for _ in range(2))
    assert (first["content"], first["stop_reason"]) == ([], "max_tokens")
    assert (first["usage"]["output_tokens"], second["usage"]["input_tokens"]) == (0, 1)


def test_a_prompt_that_is_too_long_in_each_apis_words(server):
    post, long = server("qwen3").post, [{"role": "user", "content": " the" * 5000}]
    count = post("messages/count_tokens", messages=long)["input_tokens"]
    error = post("messages", 400, messages=long, max_tokens=9, stream=True)["error"]
    assert error["message"] == f"prompt is too long: {count} tokens > 4096 maximum"
    error = post("chat/completions", 400, messages=long)["error"]
    assert "maximum context length is 4096 tokens" in error["message"]
    failed = post("responses", input=long, stream=True)[-1]
    assert failed["type"] == "response.failed"
    for one in (error, post("responses", 400, input=long)["error"], failed["response"]["error"]):
        assert one["code"] == "context_length_exceeded"


def test_a_reply_that_fills_the_context_in_each_apis_words(model, script):
    with serving(model("qwen3"), {"context": 32}) as served:
        talks = [api(served.url) for api in APIS]
        for talk in talks:
            script.replies.append(" the" * 40)
            talk.ask("Hi")
    assert [t.ending for t in talks] == ["length", "incomplete", "model_context_window_exceeded"]


def test_what_cannot_be_used_is_refused_with_its_cause(server, caplog):
    served = server("qwen3_coder")

    def refusal(**body):
        return served.post("chat/completions", 400, **{"messages": HI} | body)["error"]["message"]

    wide = shape(**{f"p{n}": "integer" for n in range(500)})
    assert "500 optional properties" in refusal(**in_format(wide))
    unique = {"type": "array", "items": {"enum": [1]}, "uniqueItems": True, "maxItems": 1}
    assert "uniqueItems" in refusal(**in_format(unique, strict=True))
    answer = served.post("chat/completions", messages=HI, **in_format(unique))
    assert json.loads(answer["choices"][0]["message"]["content"]) in ([], [1])
    assert re.search("not enforced.*uniqueItems", caplog.text)
    status, _, text = served.request("POST", "/v1/messages", '{"messages":\n [}')
    assert status == 400 and "line 2 column 3" in text
    call = {"id": "1", "function": {"name": "pick", "arguments": '{"colour": '}}
    message = refusal(messages=[*HI, {"role": "assistant", "tool_calls": [call]}])
    assert "messages[1].tool_calls[0]" in message and "template" not in message
    assert "no adapter" in refusal(adapter="mine", stream=True)


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "string", "pattern": r"^(?!\.)\w+$"}, "a", "look-ahead"),  # As zod's for email.
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 7, "range"),
        ({"type": "number", "maximum": 1.7e308}, 0.5, "range"),
    ],
)
def test_a_value_that_cannot_be_enforced_is_noted_unless_strict(
    schema, value, cause, server, say, caplog
):
    served, schema = server("qwen3_coder"), shape("pattern", pattern=schema)
    say("qwen3_coder", "", json.dumps(wanted := {"pattern": value}))
    assert json.loads(Chat(served.url).ask("Go.", **in_format(schema)).text) == wanted
    say("qwen3_coder", "", "", [("f", wanted)])
    talk = Chat(served.url, tools={"f": schema})
    assert talk.ask("Go.", tool_choice="required").calls == [("f", wanted)]
    assert "not enforced" in caplog.text
    refusal = served.post("chat/completions", 400, messages=HI, **in_format(schema, strict=True))
    assert cause in refusal["error"]["message"]


def test_a_strict_call_needs_what_each_part_of_its_schema_requires(server, say):
    both = {"allOf": [shape("a", a="integer"), shape("b", b="integer")]}
    tools = [{"name": "f", "strict": True, "parameters": shape("v", v=both)}]
    for value, status in (({"a": 1}, 400), ({"b": 2}, 400), ({"a": 1, "b": 2}, 200)):
        say("qwen3_coder", "", "", [("f", {"v": value})])
        server("qwen3_coder").post("chat/completions", status, messages=HI, tools=tools)


def test_the_models_own_sampling(model, tmp_path, script, cli):
    folder = shutil.copytree(model("qwen3"), tmp_path / "model")
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    (folder / "generation_config.json").write_text(json.dumps(settings))

    def used():
        request = script.turns[-1].sequence.request
        return request.temperature, request.top_k, request.top_p

    with serving(folder, {"sampling": "model"}, defaults={"top_p": 0.5}) as served:
        served.post("chat/completions", messages=HI, max_tokens=1)
        assert used() == (0.6, 20, 0.5)
        served.post("messages", messages=HI, max_tokens=1, temperature=0, top_p=1)
        assert used() == (0, 20, 1)
    with serving(folder, {"sampling": "greedy"}) as served:
        served.post("responses", input="Hi", max_output_tokens=1)
        assert used() == (0, 0, 1)
    small = ["--resident", 1, "--max-tokens", 1]
    for command, wanted in (
        (["chat", folder], (0.6, 20, 0.95)),
        (["chat", folder, "--sampling", "greedy"], (0, 0, 1)),
        (["run", folder, "Hi"], (0.6, 20, 0.95)),
        (["run", folder, "Hi", "--top-k", 5], (0.6, 5, 0.95)),
    ):
        cli(*command, *small, stdin="Hi\n")
        assert used() == wanted
    with mep.Session(folder, resident=1) as session:
        session.chat("Hi", max_tokens=1)
        assert used() == (0.6, 20, 0.95)
    with pytest.raises(mep.PagerError, match="sampling"):
        mep.load(folder, sampling="model")
