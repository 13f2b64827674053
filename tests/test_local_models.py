"""Which models are on this machine."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import tiny_gguf
from huggingface_hub import snapshot_download

from mlx_expert_pager import Session
from mlx_expert_pager.local_models import find, local_models
from mlx_expert_pager.settings import Settings
from shard_tools.sources.folder import SHORT_NAMES


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("models") / "wide", bits=None)


def test_every_way_that_a_model_comes_here(hub, stock, wide, cli):
    cli("pull", hub.add(SHORT_NAMES["qwen3"], stock))
    cli("pull", hub.add("org/wide", wide), "--bits", 4)
    cli("pull", wide, "--bits", 8)
    cli("verify", hub.add("org/only-looked-at", stock))
    snapshot_download(hub.add("org/by-another-program", stock))
    tables = {"mine": stock, "coder": "qwen3", "absent": "org/absent", "gone": "/no/such"}
    text = "".join(f'[models.{name}]\nsource = "{source}"\n' for name, source in tables.items())
    hub.requests.clear()
    models = local_models(Settings.parse(text), budget="3GB")
    assert not hub.requests
    names = {"mine", "coder", "qwen3", "org/wide", "wide", "org/by-another-program"}
    assert {model.name for model in models} == names
    assert {(m.family, m.settings.load["budget"]) for m in models} == {("qwen3_moe", "3GB")}
    assert find(models, SHORT_NAMES["qwen3"].upper() + ":latest").name == "qwen3"
    assert find(models, str(stock)) is None
    assert find(models, "org/wide").settings.load["bits"] == 4
    assert find(models, "wide").bits == 8
    weights = sum(file.stat().st_size for file in stock.glob("*.safetensors"))
    for name in ("mine", "org/by-another-program"):
        assert find(models, name).own_bytes == find(models, name).nbytes == weights
    assert find(models, "org/wide").own_bytes == 0
    assert {"download", "shards"} <= {item.kind for item in find(models, "org/wide").stored}


def test_each_gguf_file_of_a_repository_is_a_model(hub, cli, tmp_path):
    (folder := tmp_path / "quants").mkdir()
    _, metadata, tensors = tiny_gguf.contents()
    for name in ("F32", "F16"):
        tiny_gguf.write(folder / f"tiny-{name}.gguf", metadata | {"general.name": name}, tensors)
    repo = hub.add("org/tiny", folder)
    for name in ("F32", "F16"):
        cli("pull", f"{repo}:{name}")
    assert {m.name for m in local_models(Settings())} == {f"{repo}:F32", f"{repo}:F16"}
    cli("rm", f"{repo}:f32")
    assert [path.name for path in (tmp_path / "hf").rglob("*.gguf")] == ["tiny-F16.gguf"]
    assert [(m.name, m.family, m.own_bytes) for m in local_models(Settings())] == [
        (f"{repo}:F16", "qwen3_moe", 0)
    ]


def bytes_under(folder):
    return sum(p.stat().st_size for p in folder.rglob("*") if p.is_file() and not p.is_symlink())


def test_rm_frees_what_list_counts_and_nothing_else(hub, stock, wide, cli, home, tmp_path):
    def listed():
        return {model["name"]: model["bytes"] for model in json.loads(cli("list", "--json").stdout)}

    theirs = Path(snapshot_download(hub.add("org/theirs", wide)))
    cli("pull", "org/theirs", "--bits", 4)
    cli("pull", hub.add("org/ours", stock))
    before, own = bytes_under(tmp_path), bytes_under(wide)
    # Other weights than theirs, or the HF cache could keep one copy for both.
    cli("pull", hub.add("org/wide", tiny.make(wide.with_name("other"), bits=None)), "--bits", 4)
    assert listed()["org/wide"] == pytest.approx(bytes_under(tmp_path) - before, rel=0.01)
    assert re.search(r"download .*models--org--wide", cli("show", "org/wide").stdout)
    said = cli("rm", "org/wide").stdout
    assert said.index("models--org--wide") < said.index("Freed")
    assert bytes_under(tmp_path) == pytest.approx(before, abs=1000)
    (home / "config.toml").write_text('[models.twin]\nsource = "org/ours"')
    said = cli("rm", "org/theirs", "org/ours").stdout
    assert "hf cache rm model/org/theirs" in said and "the same files: twin." in said
    assert all(path.exists() for path in theirs.iterdir()) and listed().keys() == {"org/theirs"}
    (home / "config.toml").write_text(f'[models.mine]\nsource = "{wide}"\nbits = 4')
    cli("pull", "mine")
    assert "is your own" in cli("rm", "mine").stdout and not list(home.glob("cache/shards/[!.]*"))
    for name in ("mine", wide):
        cli("rm", name, fails="is your own")
    assert bytes_under(wide) == own
    for command in ("rm", "show"):
        cli(command, "org/wide", fails="No model called org/wide")


def test_rm_tells_folders_of_one_name_apart(wide, cli, home, tmp_path):
    def stored():
        return set(home.glob("cache/[sp]*/[!.]*/"))

    a, b = (shutil.copytree(wide, tmp_path / parent / "fused") for parent in "ab")
    flags = "--bits", 4, "--resident", 1, "--max-tokens", 1, "--prompt-cache", "1GB"
    cli("run", b, "word " * 40, *flags)
    of_b = stored()
    cli("run", a, "word " * 40, *flags)
    assert len(of_b) == 2 and len(stored()) == 4
    cli("rm", a)
    assert stored() == of_b
    cli("rm", "fused")
    assert not stored()


def test_rm_spares_what_others_download(hub, wide, cli, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError

    name = hub.add("org/wide", wide)
    with monkeypatch.context() as patch:
        patch.setattr("shard_tools.sources.hub.hf_hub_download", fail)
        cli("pull", name, "--bits", 4, fails="Can't download")
    theirs = Path(snapshot_download(name))
    cli("rm", name)
    assert list(theirs.glob("*.safetensors"))
    shutil.rmtree(repo := theirs.parent.parent)
    cli("pull", name, "--bits", 4)
    (under_way := repo / "blobs" / "theirs.incomplete").touch()
    cli("rm", name)
    assert under_way.exists() and not list(repo.rglob("*.safetensors"))
    cli("pull", name, "--bits", 4)
    shutil.rmtree(repo)
    snapshot_download(name)
    cli("rm", name)
    assert list(theirs.glob("*.safetensors"))


def test_a_listed_name_works_wherever_a_model_is_named(wide, cli):
    cli("pull", wide, "--bits", 4)
    assert "mep serve wide" in cli("launch", "codex", "wide", "--port", 0, "--print").stdout
    with Session("wide", resident=1) as session:
        assert session.chat("Hi", max_tokens=1).tokens
    cli("serve", "wide", "--port", 0, "--budget", "1MB", fails="budget")
