"""The real hub client against a hub on loopback."""

import json
import shutil
import subprocess
import sys

import pytest

import shard_tools
from shard_tools import publish


def test_shard_push_then_run_by_name(hub, stock, tmp_path, cli):
    source = shutil.copytree(stock, tmp_path / "source")
    (source / "README.md").write_text(
        "---\nlicense: apache-2.0\nbase_model: org/base\n---\nTheirs."
    )
    (source / "LICENSE").write_text("Terms.")
    result = cli("shard", source, "-o", tmp_path / "out", "--push", "me/model", "--private")
    assert result.stdout.strip() == f"{hub.url}/me/model"
    repo = hub.repos["me/model"]
    card = repo.files["README.md"].decode()
    assert all(words in card for words in ("license: apache-2.0", "org/base", "mep chat me/model"))
    assert repo.private and repo.files["LICENSE"] == b"Terms."
    assert str(tmp_path).encode() not in b"".join(repo.files.values())
    assert [commit for commit, files in repo.commits.items() if "mep.json" in files] == [repo.head]

    ask = ("Hello", "--max-tokens", 8, "--json", "--resident")
    remote, whole = (
        cli("run", model, *ask, share) for model, share in (("me/model", 0.25), (stock, 1))
    )
    assert json.loads(remote.stdout)["tokens"] == json.loads(whole.stdout)["tokens"]

    cli("shard", tmp_path / "out", "--push", "me/model")
    assert "profile.npz" in repo.files and set(hub.uploads.values()) == {1}


PUSH = "import shard_tools.publish as p, sys; p.BATCH_FILES = 16; p.push(sys.argv[1], 'me/model')"


def test_a_killed_upload_resumes_and_sends_nothing_twice(hub, sharded, cli):
    for kind, count in (
        ("preupload", 1),
        ("upload", 5),
        ("commit", 2),
        ("upload", 20),
        ("commit", 1),
    ):
        process = subprocess.Popen([sys.executable, "-c", PUSH, sharded])
        due = hub.requests[kind] + count
        hub.fault = lambda _, p=process, k=kind, n=due: p.kill() if hub.requests[k] >= n else None
        assert process.wait(120) == -9
        assert "mep.json" not in hub.repos["me/model"].files
    hub.fault = lambda kind: None
    cli("run", "me/model", "hi", fails="did not finish")
    shard_tools.push(sharded, "me/model")
    assert set(hub.uploads.values()) == {1}
    cli("pull", "me/model")
    assert "64 experts match" in cli("verify", "me/model").stdout


def test_replacing_a_model_withdraws_its_manifest_first(hub, stock, sharded, tmp_path):
    shard_tools.push(sharded, "me/model")
    repo = hub.repos["me/model"]
    known = len(repo.commits)
    shard_tools.push(
        shard_tools.shard(stock, tmp_path / "packed", experts_per_shard=16), "me/model"
    )
    whole = ["mep.json" in files for files in list(repo.commits.values())[known:]]
    assert whole[-1] and not any(whole[:-1])
    assert sum(name.startswith("experts/") for name in repo.files) == 4


def test_problems_are_found_before_any_work(hub, stock, tmp_path, cli, monkeypatch):
    out = ("-o", tmp_path / "out")
    cli("shard", stock, *out, "--push", "noslash", fails="you/name")
    cli("shard", stock, *out, "--push", "them/model", fails="can't publish under them")
    monkeypatch.setattr(publish, "MAX_PER_FOLDER", 10)
    cli("shard", stock, *out, "--push", "me/model", fails="--experts-per-shard")
    monkeypatch.delenv("HF_TOKEN")
    cli("shard", stock, *out, "--push", "me/model", fails="hf auth login")
    assert not (tmp_path / "out").exists() and not hub.repos


def test_nothing_is_overwritten_or_exposed(hub, stock, sharded):
    hub.add("me/stock", stock)
    with pytest.raises(shard_tools.ShardError, match="not sharded"):
        shard_tools.push(sharded, "me/stock")
    with pytest.raises(shard_tools.ShardError, match="is public"):
        shard_tools.push(sharded, "me/stock", private=True)


def test_publishers_hear_what_many_files_mean(caplog):
    publish.check_limits([256] * 40)
    assert "10 shards a second" in caplog.text


def test_many_shards_are_remarked_on_once(hub, stock, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(publish, "ANONYMOUS_QUOTA", (60, 60))
    for source in ((stock, "-o", tmp_path / "out"), (tmp_path / "out",)):
        said = cli("shard", *source, "--push", "me/model").stderr
        assert said.count("Each of the 64 shards") == 1
