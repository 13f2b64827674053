"""From a reply's text to its reasoning, answer and calls."""

import functools
import importlib
import json
import random
import re

import dialects
import pytest
from dialects import DIALECTS, ONE_OF_EACH, THINKERS, Raw
from talks import shape

from mlx_expert_pager.chat.formats.base import State, Style
from mlx_expert_pager.chat.formats.delegated import Delegated
from mlx_expert_pager.chat.messages import call_entry
from mlx_expert_pager.chat.parser import Parser
from mlx_expert_pager.chat.request import Request
from mlx_expert_pager.chat.template import ChatTemplate
from shard_tools import mlxlm

HI = [{"role": "user", "content": "Hi"}]
UNQUOTED = [name for name, d in DIALECTS.items() if '"' not in d.call("f", {"key": "text"})]


class Reading:
    """One reply on one template, whose only tool is `f`."""

    def __init__(self, template, name, parameters=None, **options):
        self.template, self.dialect = template, DIALECTS[name]
        tools = [{"name": "f", "parameters": parameters or shape()}]
        self.request = Request(tools=tools, thinking=True, **options)
        self.prompt = template.render(HI, self.request)

    def write(self, *parts):
        return self.dialect.write(self.prompt, *parts)

    def parse(self, *pieces, cut=False):
        """It also checks that the chunks add up to the whole."""
        parser = self.template.parser(self.request, self.template.state_after(self.prompt))
        self.chunks = [chunk for piece in pieces for chunk in parser.feed(piece)]
        self.early = len(self.chunks)
        self.chunks += parser.close(cut)
        found, deltas = parser.found, [chunk.call for chunk in self.chunks if chunk.call]
        assert "".join(chunk.text for chunk in self.chunks) == found.text
        assert "".join(chunk.reasoning for chunk in self.chunks) == found.reasoning
        for call in found.calls:
            ours = [delta for delta in deltas if delta.id == call.id]
            assert "".join(delta.arguments for delta in ours) == call.arguments_json
            assert [d.first for d in ours] == [d.last for d in ours][::-1] and ours[0].first
        self.json = [call.arguments_json for call in found.calls]
        return found.reasoning, found.text, [(call.name, call.arguments) for call in found.calls]

    def arguments(self, **written):
        _, text, [(_, arguments)] = self.parse(*self.write("", "", [("f", written)]))
        assert text == ""
        return arguments


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    @functools.cache
    def template(name):
        dialects.write_tokenizer(folder := tmp_path_factory.mktemp(name), DIALECTS[name])
        return ChatTemplate(mlxlm.utils.load_tokenizer(folder))

    return lambda name, *given, **options: Reading(template(name), name, *given, **options)


def cut_up(text, dice):
    places = sorted(dice.sample(range(len(text) + 1), min(len(text), dice.choice([1, 4, 30]))))
    return [text[start:end] for start, end in zip([0, *places], [*places, None])]


# Seeded properties.

WORDS = ["a", "é😀", " ", "\n", "\t", "\\", "\\n", '"', "'", "{", "}", "[", ",", ":", "<", "&lt;"]
WORDS += ["5", "3.10", "007", "null", "None", "true", "\\u0041", "\x00", "\r\n", "x" * 90]
TAGS = "<think> </think> <tool_call> </tool_call> </parameter> </function> </arg_value> <|end|>"
TAGS += " <tool_call|> <|channel|> <|tool_call|> <function=f> <arg_key> </assistant>"
KEYS = ["a", "b2", "-i", "file path", "Ünï", "x.y", "type", "name", "arguments"]
SCALARS = ["string", "integer", "number", "boolean"]


def random_text(dice):
    return "".join(dice.choices(WORDS + TAGS.split(), k=dice.choice([0, 1, 1, 2, 6])))


def random_pair(dice, depth=0):
    """A schema, and a value that is valid under it."""
    kind = dice.choice(SCALARS + ["string", "enum", "nullable"] + ["array", "object"] * (depth < 3))
    if kind == "object" or not depth:
        pairs = {key: random_pair(dice, depth + 1) for key in dice.sample(KEYS, dice.randrange(4))}
        given = {key: value for key, (_, value) in pairs.items() if dice.random() < 0.9}
        return shape(**{key: schema for key, (schema, _) in pairs.items()}), given
    if kind == "array":
        schema, value = random_pair(dice, depth + 1)
        return {"type": "array", "items": schema}, [value] * dice.randrange(3)
    if kind == "enum":
        listed = dice.choice([["1", "true", "null", " x"], [1, 2.5, None], [True, "no"]])
        return {"enum": listed}, dice.choice(listed)
    if kind == "nullable":
        schema, value = random_pair(dice, depth + 1)
        # Between tags, nothing tells these words from the null that they spell.
        value = None if dice.random() < 0.3 or value in ("null", "None") else value
        if schema.keys() == {"type"} and schema["type"] in SCALARS and dice.random() < 0.5:
            return {"type": [schema["type"], "null"]}, value
        if "enum" in schema:
            return schema, schema["enum"][0]
        return {dice.choice(["anyOf", "oneOf"]): [schema, {"type": "null"}]}, value
    values = {
        "string": random_text(dice),
        "integer": dice.choice([0, -7, 94107, dice.randrange(10**18, 10**30)]),
        "number": dice.choice([3, -0.5, 1e-9, 2.5e21, dice.random()]),
        "boolean": dice.random() < 0.5,
    }
    return {"type": kind}, values[kind]


