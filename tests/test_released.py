"""Programs written against release 3666ecb keep working, and what it stored still opens."""

import json
import tarfile

import mlx.core as mx
import pytest
import released
import tiny
from huggingface_hub import constants

import mlx_expert_pager as mep
from mlx_expert_pager.cli.main import main
from mlx_expert_pager.model.forward import runtime_of
from shard_tools.recipe import Blueprint

FACTS = json.loads((released.FOLDER / "facts.json").read_text())


@pytest.fixture
def old(tmp_path):
    """The release's files. Its MEP_HOME lands where every test's is."""
    with tarfile.open(released.FOLDER / "files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


narrow = pytest.mark.skipif(mx.cuda.is_available(), reason="too narrow for Hopper; see tiny.WIDTH")


@narrow
@pytest.mark.parametrize("name", released.MODELS)
def test_shards(name, old, cli):
    assert "match their checksums" in cli("verify", old / name).stdout
    tiny.assert_same(mep.load(old / name, resident=0.5)[0], tiny.resident(old / "stock" / name))


@pytest.mark.parametrize(("name", "kv_bits"), released.CONVERSATIONS)
def test_conversations_keep_their_caches(name, kv_bits, old, caplog):
    tiny.need_quantized_cache(kv_bits)
    then = FACTS["conversations"][f"{name}-{kv_bits}"]
    for kernels in ("fast", "mlx"):
        with mep.Session(old / name, resident=0.5, kv_bits=kv_bits, kernels=kernels) as session:
            conversation = session.resume(old / f"{name}-{kv_bits}.safetensors")
            assert conversation.messages == then["messages"]
            reply = conversation.chat("More", max_tokens=4)
        assert reply.stats.cached_tokens == then["cached_tokens"] > 30
    assert "read again" not in caplog.text
    assert reply.tokens == then["next_tokens"] or mx.default_device() != mx.cpu


@pytest.mark.parametrize("same", [True, False])
def test_its_shards_are_repaired_only_from_their_own_source(same, old, cli, monkeypatch):
    """The archive loses the file times that the release knew its source by."""
    out, source = old / "attention", old / "stock" / "attention"
    recipe, make = json.loads((out / "mep.json").read_text())["recipe"], Blueprint.__init__

    def as_then(self, *args):
        make(self, *args)
        self.recipes[1] = recipe

    monkeypatch.setattr(Blueprint, "__init__", as_then)
    for file in () if same else source.glob("*.safetensors"):
        arrays = {name: array + 1 for name, array in mx.load(file).items()}
        mx.eval(arrays)
        mx.save_safetensors(file, arrays)
    (out / "experts/1/0.safetensors").unlink()
    cli("shard", source, "-o", out, fails=None if same else "another model")
    assert (out / "experts/1/0.safetensors").exists() == same


def test_a_profile(old, cli):
    cli("calibrate", old / "attention", "--export", old / "exported.npz")
    rows = cli("calibrate", old / "attention", "--import", old / "exported.npz").stdout.split()
    for task, tokens in FACTS["profile"].items():
        assert int(rows[rows.index(task) + 1]) == pytest.approx(2 * tokens, abs=2)


def test_a_trace(old, cli):
    result = json.loads(cli("simulate", old / "trace.npz", "--resident", 0.5, "--json").stdout)
    for policy in ("lru", "optimal"):
        assert result[policy] == FACTS["simulation"][policy]


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="it was tuned for the CPU")
def test_tuning(old):
    options = runtime_of(mep.load(old / "attention", resident=0.5)[0]).plan.options
    assert (options.readers, options.pool_scale) == (3, 0.85)


@pytest.mark.parametrize("name", ["org/attention", "org/stock-attention"])
@narrow
def test_the_fetched_store(name, old, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model, _ = mep.load(name, resident=0.5)
    tiny.assert_same(model, tiny.resident(old / "stock" / "attention"))
    assert mep.stats(model).bytes_fetched == 0 < mep.stats(model).bytes_read


def test_exported_names_and_their_parameters():
    now = released.exports()
    assert FACTS["exports"].keys() <= now.keys()
    for name, parameters in FACTS["exports"].items():
        assert [p for p in parameters if p not in now[name]] == [], name
        positional = [p for p in parameters if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        added = [p for p in now[name] if p not in parameters]
        assert all(default or "VAR" in kind for _, kind, default in added), name


def test_options_and_counters(old):
    with mep.Session(old / "attention", **FACTS["options"]) as session:
        reply = session.chat("Hi", **FACTS["request"] | {"max_tokens": 2})
        assert set(FACTS["reply_stats"]) <= vars(reply.stats).keys()
        assert set(FACTS["stats"]) <= vars(session.stats()).keys()


def test_commands_and_flags():
    now = released.flags(main)
    for command, then in FACTS["flags"].items():
        assert now[command]["arguments"] == then["arguments"], command
        assert then["options"].items() <= now[command]["options"].items(), command


@pytest.mark.parametrize("command", FACTS["json"])
def test_json_keys(command, old, cli):
    args = released.json_commands(old / "attention", old / "trace.npz")[command]
    assert set(FACTS["json"][command]) <= released.keys(json.loads(cli(*args, "--json").stdout))


def test_routes(old):
    with mep.Session(old / "attention", resident=0.5) as session:
        now = released.route_keys(session)
    for route, keys in FACTS["routes"].items():
        assert set(keys) <= set(now[route]), route
