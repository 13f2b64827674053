"""Each gets one message that names the cause."""

import json
import shutil

import pytest
import tiny
from mlx.utils import tree_flatten

import mlx_expert_pager as mep
from mlx_expert_pager import texts

WEIGHTS = "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def edit(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def swap(name, old, new):
    return edit(name, lambda data: data.replace(old, new))


def only_gguf(folder):
    for file in folder.iterdir():
        file.unlink()
    (folder / "model.gguf").write_bytes(b"GGUF")


STOCK = {
    "GGUF files": only_gguf,
    "no architecture called 'qwen9'": swap("config.json", b"qwen3_moe", b"qwen9"),
    f"{WEIGHTS} is missing": lambda folder: (folder / WEIGHTS).unlink(),
    f"{WEIGHTS} is truncated: it has": edit(WEIGHTS, lambda data: data[:-1]),
    "ends inside its header": edit(WEIGHTS, lambda data: b""),
    "Git LFS pointer": edit(WEIGHTS, lambda data: POINTER),
    "claims a header of": edit(WEIGHTS, lambda data: b"\xff" * 8 + data[8:]),
    "has a damaged header": swap(WEIGHTS, b'"shape"', b'"shade"'),
    "config.json in": edit("config.json", lambda data: data[:50]),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "can't build this qwen3_moe": swap("config.json", b'"num_experts": 16', b'"num_experts": 9'),
    "Can't load the tokenizer": lambda folder: [f.unlink() for f in folder.glob("tokenizer*")],
    "plain UTF-8": edit("config.json", lambda data: b"\xef\xbb\xbf" + data),
    "tokenizer": edit("tokenizer.json", lambda data: b"{"),
}
SHARDED = {
    "mep.json is damaged": edit("mep.json", lambda data: data[:-9]),
    "does not match its checksum. Download or shard": swap(
        "mep.json", b"up_proj.scales", b"up_proj.biases"
    ),
    "newer than this mep": swap("mep.json", b'"version":1', b'"version":2'),
    "leaves the model's folder": swap("mep.json", b"experts/0/0.", b"../0."),
    "path '/0.safetensors' leaves": swap("mep.json", b"experts/0/0.", b"/0."),
    "trunk.safetensors is damaged": edit("trunk.safetensors", lambda data: data[:-2] + b"xx"),
    "trunk.safetensors is a Git LFS": edit("trunk.safetensors", lambda data: POINTER),
    "trunk.safetensors is truncated": edit("trunk.safetensors", lambda data: data[:-2]),
    "3.safetensors is damaged": edit("experts/1/3.safetensors", lambda data: data[:-2] + b"xx"),
    "3.safetensors: No such file": lambda folder: (folder / "experts/1/3.safetensors").unlink(),
}


@pytest.mark.parametrize("words", [*STOCK, *SHARDED])
def test_a_broken_model(words, stock, sharded, tmp_path, cli):
    folder = shutil.copytree(stock if words in STOCK else sharded, tmp_path / "model")
    (STOCK | SHARDED)[words](folder)
    assert cli("run", folder, "hi", "--max-tokens", 1, fails=words).stdout == ""


def test_a_dense_model(tmp_path, cli):
    model, config = tiny.build("qwen3_moe", mlp_only_layers=[0, 1, 2, 3])
    folder = tiny.save(tmp_path / "dense", config, dict(tree_flatten(model.parameters())))
    cli("shard", folder, "-o", tmp_path / "out", fails="dense model")
    with pytest.raises(mep.PagerError, match="dense model"):
        mep.load(folder)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--budget", "8"], "needs a unit"),
        (["--budget", "8GB", "--resident", "0.5"], "not both"),
        (["--resident", "2"], "at most 1"),
        (["--bits", "3"], "already has 4-bit experts"),
        (["--bits", "7"], "not possible"),
        (["--kv-bits", "5"], "choose 3 or 4 or 8"),
        (["--context", "8"], "larger --context"),
        (["--temp", "-1"], "temperature"),
        (["--trace", "/no/such/folder/t.npz"], "can't be written"),
    ],
)
def test_bad_options(args, words, stock, cli):
    cli("run", stock, "hi", *args, fails=words)