def same(a, b):
    """With 1, 1.0 and True told apart."""
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def is_ambiguous(name, arguments):
    """A value that holds its own end, and what may follow that, can be read in two ways."""
    text = "".join(json.dumps(arguments).replace("\\n", "").replace("\\t", "").split())
    text = text.replace("\\r", "")
    ends = ["</parameter></function>", "</parameter></tool_call>", "</arg_value></tool_call>"]
    return name in UNQUOTED and any(end in text for end in [*ends, "</arg_value><arg_key>"])


@pytest.mark.parametrize("name", DIALECTS)
def test_valid_arguments_come_back_unchanged(name, reading):
    """The template itself writes the call, as it did for the model's training."""
    dice, template = random.Random(name), reading(name).template
    opener = " to=functions." if name == "gptoss" else template.format.openers[0]
    for _ in range(120):
        parameters, arguments = random_pair(dice)
        if is_ambiguous(name, arguments):
            continue
        one = reading(name, parameters)
        call = {"role": "assistant", "content": "", "tool_calls": [call_entry("1", "f", arguments)]}
        history = [{"role": "user", "content": "[asked]"}, call, {"role": "tool", "content": "[R]"}]
        text = template.render(history, Request()).partition("[asked]")[2]
        written = text[text.index(opener) : text.rindex("[R]")]
        head = one.write("", "[X]", []).partition("[X]")[0] if name != "gptoss" else ""
        for reply in (head + written, one.write("", "", [("f", arguments)])):
            calls = one.parse(*cut_up(reply, dice))[2]
            assert same(calls, [("f", arguments)]), (reply, parameters)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_where_the_text_is_cut_changes_nothing(name, reading):
    """Half of the replies are damaged, and some are ended by a stop string or a limit."""
    dice = random.Random(name)
    for _ in range(150):
        parameters, arguments = random_pair(dice)
        options = {"stop": dice.choice([(), (), ["a ", "5"]])}
        options |= dice.choice([{}, {}, {"parallel_tool_calls": False}, {"schema": {}}])
        one = reading(name, parameters, **options)
        text = one.write(
            random_text(dice), random_text(dice), [("f", arguments)] * dice.randrange(3)
        )
        for _ in range(dice.choice([0, 0, 1, 3])):
            at = dice.randrange(len(text) + 1)
            text = text[:at] + dice.choice(["", random_text(dice)]) + text[at + dice.randrange(9) :]
        cut = dice.random() < 0.2
        text = text[: dice.randrange(len(text) + 1)] if cut else text
        whole = one.parse(text, cut=cut), one.json
        for pieces in (text, cut_up(text, dice), cut_up(text, dice)):
            assert (one.parse(*pieces, cut=cut), one.json) == whole, text


