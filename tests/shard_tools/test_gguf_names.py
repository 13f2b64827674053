"""The ways to name a GGUF model, and the files that are not one."""

import json
import shutil
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from huggingface_hub import constants, hf_hub_download
from tiny_gguf import contents, write

import mlx_expert_pager as mep
from mlx_expert_pager.cli import default_model
from shard_tools import ShardError
from shard_tools.sources.checkpoint import Checkpoint
from shard_tools.sources.gguf import header

REPO = "org/tiny-GGUF"


def reply(model):
    with mep.Session(model, resident=0.5) as session:
        return session.chat("hi", max_tokens=6).tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As publishers lay a repository out."""
    folder, (_, metadata, tensors) = tmp_path_factory.mktemp("gguf"), contents()
    metadata["general.license"] = "apache-2.0"
    for name, kind, options in (
        ("tiny-Q8_0.gguf", Kind.Q8_0, {}),
        ("tiny.q4_0.gguf", Kind.Q4_0, {}),
        ("UD-Q8_K_XL/tiny-UD-Q8_K_XL.gguf", Kind.Q8_0, {"split_max_tensors": 10}),
    ):
        write(folder / name, metadata, tensors, lambda _, kind=kind: kind, **options)
    write(folder / "mmproj-Q8_0.gguf", {"general.architecture": "clip"}, {})
    return folder


def test_split_files_by_any_part_or_by_their_folder(folder, tmp_path, cli, home):
    split = shutil.copytree(folder / "UD-Q8_K_XL", tmp_path / "split")
    first, second, third = sorted(split.iterdir())
    assert reply(folder / "tiny-Q8_0.gguf") == reply(first) == reply(str(third)) == reply(split)
    assert len(list(home.glob("cache/shards/*"))) == 2
    second.write_bytes(second.read_bytes()[:-40])
    cli("plan", first, fails=f"{second.name} is truncated")
    second.unlink()
    cli("plan", first, fails=f"{second.name} is missing")
    cli("plan", first.rename(split / "m.gguf"), fails="one of 3 parts")


def test_a_file_that_is_replaced_is_sharded_again(folder, tmp_path):
    before = reply(shutil.copy(folder / "tiny-Q8_0.gguf", tmp_path / "m.gguf"))
    _, metadata, tensors = contents(seed=1)
    assert reply(write(tmp_path / "m.gguf", metadata, tensors)) != before


@pytest.mark.parametrize("how", ["blob", "folder", "deleted", "repository", "quantisation"])
def test_the_copy_is_removed_by_the_name_that_made_it(how, folder, tmp_path, request, cli):
    file = name = shutil.copy(folder / "tiny-Q8_0.gguf", tmp_path / "My Model-Q8_0.gguf")
    if how == "blob":
        name = file.rename(tmp_path / f"sha256-{'a' * 64}")
    elif how == "folder":
        name = tmp_path
    elif how != "deleted":
        name = request.getfixturevalue("hub").add(REPO, tmp_path) + ":q8_0" * (how != "repository")
    cli("run", name, "hi", "--max-tokens", 1, "--resident", 0.5)
    if how == "deleted":
        file.unlink()
    cli("cache", "remove", "My", fails="Nothing is stored")
    cli("cache", "remove", name, "--profiles")
    left = {item["kind"] for item in json.loads(cli("cache", "--json").stdout)}
    assert left == ({"hub metadata"} if how == "quantisation" else set())


def test_other_safetensors_do_not_hide_a_file_and_verify_says_what_to_check(folder, tmp_path, cli):
    shutil.copy(folder / "tiny-Q8_0.gguf", tmp_path)
    (tmp_path / "adapters.safetensors").touch()
    cli("verify", tmp_path, fails="`mep pull`")
    cli("pull", tmp_path)
    assert "match their checksums" in cli("verify", tmp_path).stdout


def test_bench_and_eval_take_a_file_and_refuse_the_options_that_do_nothing(folder, cli):
    file, short = folder / "tiny-Q8_0.gguf", ("--tokens", 2, "--resident", 0.5)
    bench = "bench", file, *short, "--prompt-tokens", 2, "--warm-up", 0, "--read-latency", 1
    cli(*bench, fails="Add --read-rate")
    cli(*bench, "--read-rate", "1GB")
    evaluate = "eval", file, "--against", file, *short, "--task", "code"
    cli(*evaluate, "--context", 64, fails="takes no --context")
    assert "100.0%" in cli(*evaluate).stdout


def test_chat_remembers_a_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    default_model.remember("tiny-Q8_0.gguf", {})
    assert default_model.choose({})[0] == str(folder / "tiny-Q8_0.gguf")


def test_names_on_the_hub(folder, hub, cli):
    hub.add(REPO, folder)
    for name, first in {
        f"{REPO}:Q8_0": "tiny-Q8_0.gguf",
        f"hf.co/{REPO}:Q4_0": "tiny.q4_0.gguf",
        f"{REPO}@main:q8_k_xl": "UD-Q8_K_XL/tiny-UD-Q8_K_XL-00001-of-00003.gguf",
        f"{REPO}:tiny-Q8_0.gguf": "tiny-Q8_0.gguf",
        f"{REPO}/tiny.q4_0.gguf": "tiny.q4_0.gguf",
        f"https://huggingface.co/{REPO}/resolve/main/tiny-Q8_0.gguf?download=1": "tiny-Q8_0.gguf",
    }.items():
        assert Checkpoint(name).files[0] == first, name
    cli("plan", REPO, fails="Name one of UD-Q8_K_XL, Q8_0, Q4_0")
    cli("plan", f"{REPO}:Q4_K_M", fails="has no Q4_K_M. Name one of")
    cli("plan", folder, fails="Name one of tiny-Q8_0.gguf, tiny.q4_0.gguf")
    cli("run", f"{REPO}:Q8_0", "hi", "--draft-model", f"{REPO}:Q4_0", fails="is GGUF")
    cli("plan", "qwen3:30b", fails="ollama show --modelfile qwen3:30b")


def test_a_plan_reads_headers_and_a_run_downloads_one_model(
    folder, hub, cli, monkeypatch, tmp_path
):
    monkeypatch.setattr(header, "_STEP", 1000)
    name, size = f"{hub.add(REPO, folder)}:Q8_0", (folder / "tiny-Q8_0.gguf").stat().st_size
    assert f'"download_bytes": {size}' in cli("plan", name, "--json").stdout
    assert hub.sent < size / 10
    wanted = reply(folder / "tiny-Q8_0.gguf")
    assert reply(name) == wanted and hub.sent < 1.1 * size
    monkeypatch.chdir(tmp_path)
    assert cli("shard", name).stdout.strip() == "tiny-GGUF-Q8_0-mep"
    card = (tmp_path / "tiny-GGUF-Q8_0-mep/README.md").read_text()
    assert f"base_model: {REPO}\n" in card and "license: apache-2.0" in card
    shutil.rmtree(constants.HF_HUB_CACHE)  # The shards are enough from now on.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reply(name) == wanted


def test_what_another_program_put_in_the_hf_cache_is_used_offline(folder, hub, monkeypatch):
    hub.add(REPO, folder)
    links = [hf_hub_download(REPO, f"UD-Q8_K_XL/{p.name}") for p in folder.glob("UD*/*")]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reply(f"{REPO}:UD-Q8_K_XL") == reply(links[0]) == reply(folder / "tiny-Q8_0.gguf")


def test_a_file_cut_anywhere_is_called_truncated(folder, tmp_path):
    data, file = (folder / "tiny-Q8_0.gguf").read_bytes(), tmp_path / "m.gguf"
    for length in (*range(0, 30), *range(30, 12000, 97), len(data) // 2, len(data) - 1):
        file.write_bytes(data[:length])
        with pytest.raises(ShardError, match=r"m\.gguf is truncated"):
            Checkpoint(file)


def test_a_damaged_header_never_gives_a_traceback(folder, tmp_path):
    data, random, refused = (folder / "tiny-Q8_0.gguf").read_bytes(), np.random.default_rng(0), 0
    end = data.index(b"output.weight")
    for at in (*random.integers(0, 700, 100), *random.integers(end - 1500, end, 100)):
        (tmp_path / "m.gguf").write_bytes(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        try:
            Checkpoint(tmp_path / "m.gguf")
        except ShardError:
            refused += 1
    assert refused > 100  # The rest of these bytes are in tokens and the template.


def retyped(data):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:at] + bytes([200]) + data[at + 1 :]


BYTES = {
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "not a GGUF file, but a web page": lambda data: b"<!DOCTYPE html><html>",
    "not a GGUF file, but something else": lambda data: b"PK\3\4" + data[4:],
    "GGML format": lambda data: b"tjgg" + data[4:],
    "has GGUF version 4": lambda data: b"GGUF\4" + data[5:],
    "big-endian": lambda data: b"GGUF\0\0\0\3" + data[8:],
    "has a damaged header": lambda data: data[:24] + b"\xff" * 8 + data[32:],
    "tensors of the type number 200": retyped,
    "not finite": lambda data: data[:-2000] + b"\xff" * 2000,
}
METADATA = {
    "'llama', and from GGUF mep reads only qwen3moe": {"general.architecture": "llama"},
    "Use the model's safetensors": {"general.architecture": "glm4moe", "glm4moe.expert_count": 8},
    "GGUF mmproj file": {"general.architecture": "clip"},
    "GGUF adapter file": {"general.type": "adapter"},
    "the pre-tokenizer 'new'": {"tokenizer.ggml.pre": "new"},
    "a tokenizer of the kind 'llama'": {"tokenizer.ggml.model": "llama"},
    "RoPE scaling of the type longrope": {"qwen3moe.rope.scaling.type": "longrope"},
    "qwen3moe.attention.causal set to False": {"qwen3moe.attention.causal": False},
    "expert_weights_scale set to 2.5": {"qwen3moe.expert_weights_scale": 2.5},
    "expert_gating_func set to 2": {"qwen3moe.expert_gating_func": 2},
    "rope.dimension_count set to 16": {"qwen3moe.rope.dimension_count": 16},
    "final_logit_softcapping set to 30": {"qwen3moe.final_logit_softcapping": 30.0},
    "rope.scaling.attn_factor set to 2": {"qwen3moe.rope.scaling.attn_factor": 2.0},
    "it lacks 'expert_count'": {"qwen3moe.expert_count": None},
    "can't build this qwen3_moe": {"qwen3moe.expert_count": 4},
    "the tensor blk.0.ffn_up_exps.scale": {"blk.0.ffn_up_exps.scale": np.ones(8, np.float32)},
    "layers.1.self_attn.q_norm": {"blk.1.attn_q_norm.weight": None},
}


@pytest.mark.parametrize("words", [*BYTES, *METADATA])
def test_a_foreign_file(words, folder, tmp_path, cli):
    file = tmp_path / "m.gguf"
    if words in BYTES:
        file.write_bytes(BYTES[words]((folder / "tiny-Q8_0.gguf").read_bytes()))
    else:
        _, metadata, tensors = contents()
        for key, value in METADATA[words].items():
            table = tensors if key.startswith("blk.") else metadata
            table.pop(key) if value is None else table.update({key: value})
        write(file, metadata, tensors)
    assert cli("run", file, "hi", fails=words).stdout == ""


def test_a_missing_file_template_or_extra(folder, stock, tmp_path, cli, monkeypatch):
    cli("plan", tmp_path / "m.gguf", fails="There is no file")
    _, metadata, tensors = contents()
    del metadata[gguf.Keys.Tokenizer.CHAT_TEMPLATE]
    file = write(tmp_path / "m.gguf", metadata, tensors)
    assert "no chat template" in cli("run", file, "hi", "--max-tokens", 1).stderr
    write(file, metadata | {gguf.Keys.Tokenizer.CHAT_TEMPLATE: ""}, tensors)
    assert "no chat template" in cli("run", file, "hi", "--max-tokens", 1).stderr
    monkeypatch.setitem(sys.modules, "gguf", None)
    cli("run", file, "hi", fails="pip install gguf")
    cli("run", stock, "hi", "--max-tokens", 1)