def test_an_output_never_replaces_another_kind_of_file(stock, tmp_path, cli):
    (notes := tmp_path / "keep.md").write_text("notes")
    run = ("run", stock, "hi", "--max-tokens", 1, "--resident", 0.5, "--trace")
    for _ in range(2):
        cli(*run, trace := tmp_path / "trace.npz")
    cli(*run, notes, fails="is not a trace")
    for path in (notes, trace):
        cli("calibrate", stock, "--export", path, fails="is not a profile")
    assert notes.read_text() == "notes"


def test_names_that_are_no_model(stock, tmp_path, cli):
    (tmp_path / "m.gguf").touch()
    cli("run", tmp_path / "m.gguf", "hi", fails="GGUF")
    cli("run", stock / "config.json", "hi", fails="Name the model's folder")
    cli("run", tmp_path / "absent", "hi", fails="neither a folder nor")
    cli("run", "llama3", "hi", fails="`mep list` shows your models, and these can be named: gpt")
    cli("run", stock, " ", fails="prompt is empty")


def test_a_repositorys_code_runs_only_when_trusted(stock, reference, tmp_path, cli):
    folder, mark = shutil.copytree(stock, tmp_path / "model"), tmp_path / "ran"
    code = f"open({str(mark)!r}, 'w').close()\nfrom mlx_lm.models.qwen3_moe import Model, ModelArgs"
    (folder / "own.py").write_text(code)
    edit("config.json", lambda data: b'{"model_file": "own.py", ' + data[1:])(folder)
    for command in ("plan", "verify", "chat", "shard"):
        cli(command, folder, fails="--trust-remote-code")
    assert not mark.exists()
    cli("shard", folder, "-o", tmp_path / "out", "--trust-remote-code")
    tiny.assert_same(
        tiny.load(tmp_path / "out", resident=0.5, trust_remote_code=True)[0], reference
    )
    assert mark.exists()


def test_awkward_paths_and_prompts(stock, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = shutil.copytree(stock, tmp_path / "mes modèles [1]")
    for junk in (".DS_Store", f"._{WEIGHTS}", "._config.json"):
        (folder / junk).write_bytes(b"\0\5\x16\7")
    (tmp_path / "link").symlink_to(folder)
    cli("shard", "~/link", "--out=~/é out")

    def tokens(model, prompt, stdin=None):
        return json.loads(
            cli("run", model, prompt, "--max-tokens", 4, "--json", stdin=stdin).stdout
        )["tokens"]

    wanted = tokens(stock, "é\nb")
    assert tokens("~/mes modèles [1]", "\ufeffé\r\nb") == wanted
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert tokens("~/é out", "-", "é\r\nb\r\n".encode(encoding)) == wanted


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffone\r\n\r\n  twö \r\n"),
        ("p.jsonl", '{"prompt": "one"}\r\n\r\n{"Text": "twö"},\n'),
        ("p.txt", '{"messages": [{"role": "user", "content": "one"}]}\n"twö"'),
        ("p.json", '[\n {"prompt":\n"one"},\n "twö"\n]'),
    ],
)
def test_prompt_files(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert list(texts.read_prompts(tmp_path / name)) == [(None, "one"), (None, "twö")]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no prompts"),
        (b'{"prompt": "a"}\n{oops', "line 2"),
        (b'{"x": 1}', "has no prompt"),
        (b"a\0", "not text"),
    ],
)
def test_broken_prompt_files(data, words, tmp_path):
    (tmp_path / "p.jsonl").write_bytes(data)
    with pytest.raises(mep.PagerError, match=words):
        list(texts.read_prompts(tmp_path / "p.jsonl"))


@pytest.mark.parametrize("template", ["", "{# nothing #}"])
def test_a_chat_template_that_gives_nothing(template, stock, tmp_path, cli):
    folder = shutil.copytree(stock, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    cli("run", folder, "Hi", "--max-tokens", 2, fails="gives an empty prompt")
