"""What the releases stored still opens. tests/released.py had them write it."""

import functools
import json
import os
import tarfile
from importlib.metadata import version

import mlx.core as mx
import pytest
import released
import tiny
from huggingface_hub import constants

import mlx_expert_pager as mep
from mlx_expert_pager import backends
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options
from shard_tools import mlxlm
from shard_tools.mlxlm.families import FAMILIES

RELEASES = ("3666ecb", "d91f6c2")
every_release = pytest.mark.parametrize("release", RELEASES)
narrow = pytest.mark.skipif(mx.cuda.is_available(), reason="too narrow for Hopper; see tiny.WIDTH")
on_cpu = pytest.mark.skipif(not tiny.ON_CPU, reason="it was stored for the CPU")


@functools.cache
def facts(release):
    return json.loads((released.FOLDER / f"{release}.json").read_text())


@pytest.fixture
def release():
    return RELEASES[-1]


@pytest.fixture
def old(release, tmp_path, monkeypatch):
    """The release's files, as if it had just run. Its MEP_HOME lands where every test's is."""
    if release == "3666ecb":
        # It misread its hybrid's RoPE. Only by doing the same can that model's cache be tested.
        monkeypatch.delitem(FAMILIES, "qwen3_5_moe")
    with tarfile.open(released.FOLDER / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (tmp_path / "home").rglob("*"):
        os.utime(path)
    return tmp_path


@pytest.fixture
def offline(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def load(model, **options):
    return mep.load(model, resident=0.5, kernels="mlx", **options)[0]


@narrow
@every_release
@pytest.mark.parametrize("name", released.MODELS)
def test_shards(name, old, cli):
    cli("verify", old / name)
    tiny.assert_same(load(old / name), tiny.resident(old / "stock" / name))


def test_shards_are_repaired_by_the_command_that_made_them(old, hub, cli):
    original = hub.add("org/unquantised", old / "stock" / "unquantised")
    before = (shard := old / "private/experts/0/0.safetensors").read_bytes()
    shard.unlink()
    cli("shard", original, "--bits", 4, "-o", old / "private")
    assert shard.read_bytes() == before
    # The release didn't record --bits as a loss.
    assert "quantised to 4 bits by mep" in (old / "private/README.md").read_text()


def test_private_use_among_old_shards_is_not_published(old, hub, cli):
    hub.add("me/model", old / "private")  # As the release published it.
    assert "profile.npz is left out" in cli("shard", old / "private", "--push", "me/model").stderr
    assert "profile.npz" not in hub.repos["me/model"].files
    cli("shard", old / "private", "--push", "me/another")
    files = hub.repos["me/another"].files
    assert not files.keys() & {"notes.txt", "profile.npz"} and b"notes" not in files["mep.json"]


@narrow
def test_a_baked_build(old, hub, cli):
    (old / "baked/experts/0").rename(old / "lost")
    original = hub.add("org/unquantised", old / "stock" / "unquantised")
    cli("shard", original, "--bits", 4, "--bake", released.PRIVATE_TASK, "-o", old / "baked")
    assert sorted(os.listdir(old / "baked/experts/0")) == sorted(os.listdir(old / "lost"))
    cli("verify", old / "baked")
    assert mx.isfinite(mep.load(old / "baked", resident=1.0)[0](tiny.tokens(20))).all()


@pytest.mark.parametrize(
    ("release", "name", "kv_bits"),
    [(release, *each) for release in RELEASES for each in released.CONVERSATIONS]
    + [("d91f6c2", "attention", 4)],
)
def test_conversations_keep_their_caches(release, name, kv_bits, old, caplog):
    tiny.need_quantized_cache(kv_bits)
    then = facts(release)["conversations"][f"{name}-{kv_bits}"]
    for kernels in ("fast", "mlx") if (name, kv_bits) == ("attention", None) else ("mlx",):
        with mep.Session(old / name, resident=0.5, kv_bits=kv_bits, kernels=kernels) as session:
            conversation = session.resume(old / f"{name}-{kv_bits}.safetensors")
            assert conversation.messages == then["messages"]
            reply = conversation.chat("More", max_tokens=4, temperature=0)
        assert reply.stats.cached_tokens == then["cached_tokens"] > 30
    assert "read again" not in caplog.text
    assert reply.tokens == then["next_tokens"] or not tiny.ON_CPU


@on_cpu
@pytest.mark.parametrize("name", ["attention", "hybrid"])
def test_the_prompt_cache(name, release, old, monkeypatch):
    then = facts(release)["prompt_cache"]
    monkeypatch.setattr(type(backends.choose("mlx")), "describe", lambda _: then["hardware"])
    with mep.Session(old / name, resident=0.5, kernels="mlx", prompt_cache="10MB") as session:
        reply = session.chat(released.LONG_PROMPT, max_tokens=4, temperature=0)
    assert reply.tokens == then[name]["tokens"]
    # Other versions of these may compute another cache, so they start their own.
    if all(version(package) == then["packages"][package] for package in ("mlx", "mlx-lm")):
        assert reply.stats.cached_tokens == then[name]["cached_tokens"] > 30


def test_the_prompt_cache_can_be_removed(old, cli):
    def files():
        return [*old.glob("home/cache/prompts/*/*")]

    assert files()
    cli("cache", "remove", "--prompts")
    assert not files()


@every_release
def test_a_profile(release, old, cli):
    cli("calibrate", old / "attention", "--export", old / "exported.npz")
    rows = cli("calibrate", old / "attention", "--import", old / "exported.npz").stdout.split()
    for task, tokens in facts(release)["profile"].items():
        assert int(rows[rows.index(task) + 1]) == pytest.approx(2 * tokens, abs=2)


def test_a_profile_among_shards(old, cli, monkeypatch):
    monkeypatch.setenv("MEP_HOME", str(old / "another home"))
    table = cli("calibrate", old / "private", "--export", old / "exported.npz").stdout
    assert released.PRIVATE_TASK in table


@every_release
def test_a_trace(release, old, cli):
    result = json.loads(cli("simulate", old / "trace.npz", "--resident", 0.5, "--json").stdout)
    for policy in ("lru", "optimal"):
        assert facts(release)["simulation"][policy].items() <= result[policy].items()
    assert {"miss_rate", "reads_per_token"} <= result["mep"].keys()


@on_cpu
@every_release
def test_tuning(old):
    options = ModelSpec(old / "attention", Options()).options
    assert (options.readers, options.pool_scale) == (3, 0.85)


@narrow
@every_release
@pytest.mark.parametrize("name", ["org/attention", "org/stock-attention"])
def test_the_fetched_store(name, old, offline):
    tiny.assert_same(model := load(name), tiny.resident(old / "stock" / "attention"))
    assert mep.stats(model).bytes_fetched == 0 < mep.stats(model).bytes_read


@narrow
@pytest.mark.parametrize("resume", [False, True], ids=["the last model", "the last chat"])
def test_a_chat_goes_on_from_last_time(resume, release, old, offline, cli):
    """Offline, the model opens only with --bits 4, from the shards that the release made of it."""
    saved = old / "saved.safetensors"
    flags = ["--resident", 0.5, "--max-tokens", 2, *["--continue"] * resume]
    assert "org/unquantised" in cli("chat", *flags, stdin=f"Hi\n/save {saved}\n").stderr
    with mep.Session("org/unquantised", resident=0.5, bits=4) as session:
        earlier = session.resume(saved).messages[:-2]
    assert earlier == facts(release)["last_chat"] * resume


def test_shards_of_a_misread_config_are_right_now_and_their_caches_are_not_reused(old, monkeypatch):
    """The release ignored this model's YaRN."""
    stock, then = old / "stock" / "misread", facts("d91f6c2")["prompt_cache"]
    model, ids = load(old / "misread"), tiny.tokens(40)
    tiny.assert_same(model, tiny.resident(stock))
    assert not mx.array_equal(model(ids), mlxlm.utils.load_model(stock)[0](ids))
    monkeypatch.setattr(type(backends.choose("mlx")), "describe", lambda _: then["hardware"])
    with mep.Session(old / "misread", resident=0.5, kernels="mlx", prompt_cache="10MB") as session:
        conversation = session.resume(old / "misread-None.safetensors")
        assert len(conversation.messages) == 2
        assert conversation.chat("More", max_tokens=1).stats.cached_tokens == 0
        assert session.chat(released.LONG_PROMPT, max_tokens=1).stats.cached_tokens < 30
