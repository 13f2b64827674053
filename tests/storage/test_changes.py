"""Files that change, or only look alike, never give a silently wrong answer."""

import json
import os
import shutil

import mlx.core as mx
import pytest
import tiny

import mlx_expert_pager as mep
import shard_tools


def prompt_tokens(cli, *args):
    return json.loads(cli("run", *args, "Hi", "--bits", 4, "--max-tokens", 1, "--json").stdout)[
        "prompt_tokens"
    ]


def test_a_new_chat_template_reaches_shards_that_mep_made(hub, tmp_path, home, cli):
    folder = tiny.make(tmp_path / "model", bits=None)
    name = hub.add("org/model", folder)
    assert prompt_tokens(cli, folder) == prompt_tokens(cli, name) > 3
    (folder / "chat_template.jinja").write_text("abc")
    hub.repos[name].commit(hub.repos[name].files | {"chat_template.jinja": b"ab"})
    assert (prompt_tokens(cli, folder), prompt_tokens(cli, name)) == (3, 2)
    assert len(list((home / "cache" / "shards").iterdir())) == 2, "the weights are sharded once"


@pytest.mark.parametrize("second", ["b/final", "a/final"])
def test_fine_tunes_with_equal_sizes_and_times_are_told_apart(second, tmp_path):
    logits = []
    for seed, path in enumerate(["a/final", second]):
        folder = tiny.make(tmp_path / path, bits=None, seed=seed)
        for file in folder.iterdir():
            os.utime(file, ns=(0, 0))
        logits.append(mep.load(folder, resident=0.5, bits=4)[0](tiny.tokens(2)))
    assert not mx.allclose(*logits)


@pytest.mark.parametrize("form", ["stock", "sharded"])
@pytest.mark.parametrize("how", ["copied", "copied with its times", "replaced"])
def test_other_weights_over_a_running_model(form, how, request, reference, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(form), tmp_path / "model")
    other = tiny.make(tmp_path / "other", num_experts=16, seed=1)
    other = shard_tools.shard(other, tmp_path / "shards") if form == "sharded" else other
    model, _ = tiny.load(folder, resident=1 / 16)
    mx.eval(tiny.steps(model, 200, 0))  # Every expert has now been read, and checked.
    for new in other.rglob("*.safetensors"):
        old = folder / new.relative_to(other)
        times = old.stat().st_atime_ns, old.stat().st_mtime_ns
        os.replace(new, old) if how == "replaced" else shutil.copyfile(new, old)
        if how == "copied with its times":
            os.utime(old, ns=times)
    if (how, form) == ("replaced", "stock"):  # The files that are open still hold the old model.
        return tiny.assert_same(model, reference)
    with pytest.raises(mep.PagerError, match=r"has changed since|does not match its checksum"):
        tiny.steps(model)


def test_new_permissions_are_no_change(stock, reference, tmp_path):
    folder = shutil.copytree(stock, tmp_path / "model")
    model, _ = tiny.load(folder, resident=1 / 16)
    for file in folder.iterdir():
        file.chmod(0o600)
    tiny.assert_same(model, reference)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("Привет, мир".encode()[:-1], "ends in the middle of a character"),
        ("Привет, мир".encode("cp1251"), "is not UTF-8 text"),
        ("café au lait".encode("cp1252"), "is not UTF-8 text"),
    ],
)
def test_text_in_no_known_encoding_is_not_guessed_at(data, words, stock, tmp_path, cli):
    (file := tmp_path / "text.txt").write_bytes(data)
    cli("run", stock, "-", stdin=data, fails=words)
    cli("chat", stock, stdin=data, fails=words)
    cli("eval", stock, "--against", stock, "--text", file, fails=words)
    cli("calibrate", stock, "--prompts", file, fails=words)