# Cases.


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_long_call_streams_as_it_is_written(name, reading):
    one = reading(name, shape(text="string", rows="array"))
    for arguments in ({"text": "line\n" * 200}, {"rows": [{"n": "line"}] * 200}):
        text = one.write("", "", [("f", arguments)])
        assert one.parse(*text[: len(text) // 2], cut=True) == ("", "", [])
        sent = "".join(chunk.call.arguments for chunk in one.chunks[: one.early])
        assert sent.count("line") > 80 and json.dumps(arguments).startswith(sent)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_markup_in_an_answer_or_an_argument_is_text(name, reading):
    one = reading(name, shape(text="string"))
    answer = "Use <think> and </think>, or <tool_call> tags, or <|channel|> and <|end|> here."
    assert one.parse(*one.write("", answer, [])) == ("", answer, [])
    for tag in TAGS.split():
        assert one.arguments(text=f"a\n{tag}\nb") == {"text": f"a\n{tag}\nb"}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_wrong_call_is_still_a_call_for_the_client_to_reject(name, reading):
    one = reading(name, shape(seconds="integer"))
    assert one.parse(one.write("", "", [("other", {"a": "b"})]))[1:] == (
        "",
        [("other", {"a": "b"})],
    )
    assert one.arguments(seconds=Raw("10s")) == one.arguments(seconds="10s") == {"seconds": "10s"}


def nullable(kind):
    return {"anyOf": [{"type": kind}, {"type": "null"}]}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_value_has_the_type_that_its_schema_says(name, reading):
    for schema, written, wanted in [
        (["string", "null"], "3.10", "3.10"),
        (["string", "null"], "94107", "94107"),
        (["string", "null"], "null", None) if name != "qwen3_coder" else ("null", "None", None),
        (nullable("integer"), "5", 5),
        (nullable("boolean"), "false", False),
        ("string", "null", "null" if name in UNQUOTED else None),
        ("integer", "1234567890123456789", 1234567890123456789),
        ("number", "1234567890123456789", 1234567890123456789),
        ("integer", "5.0", 5),
        ("boolean", "True", True),
        ("array", "['a', True]", ["a", True]),
        ({"$ref": "#/$defs/n"}, "7", 7),
    ]:
        one = reading(name, shape(v=schema) | {"$defs": {"n": {"type": "integer"}}})
        assert same(one.arguments(v=Raw(written)), {"v": wanted}), (schema, written)
    one = reading(name, {"anyOf": [shape(zip="string"), shape(n="integer")]})
    assert one.arguments(zip=Raw("94107")) == {"zip": "94107"}
    one = reading(name, shape(v="number", **{"-i": "boolean"}))
    assert one.arguments(**{"-i": True}) == {"-i": True}
    one.arguments(v=Raw("0.12345678901234567890"))
    assert one.json == ['{"v": 0.12345678901234567890}']


@pytest.mark.parametrize("name", [name for name in THINKERS if name != "gptoss"])
def test_a_call_before_the_end_of_reasoning(name, reading):
    one, call = reading(name, shape(a="integer")), ("f", {"a": 1})
    written, (_, end) = one.dialect.call(*call), one.dialect.thought
    opened = one.write("Look.", "", []).partition(end)[0]
    for rest in ("", end):
        assert one.parse(*f"{opened}\n{written}{rest}") == ("Look.", "", [call])
    # One that the reasoning goes on from was only a plan.
    planned = one.parse(one.write(f"I could {written} but no.", "Done.", []))
    assert planned == (f"I could {written} but no.", "Done.", [])


def test_a_call_whose_first_tag_is_missing(reading):
    """Qwen3-Coder often leaves it out after a sentence."""
    one, call = reading("qwen3_coder", shape(a="string")), ("f", {"a": "x" * 90})
    whole = one.dialect.call(*call)
    bare = whole.removeprefix("<tool_call>")
    for text in (bare, bare.removesuffix("</tool_call>")):
        assert one.parse(*f"Looking.\n{text}") == ("", "Looking.", [call])
    for text in (bare.replace("=f>", "=other>"), "Use <function=f> here.", whole[:-40]):
        assert one.parse(*text) == ("", text, [])
    assert sum(chunk.call.first for chunk in one.chunks if chunk.call) == 1


def test_gpt_oss_headers_in_each_order(reading):
    one = reading("gptoss", shape(a="integer"))
    for header in (
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f code",
        "<|channel|>commentary to=functions.f<|channel|>commentary",
    ):
        preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
        assert one.parse(*f'{preamble}{header}<|message|>{{"a":1}}') == (
            "",
            "Looking.",
            [("f", {"a": 1})],
        )


SHOWN = [
    "For example:\n```xml\n%s\n```\nNothing was run.",
    "1. Write\n   ~~~\n   %s\n   ~~~",
    "````md\n```\n%s\n```\n````",
    "> ```\n> %s",
    "```%s```",
    "Write `%s` to call it.",
    "For example:\n\n    %s\n\nNothing was run.",
    "For example:\n\n\tfirst\n\n\t%s",
    "- For example:\n\n      %s",
    "# Example\n    %s",
    "<pre>\n\n%s\n</pre>",
    'Write <CODE class="xml">%s</CODE>.',
    "<pre><code>a</code>\n%s</pre>",
]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_that_is_shown_as_code_is_text(name, reading):
    one, call = reading(name, shape(a="integer")), ("f", {"a": 1})
    written = one.dialect.body("x", [one.dialect.call(*call)]).partition("x")[2].strip()
    written = written.removesuffix(one.dialect.after_calls.strip()).strip()
    for frame in SHOWN:
        assert one.parse(*one.write("", frame % written, [])) == ("", frame % written, [])
    for text in (SHOWN[0] % written, "```\nls\n```", "Run `ls`.", "The ` key.", "```ls``` next."):
        assert one.parse(*one.write("", text, [call])) == ("", text, [call])
    if one.dialect.thought and name != "gptoss":
        assert one.parse(*one.write(SHOWN[0] % written, "", []))[2] == []
    parser = one.template.parser(one.request, State.ANSWER, begun="For example:\n```\n")
    parser.feed(written), parser.close(False)
    assert (parser.found.text, parser.found.calls) == (written, [])


def test_a_call_that_is_only_indented_or_follows_html_is_made(reading):
    one, call = reading("qwen3", shape(a="integer")), ("f", {"a": 1})
    written = one.dialect.call(*call)
    for before in (
        "\n\n    ",
        "Looking.\n    ",
        "Looking.\n\n  ",
        "1. Look.\n\n    ",
        "So:\n\n    ls\n\n",
        "<pre><code>ls</code></pre>\n",
        "I'll add a <code> tag, or <pre><code>.\n",
        "Use `<pre>`\n",
        "```\n<pre>\n```\n",
        "<pre>\n```\n</pre>\n",
    ):
        assert one.parse(before + written)[2] == [call], before
    assert one.parse(f"So:\n\n    ls\n{written}\n\n    {written}")[2] == [call, call]


def test_arguments_under_an_unknown_key_make_no_call_without_them(reading):
    one = reading("qwen3", shape(a="integer"))
    for inner in ('"args": {"a": 1}', '"a": 1'):
        text = f'<tool_call>{{"name": "f", {inner}}}</tool_call>'
        assert one.parse(text) == ("", text, [])


def invoke(prefix):
    pair = f'<{prefix}parameter name="%s">%s</{prefix}parameter>\n'
    return f'<{prefix}invoke name="f">\n{pair % ("a", "x y")}{pair % ("b", 2)}</{prefix}invoke>'


KIMI = '<|open|>argument key="%s" type="%s"<|sep|>%s<|close|>argument<|sep|>'
LONGCAT = "<longcat_arg_key>%s</longcat_arg_key>\n<longcat_arg_value>%s</longcat_arg_value>\n"
JSON = '{"a": "x y", "b": 2}'
# For each of mlx-lm's parsers: f(a="x y", b=2), and how two calls are written.
MLX_LMS = [
    ("function_gemma", "call:f{a:<escape>x y<escape>,b:2}", "%s%s"),
    (
        "kimi_k2",
        f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{JSON}<|tool_call_end|>",
        "%s%s",
    ),
    (
        "kimi_k3",
        '<|open|>call tool="f"<|sep|>'
        f"{KIMI % ('a', 'string', 'x y')}{KIMI % ('b', 'number', 2)}<|close|>call<|sep|>",
        "%s%s",
    ),
    (
        "longcat",
        f"f\n{LONGCAT % ('a', 'x y')}{LONGCAT % ('b', 2)}",
        "%s</longcat_tool_call><longcat_tool_call>%s",
    ),
    (
        "minicpm5",
        '"f"><param name="a">x y</param><param name="b">2</param>',
        "%s</function><function name=%s",
    ),
    ("minimax_m2", invoke(""), "%s\n%s"),
    ("muse_spark", invoke("atem:"), "%s\n%s"),
    ("mistral", f"f[ARGS]{JSON}", "%s[TOOL_CALLS]%s"),
    ("mistral", f'{{"name": "f", "arguments": {JSON}}}', "[%s, %s]"),
    ("pythonic", 'f(a="x y", b=2)', "[%s, %s]"),
]


@pytest.mark.parametrize(("family", "call", "two"), MLX_LMS, ids=[row[0] for row in MLX_LMS])
def test_what_mlx_lm_reads_only_in_part_is_text(family, call, two):
    theirs = importlib.import_module(f"mlx_lm.tool_parsers.{family}")
    format = Delegated(theirs.tool_call_start, theirs.tool_call_end, theirs.parse_tool_call, ())
    request = Request(tools=[{"name": "f", "parameters": shape(a="string", b="integer")}])

    def read(first, second):
        text = theirs.tool_call_start + two % (first, second) + theirs.tool_call_end
        parser = Parser(format, Style(), request, State.OPEN, "")
        parser.feed(text), parser.close(False)
        return parser.found.text, [c.arguments for c in parser.found.calls]

    whole = {"a": "x y", "b": 2}
    assert read(call, call) == ("", [whole, whole])
    # Each piece of markup in turn is left out.
    for piece in re.finditer(r"</?[\w:|]+>?|\[ARGS\]|arguments|[(){}=]", call):
        damaged = call[: piece.start()] + call[piece.end() :]
        for text, calls in (read(call, damaged), read(damaged, call)):
            assert calls == [whole] * len(calls) and (len(calls) == 2 or "x y" in text), damaged
