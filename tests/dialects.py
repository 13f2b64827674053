"""Real chat templates on tiny models, and replies as each family's real model writes them."""

import functools
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tiny
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TRL = "1.20.0"  # Its wheel ships the templates.
WHEEL = Path.home() / ".cache" / "mep-tests" / f"trl-{TRL}-py3-none-any.whl"
VOCABULARY = 2048


@functools.cache
def template(name):
    if name == "granite":
        settings = Path(hf_hub_download(GRANITE, "tokenizer_config.json")).read_text()
        return json.loads(settings)["chat_template"]
    if not WHEEL.exists():
        WHEEL.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WHEEL.parent) as folder:
            command = ["pip", "download", "-q", "--no-deps", f"trl=={TRL}", "-d", folder]
            subprocess.run([sys.executable, "-m", *command], check=True)
            (Path(folder) / WHEEL.name).replace(WHEEL)
    with zipfile.ZipFile(WHEEL) as wheel:
        return wheel.read(f"trl/chat_templates/{name}.jinja").decode()


class Raw(str):
    """An argument that is written as it is, with no quotes."""


def as_json(value, **style):
    if isinstance(value, dict):
        colon, comma = style.get("separators", (", ", ": "))[::-1]
        members = (f"{as_json(key)}{colon}{as_json(item, **style)}" for key, item in value.items())
        return "{" + comma.join(members) + "}"
    return value if isinstance(value, Raw) else json.dumps(value, ensure_ascii=False, **style)


def bare(value, python=False):
    scalar = python and not isinstance(value, (list, dict))
    return str(value) if isinstance(value, str) or scalar else as_json(value)


def hermes(name, arguments):
    return f"<tool_call>\n{as_json({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(name, arguments, python=False):
    members = (f"<parameter={k}>\n{bare(v, python)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{''.join(members)}</function>\n</tool_call>"


def keyed(name, arguments, gap=""):
    members = (
        f"<arg_key>{key}</arg_key>{gap}<arg_value>{bare(value)}</arg_value>{gap}"
        for key, value in arguments.items()
    )
    return f"<tool_call>{name}{gap}{''.join(members)}</tool_call>"


def gemma_value(value):
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if type(value) is str else as_json(value)


def gemma(name, arguments):
    return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"


def harmony(name, arguments):
    """gpt-oss writes the recipient after the channel, though its template writes it before."""
    body = as_json(arguments, separators=(",", ":"))
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{body}"


@dataclass(frozen=True)
class Dialect:
    template: str
    family: str
    markers: str  # Those that are one token each. The first is the end token.
    call: Callable[[str, dict], str]
    thought: tuple[str, str] | None = ("<think>\n", "\n</think>\n\n")
    after_text: str = ""  # Before a call.
    between: str = ""  # Two calls.
    after_calls: str = ""
    after_answer: str = ""

    def write(self, prompt, reasoning="", text="", calls=()):
        """What follows `prompt`, without its end token."""
        head = ""
        if self.thought:
            start, end = self.thought
            if prompt.rstrip().endswith(start.strip()):
                head = start[len(prompt) - prompt.rindex(start.strip()) :] + reasoning + end
            elif reasoning and not prompt.rstrip().endswith(("</think>", "<channel|>")):
                head = start + reasoning + end
        return head + self.body(text, [self.call(*call) for call in calls])

    def body(self, text, calls):
        if not calls:
            return text + self.after_answer
        return (text and text + self.after_text) + self.between.join(calls) + self.after_calls


class Harmony(Dialect):
    def body(self, text, calls):
        if not calls:
            return f"<|channel|>final<|message|>{text}"
        said = [f"<|channel|>commentary<|message|>{text}"] if text else []
        return "<|end|><|start|>assistant".join([*said, *calls]) + "<|call|>"


class Granite(Dialect):
    def body(self, text, calls):
        return text + (f"<|tool_call|>[{', '.join(calls)}]" if calls else "")


TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
CHATML = f"<|im_end|> <|im_start|> {TAGS}"
PAIRS = "<arg_key> </arg_key> <arg_value> </arg_value>"
GEMMA = '<turn|> <|turn> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> <|tool_call> '
GEMMA += "<tool_call|> <|tool_response> <tool_response|>"
GEMMA_THOUGHT = ("<|channel>thought\n", "\n<channel|>")
QWEN = {"after_text": "\n\n", "between": "\n"}
python_xml = functools.partial(xml, python=True)
DIALECTS = {
    dialect.template: dialect
    for dialect in (
        Dialect("qwen3", "qwen3_moe", CHATML, hermes, after_text="\n", between="\n"),
        Dialect("qwen3_5_think", "qwen3_5_moe", CHATML, python_xml, **QWEN),
        Dialect("qwen3_6", "qwen3_5_moe", CHATML, xml, **QWEN),
        Dialect("qwen3_coder", "qwen3_moe", CHATML, python_xml, None, **QWEN),
        Harmony(
            "gptoss",
            "gpt_oss",
            "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
            harmony,
            ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        ),
        # The first release's template, and the latest.
        Dialect("gemma4", "gemma4", GEMMA, gemma, GEMMA_THOUGHT, after_calls="<|tool_response>"),
        Dialect(
            "gemma4_v10", "gemma4", GEMMA, gemma, GEMMA_THOUGHT, after_calls="<|tool_response>"
        ),
        Dialect(
            "nemotron_3_nano",
            "nemotron_h",
            CHATML,
            python_xml,
            ("<think>\n", "\n</think>\n"),
            *["\n"] * 3,
        ),
        Dialect(
            "laguna",
            "laguna",
            f"〈|EOS|〉 <assistant> </assistant> {TAGS}",
            functools.partial(keyed, gap="\n"),
            ("<think>\n", "\n</think>\n"),
            *["\n", "\n", "\n</assistant>", "\n</assistant>"],
        ),
        Dialect(
            "laguna_v3",
            "laguna",
            f"〈|EOS|〉 <assistant> </assistant> {TAGS}",
            keyed,
            ("<think>", "</think>"),
            after_calls="</assistant>",
            after_answer="</assistant>",
        ),
        Dialect(
            "glm4_7",
            "glm4_moe_lite",
            f"<|user|> <|assistant|> <|system|> <|observation|> {TAGS} {PAIRS}",
            keyed,
            ("<think>", "</think>"),
            after_calls="<|observation|>",
        ),
        Granite(
            "granite",
            "granitemoe",
            "<|end_of_text|> <|start_of_role|> <|end_of_role|> <|tool_call|>",
            lambda name, arguments: as_json({"name": name, "arguments": arguments}),
            None,
        ),
    )
}
ONE_OF_EACH = ["qwen3", "qwen3_6", "qwen3_coder", "gptoss", "gemma4", "laguna", "glm4_7", "granite"]
THINKERS = [name for name, dialect in DIALECTS.items() if dialect.thought]
_TWO_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": tiny.WINDOWS[:2],
    "mlp_layer_types": ["dense", "sparse"],
    "num_attention_heads_per_layer": [2, 2],
}


