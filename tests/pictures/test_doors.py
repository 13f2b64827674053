"""Every way in to a model that sees, with real chat templates, and what is refused."""

import base64
import json
import subprocess
import sys

import openai
import pytest
import tiny
from dialects import DIALECTS
from PIL import Image
from seeing import data_url, picture
from serving import HI, LOADING, serving

import mlx_expert_pager as mep
from mlx_expert_pager.errors import UsageError
from mlx_expert_pager.pictures import FIRST_PICTURE_ID, MAX_PICTURES, Picture

FEW = {"max_tokens": 3, "temperature": 0}


@pytest.fixture
def file(tmp_path):
    return picture(tmp_path, 1)


@pytest.fixture(scope="module")
def session(talker):
    with mep.Session(talker("qwen3_6"), **LOADING) as opened:
        yield opened


def shown(script):
    """The digests of the last prompt's pictures."""
    return [placed.picture.digest for placed in script.turns[-1].sequence.prompt.pictures]


def digests(*files):
    return [Picture.open(file).digest for file in files]


def test_run_and_the_chat(talker, cli, script, file, tmp_path, encoded):
    other, flags = picture(tmp_path, 2), ["--resident", 1, "--max-tokens", 2]
    cli("run", talker("gemma4"), "What?", "--image", file, "--image", other, *flags)
    assert shown(script) == digests(file, other)
    lines = f"/image {file}\nWhat?\n'{other}' And this?\n/retry\nThanks\n"
    cli("chat", talker("gemma4"), *flags, stdin=lines)
    assert shown(script) == digests(file, other) and len(encoded) == 4
    cli("chat", "--continue", stdin="Again\n")
    assert shown(script) == digests(file, other)


def test_python_takes_paths_bytes_and_images(session, script, file):
    forms = [file, str(file), file.read_bytes(), Image.open(file)]
    replies = [session.conversation().chat("What?", images=[form], **FEW) for form in forms]
    assert len({tuple(reply.tokens) for reply in replies}) == 1 == len(shown(script))
    assert session.count_tokens("What?", images=[file]) == replies[0].stats.prompt_tokens


def test_a_picture_stands_where_the_template_would_put_it(session, script, file):
    parts = [
        {"type": "text", "text": "Look: "},
        {"type": "image", "image": file},
        {"text": "Well?"},
    ]
    session.chat([{"role": "user", "content": parts}], **FEW)
    prompt = script.turns[-1].sequence.prompt
    (placed,), decode = prompt.pictures, session.engine.tokenizer.decode
    assert decode(prompt.tokens[: placed.start - 1]).endswith("<|im_start|>user\nLook: ")
    assert (prompt.tokens[placed.start - 1], prompt.tokens[placed.end]) == (1, 2)
    assert decode(prompt.tokens[placed.end + 1 :]).startswith("Well?<|im_end|>")
    assert min(prompt.tokens[placed.start : placed.end]) >= FIRST_PICTURE_ID


def test_a_function_may_return_a_picture(session, script, file):
    def screenshot() -> Image.Image:
        """Look at the screen."""
        return Image.open(file)

    write = DIALECTS["qwen3_6"].write
    script.replies.append(lambda prompt: write(prompt, "", "", [("screenshot", {})]))
    script.replies.append(lambda prompt: write(prompt, "", "Blots."))
    assert session.conversation().chat("Look.", tools=[screenshot]).text == "Blots."
    assert len(shown(script)) == 1


def test_a_picture_is_encoded_once_for_each_salt(session, tmp_path, encoded):
    file, chat = picture(tmp_path, 7), session.conversation()
    chat.chat("What?", images=[file, file], **FEW)
    chat.chat("And now?", images=[file], repetition_penalty=1.1, **FEW)
    reply = session.conversation("Be brief.").chat("What?", images=[file], **FEW)
    assert len(encoded) == 1 and reply.stats.cached_tokens < 32
    session.conversation().chat("What?", images=[file], cache_salt="another", **FEW)
    assert len(encoded) == 2


@pytest.mark.parametrize("name", ["qwen3_6", "gemma4"])
def test_a_saved_conversation_keeps_its_pictures(name, talker, file, tmp_path, encoded):
    with mep.Session(talker(name), **LOADING) as first:
        first.chat("What?", images=[file], **FEW)
        first.save(tmp_path / "chat")
        wanted = first.chat("Sure?", **FEW)
    file.unlink()
    with mep.Session(talker(name), **LOADING) as second:
        reply = second.resume(tmp_path / "chat").chat("Sure?", **FEW)
    assert reply.tokens == wanted.tokens and reply.stats.cached_tokens > 60 and len(encoded) == 1


def test_drafts_change_no_answer(talker, session, file):
    options = {"images": [file], "max_tokens": 24, "temperature": 0}
    wanted = session.conversation().chat("a b a b a b", **options)
    drafting = LOADING | {"speculation": "on", "draft_model": talker("qwen3_6")}
    with mep.Session(talker("qwen3_6"), **drafting) as other:
        assert other.chat("a b a b a b", **options).tokens == wanted.tokens


