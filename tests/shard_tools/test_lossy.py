"""Smaller builds, and measuring what they cost."""

import json
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import tiny

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager.api.calibration import calibrate
from mlx_expert_pager.chat.request import Request
from mlx_expert_pager.measure.quality import widen
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.paging.observer import RoutingRecorder
from shard_tools import mlxlm
from shard_tools.formats.counts import Counts
from shard_tools.formats.manifest import Manifest
from shard_tools.sources.checkpoint import Checkpoint


def profile(folder, path):
    """Odd experts are the popular ones."""
    catalog = Checkpoint(folder).catalog
    uses = np.ones(catalog.shape) * (1 + np.arange(catalog.shape[1]) % 2)
    Counts(catalog.structure, {"code": uses}, {"code": 100}, uses < 0).save(path)
    return path


def lowered(folder, bits):
    model = tiny.resident(folder)
    for _, module in mlxlm.expert_modules(model):
        for p in mlxlm.projections(module).values():
            wide = mx.dequantize(p.weight, p.scales, p.biases, p.group_size, p.bits)
            p.weight, p.scales, p.biases = mx.quantize(wide, 64, bits)
            p.bits = bits
    return model


def test_expert_bits_lower_the_experts_alone(stock, sharded, tmp_path, caplog):
    for name, source in (("a", stock), ("b", sharded)):
        out = shard_tools.shard(source, tmp_path / name, expert_bits=2)
        assert (out / "trunk.safetensors").read_bytes() == (
            sharded / "trunk.safetensors"
        ).read_bytes()
        assert "lossy" in (out / "README.md").read_text()
        tiny.assert_same(tiny.load(out, resident=0.25)[0], lowered(stock, 2))
    assert "lossy: all experts lowered to 2 bits" in caplog.text


@pytest.mark.parametrize("resident", [0.125, 1.0])
def test_cold_bits_lower_the_rarely_used(resident, stock, tmp_path):
    from shard_tools.routers import replace_module

    class Mixed(tiny.nn.Module):
        def __init__(self, hot, cold):
            super().__init__()
            self.hot, self.cold = hot, cold

        def __call__(self, x, ids):
            return mx.where(ids[..., None] % 2, self.hot(x, ids), self.cold(x, ids))

    out = shard_tools.shard(
        stock, tmp_path / "out", cold_bits=2, profile=profile(stock, tmp_path / "p")
    )
    reference = tiny.resident(stock)
    for (path, hot), (_, cold) in zip(*map(mlxlm.expert_modules, (reference, lowered(stock, 2)))):
        replace_module(reference, path, Mixed(hot, cold))
    model, _ = tiny.load(out, resident=resident, lookahead="on")
    tiny.assert_same(model, reference)
    assert len(set(runtime_of(model).plan.slot_costs)) == 2


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "granitemoe"])
def test_a_baked_build_chooses_among_what_is_left(family, tmp_path):
    source = tiny.make(tmp_path / "source", family)
    out = shard_tools.shard(
        source, tmp_path / "out", bake="code", profile=profile(source, tmp_path / "p")
    )
    assert sorted(int(path.stem) for path in out.glob("experts/0/*")) == [1, 3, 5, 7]
    paged, whole = (tiny.load(out, resident=share)[0] for share in (0.5, 1.0))
    runtime_of(paged).observe(recorder := RoutingRecorder(4))
    tiny.assert_same(paged, whole)
    assert set(np.concatenate(recorder.passes[1]).ravel()) == {1, 3, 5, 7}
    repacked = shard_tools.shard(out, tmp_path / "repacked", experts_per_shard=4)
    assert Manifest.load(repacked).lossy == Manifest.load(out).lossy != ()
    tiny.assert_same(tiny.load(repacked, resident=0.5)[0], whole)


