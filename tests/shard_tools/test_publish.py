"""The real hub client against a hub on loopback."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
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

    head = repo.head
    cli("shard", tmp_path / "out", "--push", "me/model")
    assert repo.head == head and set(hub.uploads.values()) == {1}


STRAYS = ["notes.txt", "train_data.json", "upload.py", "NOTICE-to-staff.txt", "experts/0/x.json"]


def scatter(folder):
    for name in STRAYS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("acme")


def test_only_the_models_own_files_are_published(hub, stock, tmp_path, cli, monkeypatch):
    scatter(source := shutil.copytree(stock, tmp_path / "source"))
    (source / "README.md").write_text("---\nbase_model: /home/acme/base\n---\n")
    (source / "LICENSE.md").write_text("Terms.")
    (source / "USAGE_POLICY").write_text("Terms.")
    config = json.loads((source / "config.json").read_text())
    config |= {"_name_or_path": "/home/acme/base", "auto_map": {"AutoModel": "net.Net"}}
    (source / "config.json").write_text(json.dumps(config))
    (source / "net.py").write_text("from .parts import Part")
    (source / "parts.py").write_text("class Part: ...")
    out = shard_tools.shard(source, tmp_path / "out", experts_per_shard=16)
    assert not any((out / name).exists() for name in STRAYS)
    scatter(out)

    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        listed = cli("shard", out, "--push", "me/model", "--dry-run").stdout.splitlines()
    assert not hub.requests and not hub.repos
    said = cli("shard", out, "--push", "me/model").stderr
    files = hub.repos["me/model"].files
    small = ["LICENSE.md", "README.md", "config.json", "mep.json", "net.py", "parts.py"]
    small += ["tokenizer.json", "tokenizer_config.json", "trunk.safetensors", "USAGE_POLICY"]
    wanted = sorted(small + [f"experts/{layer}/0.safetensors" for layer in range(4)])
    assert sorted(listed) == sorted(files.keys() - {".gitattributes"}) == wanted
    assert all(name in said for name in small) and b"acme" not in b"".join(files.values())
    cli("pull", "me/model")
    cli("verify", "me/model")
    cli("shard", out, "--dry-run", fails="--dry-run needs --push")


def test_a_published_profile_comes_from_calibration_alone(hub, stock, tmp_path, cli):
    def published(*source):
        cli("shard", *source, "--push", "me/model")
        data = hub.repos["me/model"].files.get("profile.npz")
        return data and dict(np.load(io.BytesIO(data)))

    out, small = tmp_path / "out", ("--resident", 0.5, "--max-tokens", 2)
    for task in ("acme-merger", "code"):
        cli("run", stock, "x" * 200, "--task", task, *small)
    assert not published(stock, "-o", out, "--experts-per-shard", 16)
    assert not (out / "profile.npz").exists()

    (tmp_path / "prompts.txt").write_text("Sort a list.")
    cli("calibrate", stock, "--task", "code", "--prompts", tmp_path / "prompts.txt", *small)
    profile = published(out)
    assert profile["tasks"].tolist() == ["code"] and 0 < profile["tokens"][0] < 50

    cli("calibrate", stock, "--export", tmp_path / "mine.npz")
    assert "acme-merger" in published(out, "--profile", tmp_path / "mine.npz")["tasks"]


def test_a_card_that_was_edited_on_the_hub_is_kept(hub, stock, tmp_path):
    out = shard_tools.shard(stock, tmp_path / "out", experts_per_shard=16)
    shard_tools.push(out, "me/model")
    repo = hub.repos["me/model"]
    repo.commit(repo.files | {"README.md": b"Edited there."})
    shard_tools.push(out, "me/model")
    assert repo.files["README.md"] == b"Edited there."
    (out / "README.md").write_text("Edited here.")
    shard_tools.push(out, "me/model")
    assert repo.files["README.md"] == b"Edited here."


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


def test_shards_without_a_tokenizer_are_not_published(hub, sharded, tmp_path, cli):
    bare = shutil.copytree(sharded, tmp_path / "bare", ignore=lambda *_: ["tokenizer.json"])
    cli("shard", bare, "--push", "me/model", fails="no tokenizer")
    assert not hub.repos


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
