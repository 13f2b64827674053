"""LoRA adapters, held against mlx-lm's own."""

import json
import shutil

import lora
import mlx.core as mx
import pytest
import tiny

import mlx_expert_pager as mep
from mlx_expert_pager.model.adapters import AdapterFile, adapters_of, loaded
from mlx_expert_pager.model.forward import runtime_of
from mlx_expert_pager.model.loading import open_model
from mlx_expert_pager.model.spec import ModelSpec
from mlx_expert_pager.options import Options


@pytest.fixture(scope="module")
def three(stock, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: lora.make(root / name, stock, i) for i, name in enumerate(["a", "b", "code"])}


@pytest.mark.parametrize(
    ("family", "keys", "share"),
    [
        ("qwen3_moe", None, 0.25),
        ("qwen3_moe", None, 1.0),
        ("qwen3_moe", ["mlp.switch_mlp.down_proj", "lm_head", "model.embed_tokens"], 0.25),
        ("granitemoe", ["self_attn.v_proj", "model.embed_tokens"], 0.25),  # Its head is tied.
        ("gpt_oss", None, 0.25),
    ],
)
def test_an_adapter_gives_mlx_lms_logits(family, keys, share, tmp_path):
    folder = tiny.make(tmp_path / "model", family)
    adapter = lora.make(tmp_path / "adapter", folder, keys=keys)
    model, _ = mep.load(folder, resident=share, adapters={"mine": adapter})
    tiny.assert_same(model, lora.resident(folder, adapter))
    assert tiny.distance(model(tiny.tokens(9)), tiny.resident(folder)(tiny.tokens(9))) > 0.1


@pytest.mark.skipif(not tiny.EXACT, reason="the fast kernels are the CPU's")
def test_with_the_fast_kernels_a_row_does_not_depend_on_its_batch(sharded, stock, three):
    options = {"resident": 0.25, "kernels": "fast", "adapters": {"a": three["a"]}}
    whole, cut = (mep.load(sharded, prefill_chunk=n, **options)[0] for n in (64, 1))
    ids = tiny.tokens(20)
    assert mx.array_equal(whole(ids), cut(ids))
    assert tiny.distance(whole(ids), lora.resident(stock, three["a"])(ids)) < 0.05


def test_the_least_recently_used_makes_way(stock, three, tmp_path, steady, monkeypatch):
    reads, read = [], AdapterFile.read
    monkeypatch.setattr(AdapterFile, "read", lambda s, m: reads.append(s.name) or read(s, m))
    paths = three | {"b": shutil.copytree(three["b"], tmp_path / "b")}
    spec = ModelSpec(stock, Options("1GB", adapters=paths))
    model, size = open_model(spec), spec.adapters[0].nbytes
    adapters, runtime = adapters_of(model), runtime_of(model)
    monkeypatch.setattr(loaded, "KEPT_SHARE", 2.5 * size / 10**9)
    assert runtime.statement()["adapters"] == size > 50_000
    for name, is_read in zip(["a", "b", "a", "code", "a", "b"], [1, 1, 0, 1, 0, 1]):
        reads.clear()
        adapters.use(name)
        assert bool(reads) == is_read
    assert runtime.statement()["adapters"] == 2 * size
    adapters.use("code")
    adapters.use("a")
    lora.make(paths["b"], stock, seed=9)
    with pytest.raises(mep.PagerError, match="'b' has changed on disk"):
        adapters.use("b")
    assert adapters.active is None


def test_the_least_budget_has_room_for_the_largest(stock, three, tmp_path, steady):
    large = lora.make(tmp_path / "large", stock, rank=256)
    options = Options("1GB"), Options("1GB", adapters={"a": three["a"], "large": large})
    bare, adapted = (ModelSpec(stock, each).ledger().plan.min_budget for each in options)
    assert adapted - bare >= (large / "adapters.safetensors").stat().st_size > 4 * 10**6


def test_what_does_not_fit_is_refused_by_name(stock, hybrid, three, tmp_path, cli):
    def refused(path, why):
        result = cli("run", stock, "hi", "--adapter", f"mine={path}", fails=why)
        assert "'mine'" in result.stderr

    def edited(config=None, tensors=None):
        folder = shutil.copytree(three["a"], tmp_path / "copy", dirs_exist_ok=True)
        if config:
            (folder / "adapter_config.json").write_text(config)
        if tensors:
            weights = mx.load(str(three["a"] / "adapters.safetensors"))
            mx.save_safetensors(str(folder / "adapters.safetensors"), tensors(weights))
        return folder

    refused(lora.make(tmp_path / "other", hybrid), "which this model lacks")
    refused(lora.make(tmp_path / "few", tiny.make(tmp_path / "eight")), "this model needs")
    refused(tmp_path / "nowhere", "is not at")
    refused(stock, "has no adapter_config.json")
    refused(edited("{"), "is damaged")
    refused(edited('{"lora_parameters": {"alpha": 8}}'), "it lacks 'scale'")
    refused(edited('{"fine_tune_type": "dora"}'), "mlx_lm.fuse")
    refused(edited('{"peft_type": "LORA"}'), "PEFT")
    refused(edited(tensors=lambda weights: dict(sorted(weights.items())[1:])), "It lacks model.")
    cut = edited() / "adapters.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    refused(cut.parent, "is truncated")
    cli("run", stock, "hi", "--adapter", three["a"], fails="a name and a path")
    cli("run", stock, "hi", "--adapter", "a=x", "--adapter", "a=y", fails="Two adapters")
    cli("run", stock, "hi", "--adapter", f"none={three['a']}", fails="can't name an adapter")
    with pytest.raises(mep.PagerError, match="need a Session"):
        mep.load(stock, adapters=three)


def test_a_checkpoint_of_the_training_and_a_config_saved_by_notepad(stock, three, tmp_path):
    folder = shutil.copytree(three["a"], tmp_path / "my adapter")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig")
    early = shutil.copy(three["b"] / "adapters.safetensors", folder / "0100_adapters.safetensors")
    model, _ = mep.load(stock, resident=0.25, adapters={"early": early})
    tiny.assert_same(model, lora.resident(stock, three["b"]))