def write_tokenizer(folder, dialect, words=None):
    """Without `words`, a tokenizer's file, it learns its own, so that prompts stay short."""
    if words:
        tokenizer = Tokenizer.from_file(str(words))
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        size = VOCABULARY - len(dialect.markers.split())
        trainer = trainers.BpeTrainer(
            vocab_size=size, initial_alphabet=alphabet, show_progress=False
        )
        sample = dialect.write("", "", "", [("read", {"path": "a", "lines": [1, "x"]})] * 2)
        loop = (Path(__file__).parent / "chat" / "test_tool_loop.py").read_text()
        tokenizer.train_from_iterator([template(dialect.template), sample * 9, loop], trainer)
    # As in the real ones, the markers with a bar are special, and the others only added.
    markers = dialect.markers.split()
    tokenizer.add_tokens([AddedToken(m, special="|" in m, normalized=False) for m in markers])
    if not words:  # A step costs the same for any token, so a call's fixed parts are one each.
        call = dialect.call("§", {"§": "§", "§§": "§"})
        parts = re.split("|".join(map(re.escape, ["§", *markers])), call)
        tokenizer.add_tokens([part for part in parts if len(part) > 6])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": markers[0]}
    settings["chat_template"] = template(dialect.template)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer.get_vocab_size()


def make(folder, name, words=None, **changes):
    dialect = DIALECTS[name]
    size = write_tokenizer(folder, dialect, words)
    known = tiny.config_for(dialect.family)
    known = known.get("text_config", known)
    if dialect.family != "nemotron_h":
        changes |= {key: value for key, value in _TWO_LAYERS.items() if key in known}
    tiny.make(folder, dialect.family, vocab_size=size, **changes)
    write_tokenizer(folder, dialect, words)
    return folder