@pytest.mark.parametrize("chunk", [512, 16], ids=["one chunk", "layer-wise"])
def test_baking_keeps_the_experts_that_add_most(chunk, tmp_path, cli):
    """Every token uses every expert, so use alone can't tell them apart."""
    model, config = tiny.build("qwen3_moe", mx.float32, num_experts_per_tok=8)
    for layer in model.layers:
        down = layer.mlp.switch_mlp.down_proj
        down.weight = down.weight * mx.array([1, 4, 1, 1, 4, 4, 1, 4])[:, None, None]
    folder = tiny.save(tmp_path / "model", config, mlxlm.parameters(model))
    prompt = "Sort a list of numbers by their digits. " * 3
    with mep.Session(folder, resident=0.5, prefill_chunk=chunk) as session:
        calibrate(session, [("code", prompt)], 1, 1)
        counts = session.runtime.learner.profile
        message = [{"role": "user", "content": prompt}]
        ids = session.prompts.chat(message, Request(), "code").tokens

    wanted, block = [], type(model.layers[0].mlp)
    new = round(counts.tokens["code"])  # The template's first tokens were cached.

    def measure(self, x, call=block.__call__):
        outputs = self.switch_mlp(x, mx.broadcast_to(mx.arange(8), (1, len(ids), 8)))
        added = mx.softmax(self.gate(x), axis=-1) * mx.linalg.norm(outputs, axis=-1)
        wanted.append((added[0, -new:] ** 2).sum(axis=0))
        return call(self, x)

    with mock.patch.object(block, "__call__", measure):
        model(mx.array([ids]))
    assert np.allclose(counts.saliency["code"], wanted, rtol=0.01)

    config["num_experts_per_tok"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    cli("shard", folder, "-o", tmp_path / "out", "--bake", "code")
    for layer, added in zip(Manifest.load(tmp_path / "out").layers, wanted, strict=True):
        assert {e for e, x in enumerate(layer.layouts) if x} == {*np.argsort(added)[4:].tolist()}


def test_builds_that_cannot_be_made(stock, tmp_path, cli):
    out = tmp_path / "out"
    for family in ("deepseek_v3", "lfm2_moe"):
        source = tiny.make(tmp_path / family, family)
        with pytest.raises(shard_tools.ShardError, match=f"router of {family}"):
            shard_tools.shard(source, out, bake="code", profile=profile(source, tmp_path / "p"))
    cli("shard", stock, "-o", out, "--cold-bits", 2, fails="Add --calibrate")
    cli("calibrate", stock, "--import", profile(stock, tmp_path / "p"))
    cli("shard", stock, "-o", out, "--bake", "math", fails="the task 'math'")
    cli("shard", stock, "-o", out, "--bake", "code", "--keep", 0.1, fails="at least 0.125")
    cli("shard", stock, "-o", out, "--keep", 0.5, fails="needs --bake")
    assert not out.exists()


def test_eval(stock, sharded, tmp_path, cli):
    def score(model, *more):
        args = ("eval", model, "--against", stock, "--task", "code", "--tokens", 140, "--json")
        return json.loads(cli(*args, *more).stdout)["code"]

    for mode in ("--float32", "--native"):
        exact = score(sharded, "--resident", 0.25, mode)
        assert (exact["kl_divergence"], exact["top1_agreement"], exact["tokens"]) == (0, 1, 140)
        assert exact["perplexity"] == exact["reference_perplexity"]
    three, two = (score(shard_tools.shard(stock, tmp_path / f"{n}", expert_bits=n)) for n in (3, 2))
    assert 0 < three["kl_divergence"] < two["kl_divergence"] and two["top1_agreement"] < 1
    tiny.need_quantized_cache(8)
    assert (
        0
        < score(stock, "--kv-bits", 8)["kl_divergence"]
        < score(stock, "--kv-bits", 4)["kl_divergence"]
    )


def test_float32_scoring_is_mlx_lms_in_float32(windowed):
    model, reference = tiny.load(windowed, resident=0.5)[0], tiny.resident(windowed)
    widen(model, runtime_of(model).plan)
    reference.set_dtype(mx.float32)
    assert mx.allclose(model(tiny.tokens(50)), reference(tiny.tokens(50)), atol=1e-3)


def test_a_build_is_repaired_after_its_profile_has_moved_on(stock, tmp_path, cli):
    cli("calibrate", stock, "--import", profile(stock, tmp_path / "p"))
    command = ("shard", stock, "-o", tmp_path / "out", "--bake", "code")
    cli(*command)
    before = Manifest.load(tmp_path / "out").places
    own = cli("calibrate", stock, "--export", tmp_path / "p").stdout
    cli("run", tmp_path / "out", "hi", "--task", "mine", "--resident", 0.5, "--max-tokens", 9)
    assert cli("calibrate", stock, "--export", tmp_path / "p").stdout == own
    cli("run", stock, "x" * 900, "--task", "code", "--resident", 0.5, "--max-tokens", 1)
    (tmp_path / "out/experts/0/1.safetensors").unlink()
    assert "Keeping the choice" in cli(*command).stderr
    assert Manifest.load(tmp_path / "out").places == before
    cli("verify", tmp_path / "out")


def test_a_build_that_would_change_nothing_is_refused(stock, tmp_path, cli):
    cli("shard", stock, "-o", tmp_path / "out", "--expert-bits", 8, fails="or fewer already")


def test_an_expert_with_an_outsized_output_is_kept_however_rare(tmp_path, cli):
    model, config = tiny.build("qwen3_moe", mx.float32, num_experts_per_tok=6)
    down = model.layers[1].mlp.switch_mlp.down_proj
    down.weight = down.weight * mx.where(mx.arange(8) == 2, 1000, 1)[:, None, None]
    folder = tiny.save(tmp_path / "model", config, mlxlm.parameters(model))
    uses = np.ones((4, 8)) - np.eye(8)[2]
    Counts(Checkpoint(folder).catalog.structure, {"code": uses}, {"code": 99}).save(tmp_path / "p")
    bake = ("shard", folder, "-o", tmp_path / "out", "--bake", "code", "--keep", 0.75)
    cli(*bake, "--profile", tmp_path / "p", fails="--import")
    assert not (tmp_path / "out").exists()
    cli("calibrate", folder, "--import", tmp_path / "p")
    cli(*bake)
    kept = [bool(layer.layouts[2]) for layer in Manifest.load(tmp_path / "out").layers]
    assert kept == [False, True, False, False]