@pytest.mark.parametrize("name", ["qwen3_6", "gemma4", "gemma4_v10"])
def test_every_api_in_a_message_and_in_a_result(name, talker, script, file):
    url, data = data_url(file), base64.b64encode(file.read_bytes()).decode()
    part, item = (
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "input_image", "image_url": url},
    )
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    function = {"name": "look", "arguments": "{}"}
    calls = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
    }
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    items = [{"type": "function_call", "call_id": "1", **function}]
    items.append({"type": "function_call_output", "call_id": "1", "output": [item]})
    ollama = {"options": {"num_predict": 1}, "stream": False}
    ollama_calls = {"role": "assistant", "tool_calls": [{"function": function | {"arguments": {}}}]}

    def user(*parts):
        return {"role": "user", "content": list(parts)}

    with serving(talker(name)) as served:
        with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
            for messages in (
                [user(part)],
                [*HI, calls, {"role": "tool", "tool_call_id": "1", "content": [part]}],
            ):
                client.chat.completions.create(model=name, messages=messages, max_tokens=1)
            for given in ([user(item)], [*HI, *items]):
                first = client.responses.create(model=name, input=given, max_output_tokens=1)
            client.responses.create(
                model=name, input="And?", previous_response_id=first.id, max_output_tokens=1
            )
        for messages in ([user(block)], [*HI, use, user(result)]):
            usage = served.post("messages", messages=messages, max_tokens=1)["usage"]
        counted = served.post("messages/count_tokens", messages=messages)["input_tokens"]
        assert counted == usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        for role, before in (("user", []), ("tool", [*HI, ollama_calls])):
            served.post("/api/chat", messages=[*before, {"role": role, "images": [data]}], **ollama)
        served.post("/api/generate", prompt="What?", images=[data], **ollama)
    seen = [[p.picture.digest for p in turn.sequence.prompt.pictures] for turn in script.turns]
    assert seen == [digests(file)] * 10


def test_bad_pictures_are_refused_before_anything_runs(session, script, file, encoded):
    cut, chat = file.read_bytes()[:-2000], session.conversation()
    with pytest.raises(UsageError, match="damaged"):
        chat.stream("What?", images=[cut])
    with pytest.raises(UsageError, match=f"may have {MAX_PICTURES}"):
        chat.stream("What?", images=[file] * (MAX_PICTURES + 1))
    with pytest.raises(mep.ContextError, match="--context"):
        chat.stream("What?", images=[file] * MAX_PICTURES)
    assert not (script.turns or encoded or chat.messages)
    chat.chat([*HI, {"role": "tool", "content": "", "images": [cut, b"text"]}], **FEW)
    assert script.prompt.count("left out here. The picture is damaged") == 2


def test_a_model_that_cannot_see_says_so_and_an_agent_goes_on(stock, script, file):
    asked = {"role": "user", "content": "What?", "images": [file]}
    with mep.Session(stock, **LOADING) as blind:
        with pytest.raises(UsageError, match="can't see pictures"):
            blind.chat([asked])
        blind.chat(
            [asked, {"role": "assistant", "content": "Hm."}, *HI, asked | {"role": "tool"}], **FEW
        )
    assert script.prompt.count("can't see pictures") == 2


def test_without_the_extra_the_message_says_how_to_add_it(session, file, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    with pytest.raises(UsageError, match=r"pip install.*uv tool install"):
        session.chat([{"role": "user", "content": "", "images": [file]}])


TEXT_ONLY = """
import json, sys, mlx_expert_pager as mep
with mep.Session(sys.argv[1], "2GB") as session:
    session.chat("Hi", max_tokens=2)
    print(json.dumps([*sys.modules, *session.runtime.statement()]))
"""


def test_a_text_only_run_loads_none_of_it(talker):
    output = subprocess.check_output([sys.executable, "-c", TEXT_ONLY, talker("qwen3_6")])
    assert not {"mlx_vlm", "pillow_heif", "pictures", "vision"} & {*json.loads(output)}


def test_a_picture_is_refused_under_an_adapter_that_changes_the_tower(talker, file, tmp_path):
    width, weights = tiny.WIDTH, {}
    for target in ("language_model.layers.0.mlp.shared_expert.up_proj", "visual.blocks.0.attn.qkv"):
        for half, size in (("A", (2, width)), ("B", (width, 2))):
            weights[f"base_model.model.model.{target}.lora_{half}.weight"] = tiny.mx.ones(size) / 99
    tiny.mx.save_safetensors(str(tmp_path / "adapter_model.safetensors"), weights)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    with mep.Session(talker("qwen3_6"), resident=1, adapters={"code": tmp_path}) as session:
        assert session.chat("Hi", adapter="code", max_tokens=1).tokens
        shown = {"images": [file], "max_tokens": 1}
        for choice in ({"adapter": "code"}, {"task": "code"}):
            with pytest.raises(mep.PagerError, match="changes how pictures are read"):
                session.chat("Look", **shown, **choice)
        assert session.chat("Look", **shown, adapter="none").tokens
