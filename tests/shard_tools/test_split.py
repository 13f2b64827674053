"""The format, and splitting that survives being killed."""

import errno
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import tiny
from safetensors import safe_open

import shard_tools
from shard_tools import files, writer
from shard_tools.formats.manifest import Manifest


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_format(sharded):
    names = {"README.md", "config.json", "experts", "mep.json", "trunk.safetensors"}
    assert {path.name for path in sharded.iterdir()} == names | {
        "tokenizer.json",
        "tokenizer_config.json",
    }
    manifest = json.loads((sharded / "mep.json").read_text())
    entry = manifest["layers"][2]["experts"][5]
    assert (manifest["version"], entry["file"], entry["offset"]) == (
        1,
        "experts/2/5.safetensors",
        16384,
    )
    assert entry["checksum"] == files.checksum([(sharded / entry["file"]).read_bytes()[16384:]])
    with safe_open(sharded / entry["file"], "np") as shard:
        assert shard.offset_keys()[0] == "5.down_proj.weight" and len(shard.keys()) == 9
    with safe_open(sharded / "trunk.safetensors", "np") as trunk:
        assert not any("switch_mlp" in name for name in trunk.offset_keys())


def test_a_trunk_of_many_blocks(stock, reference, tmp_path, monkeypatch):
    from shard_tools.formats import catalog

    monkeypatch.setattr(catalog.cut, "__defaults__", (5000,))
    monkeypatch.setattr(writer, "BLOCK", 5000)
    for source in (stock, shard_tools.shard(stock, tmp_path / "out")):
        tiny.assert_same(tiny.load(source, resident=0.5)[0], reference)


KILLED = """
import os, sys, shard_tools
from shard_tools import split
left = int(sys.argv[3])
def hook(event, args):
    global left
    if event in ("open", "os.rename", "os.mkdir", "os.remove") and sys.argv[2] in str(args[0]):
        left -= 1
        if not left:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
shard_tools.shard(sys.argv[1], sys.argv[2])
"""


def test_a_split_killed_anywhere_resumes(stock, sharded, tmp_path, cli):
    dice, out = random.Random(0), tmp_path / "out"
    for step in [3, *(dice.randrange(4, 200) for _ in range(4))]:
        assert (
            subprocess.run([sys.executable, "-c", KILLED, stock, out, str(step)]).returncode == -9
        )
        assert not (out / "mep.json").exists()
    cli("run", out, "hi", fails="Run the same `mep shard` command again")
    first = (out / "experts/0/0.safetensors").stat().st_ino
    cli("shard", stock, "-o", out)
    assert (out / "experts/0/0.safetensors").stat().st_ino == first
    assert contents(out) == contents(sharded)


def test_sharding_again_repairs(stock, sharded, tmp_path, cli):
    out = shutil.copytree(sharded, tmp_path / "out")
    (out / "experts/1/3.safetensors").unlink()
    shard = out / "experts/2/7.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"x")
    named = cli("verify", out, fails="damaged or missing").stdout.splitlines()
    assert [line.split("/out/")[1] for line in named] == [
        "experts/1/3.safetensors",
        "experts/2/7.safetensors",
    ]
    cli("shard", stock, "-o", out)
    assert contents(out) == contents(sharded)


def test_sharding_again_loses_no_edit(stock, sharded, tmp_path, cli):
    out = shutil.copytree(sharded, tmp_path / "out")
    for name in ("README.md", "tokenizer_config.json"):
        (out / name).write_text("Mine.")
    assert "tokenizer_config.json.changed-1" in cli("shard", stock, "-o", out).stderr
    mine = dict.fromkeys(map(Path, ["README.md", "tokenizer_config.json.changed-1"]), b"Mine.")
    assert contents(out) == contents(sharded) | mine


def test_a_full_disk(stock, sharded, tmp_path, monkeypatch, cli):
    out, usage = tmp_path / "out", shutil.disk_usage(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        cli("shard", stock, "-o", out, fails="1.00 kB is free")
        assert not out.exists()

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", no_space)
        cli("shard", stock, "-o", out, fails="The disk is full")
    assert contents(shard_tools.shard(stock, out)) == contents(sharded)


def test_other_peoples_files_are_left_alone(stock, sharded, tmp_path, cli):
    (tmp_path / "thesis.txt").write_text("mine")
    cli("shard", stock, "-o", tmp_path, fails="holds other files, such as thesis.txt")
    cli("shard", stock, "-o", tmp_path / "thesis.txt", fails="is a file")
    cli("shard", stock, "-o", stock, fails="holds other files")
    cli("shard", stock, "-o", sharded, "--experts-per-shard", 2, fails="made with other options")
    assert (tmp_path / "thesis.txt").read_text() == "mine"


def test_shards_can_be_quantised_and_repacked(tmp_path):
    source = tiny.make(tmp_path / "bf16", bits=None)
    direct = shard_tools.shard(source, tmp_path / "direct", bits=4)
    indirect = shard_tools.shard(
        shard_tools.shard(source, tmp_path / "wide"), tmp_path / "indirect", bits=4
    )
    one, other = Manifest.load(direct), Manifest.load(indirect)
    assert (one.places, one.trunk_file, one.source) == (
        other.places,
        other.trunk_file,
        other.source,
    )
    assert one.lossy == other.lossy == ("quantised to 4 bits by mep",)
    assert "quantised to 4 bits by mep" in (direct / "README.md").read_text()
    assert Manifest.load(tmp_path / "wide").lossy == ()


def test_an_edited_config_is_allowed_but_never_silent(sharded, tmp_path, cli):
    out = shutil.copytree(sharded, tmp_path / "out")
    (out / "config.json").write_text((out / "config.json").read_text() + " ")
    assert "sharded: config.json" in cli("run", out, "hi", "--max-tokens", 1).stderr
    assert "config.json" in cli("verify", out, fails="damaged or missing").stdout


def test_a_source_without_a_tokenizer_is_remarked_on(stock, tmp_path, cli):
    bare = shutil.copytree(stock, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    assert "no tokenizer files" in cli("shard", bare, "-o", tmp_path / "a").stderr
    assert "no tokenizer" not in cli("shard", stock, "-o", tmp_path / "b").stderr
