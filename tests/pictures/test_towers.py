"""Where a tower is stored: in a checkpoint as it lies, in shards, and on a hub."""

import json
import shutil

import judge
import mlx.core as mx
import pytest
from huggingface_hub import constants
from seeing import picture
from serving import LOADING, Process, ask

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager.errors import UsageError
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.model.vision.tower import Tower
from mlx_expert_pager.options import Options
from mlx_expert_pager.pictures import Picture
from shard_tools.formats.manifest import Manifest


@pytest.fixture
def features(tmp_path):
    shown = Picture.open(picture(tmp_path, 1))

    def of(model):
        tower = Tower(ModelSpec(model, Options()))
        assert not tower.problem
        return tower.encode(tower.place(shown, 0), 4, bool)

    return of


@pytest.fixture(scope="module")
def shards(talker, tmp_path_factory):
    return shard_tools.shard(talker("gemma4"), tmp_path_factory.mktemp("v") / "shards")


def test_shards_keep_it_in_a_file_of_its_own(talker, shards, features, tmp_path, home):
    wanted, again = features(talker("gemma4")), shard_tools.shard(shards, tmp_path / "again")
    assert not (home / "cache" / "shards").exists()
    assert mx.array_equal(features(shards), wanted) and mx.array_equal(features(again), wanted)
    assert not any("vision" in name for name in mx.load(str(shards / "trunk.safetensors")))
    assert "embed_vision.embedding_projection.scales" in mx.load(str(shards / "vision.safetensors"))


def test_older_shards_open_and_say_what_to_do(talker, shards, features, tmp_path):
    (older := Manifest.load(folder := shutil.copytree(shards, tmp_path / "older"))).tower = {}
    older.save(folder)
    (folder / "vision.safetensors").unlink()
    with mep.Session(folder, **LOADING) as session:
        assert session.chat("Hi", max_tokens=1).tokens
        with pytest.raises(UsageError, match="Run `mep shard` on gemma4 again"):
            session.chat("What?", images=[picture(tmp_path, 1)])
    assert mx.array_equal(features(shard_tools.shard(talker("gemma4"), folder)), features(shards))


def test_damage_is_named_and_text_goes_on(shards, cli, tmp_path):
    file = shutil.copytree(shards, tmp_path / "damaged") / "vision.safetensors"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    assert "the vision tower" in cli("verify", file.parent, fails="damaged").output
    with mep.Session(file.parent, **LOADING) as session:
        with pytest.raises(mep.PagerError, match=r"vision\.safetensors"):
            session.chat("What?", images=[picture(tmp_path, 1)])
        assert session.chat("Hi", max_tokens=1).tokens
        assert not session.runtime.statement()["pictures"]


def test_a_tower_that_does_not_match_its_config_is_refused(talker, features, tmp_path):
    file = shutil.copytree(talker("qwen3_6"), tmp_path / "wrong") / "config.json"
    config = json.loads(file.read_text())
    config["vision_config"]["intermediate_size"] = 96
    file.write_text(json.dumps(config))
    with pytest.raises(mep.PagerError, match="doesn't match its config"):
        features(file.parent)


@pytest.mark.parametrize("form", ["stock", "published"])
def test_only_pictures_download_it(form, talker, shards, hub, features, cli, monkeypatch):
    name, wanted = "me/model", features(shards)
    hub.add(name, talker("gemma4")) if form == "stock" else shard_tools.push(shards, name)
    cli("pull", name)
    with mep.Session(name, **LOADING) as session:
        session.chat("Hi", max_tokens=1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(shard_tools.ShardError, match="HF_HUB_OFFLINE"):
        features(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    before, size = hub.sent, sum(spec.nbytes for spec in Manifest.load(shards).tower)
    cli("pull", name, "--pictures")
    assert size <= hub.sent - before < 1.5 * size
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert mx.array_equal(features(name), wanted)


def test_run_fetches_it_for_a_server_that_never_downloads(talker, hub, cli, tmp_path):
    cli("pull", name := hub.add("me/model", talker("gemma4")))
    shown = picture(tmp_path, 1)
    with Process("-m", "mlx_expert_pager", "serve", "--port", 0, "--resident", 1) as server:
        message = {"role": "user", "content": "Hi", "images": [Picture.open(shown).to_base64()]}
        status, text = ask(server, {"model": name, "messages": [message]}, "/api/chat")
        assert status == 400 and f"`mep pull {name} --pictures`" in text
        said = cli("run", name, "Hi", "--image", shown, "--max-tokens", 1).stderr
    assert "Using the server" in said and "Downloading the vision tower" in said


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_as_mlx_vlm_converts_it_it_is_the_same(family, sighted, features, tmp_path):
    from mlx_vlm.utils import load_model, save_weights

    converted = shutil.copytree(sighted(family), tmp_path / "converted")
    if family == "qwen3_5_moe":  # As published. transformers leaves it out, and mlx-vlm needs it.
        judge.edit(converted, full_attention_interval=2)
    save_weights(converted, load_model(shutil.copytree(converted, tmp_path / "source")))
    assert ModelSpec(converted, Options()).pending is None
    assert mx.allclose(features(converted), features(sighted(family)), atol=1e-5)
