"""GGUF files give the model that they hold."""

import json
import subprocess
import sys

import gguf
import mlx.core as mx
import numpy as np
import pytest
import tiny
import tiny_gguf
from gguf import GGMLQuantizationType as Kind
from tiny_gguf import ARCHITECTURES, as_floats, contents, write

import shard_tools
from mlx_expert_pager.measure.bench import load_resident
from shard_tools import mlxlm
from shard_tools.formats.manifest import Manifest
from shard_tools.sources.checkpoint import Checkpoint
from shard_tools.sources.gguf import blocks, weights

KEPT = {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5, "Q8_0": 8, "Q4_K": 4, "Q5_K": 5, "MXFP4": 4}
REQUANTISED = {"Q2_K": 4, "Q3_K": 5, "Q6_K": 8, "IQ4_XS": 6, "IQ4_NL": 6, "IQ2_XXS": 4, "TQ2_0": 4}


@pytest.fixture(autouse=True)
def several_chunks_a_tensor(monkeypatch):
    monkeypatch.setattr(weights, "CHUNK", 3000)


def distance(file, reference):
    model, _ = tiny.load(file, resident=0.5)
    got, wanted = (mx.concatenate(tiny.steps(m, 20, 2), axis=1) for m in (model, reference))
    return tiny.distance(got, wanted)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_architecture_gives_its_originals_logits(architecture, tmp_path):
    model, metadata, tensors = contents(architecture)
    assert distance(write(tmp_path / "m.gguf", metadata, tensors), model) < (
        1e-5 if tiny.EXACT else tiny.TOLERANCE
    )


@pytest.mark.parametrize(
    ("architecture", "changes", "lossy"),
    [
        ("granitemoe", {}, False),
        ("qwen35moe", {}, False),
        ("nemotron_h_moe", {}, False),
        ("qwen35moe", {"linear_value_head_dim": 16}, True),  # A group then spans two heads.
    ],
)
def test_quantised_rows_and_columns_are_put_back_in_order(architecture, changes, lossy, tmp_path):
    model, metadata, tensors = contents(architecture, **changes)
    file = write(tmp_path / "m.gguf", metadata, tensors, lambda name: Kind.Q8_0)
    checkpoint = Checkpoint(shard_tools.shard(file, tmp_path / "out"))
    originals = mlxlm.parameters(model)
    built = load_resident(checkpoint)
    assert sum("scales" in module for module in built.modules()) > 14
    assert bool(checkpoint.lossy) == lossy
    for name, got in as_floats(built).items():
        assert abs(got - originals[name]).max() <= 0.015 * abs(originals[name]).max(), name


@pytest.mark.parametrize(("gate", "lossy"), [("Q5_0", False), ("IQ4_NL", True), ("F16", False)])
def test_two_tensors_of_different_types_are_joined(gate, lossy, tmp_path):
    model, metadata, tensors = contents("qwen3next")
    kinds = {"blk.0.attn_qkv.weight": Kind.Q4_1, "blk.0.attn_gate.weight": Kind[gate]}
    file = write(tmp_path / "m.gguf", metadata, tensors, lambda name: kinds.get(name, Kind.F32))
    checkpoint = Checkpoint(shard_tools.shard(file, tmp_path / "out"))
    as_floats(built := load_resident(checkpoint))
    got = tiny_gguf.tensors_of("qwen3next", built, vars(model.args))
    for name, kind in kinds.items():
        wanted = gguf.dequantize(tiny_gguf.blocks(tensors[name], kind), kind)
        assert abs(got[name] - wanted).max() <= (0.03 if lossy else 0.01) * abs(wanted).max()
    assert bool(checkpoint.lossy) == lossy


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen35moe"])
def test_fused_tensors_are_cut_apart(architecture, tmp_path):
    model, metadata, tensors = contents(architecture)
    for fused, parts, axis in (
        ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
        ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
    ):
        rows = [tensors.pop(f"blk.1.{part}.weight") for part in parts]
        tensors[f"blk.1.{fused}.weight"] = np.concatenate(rows, axis)
    assert distance(write(tmp_path / "m.gguf", metadata, tensors), model) < tiny.TOLERANCE / 3


@pytest.mark.parametrize("architecture", ["gpt-oss", "qwen35moe"])
def test_ollamas_own_spellings_in_a_file_without_a_suffix(architecture, tmp_path, home):
    model, metadata, tensors = contents(architecture)
    if architecture == "gpt-oss":
        del metadata["gpt-oss.rope.scaling.type"]
        metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items()}
        metadata |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
        names = {"_output": "_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}
    else:
        metadata |= {"qwen35moe.attention.head_count_kv": [0, 1], "qwen35moe.block_count": 3}
        metadata |= {"qwen35moe.nextn_predict_layers": 1}
        others = ("v.blk.0.attn_q.weight", "mtp.fc.weight", "blk.2.nextn.eh_proj.weight")
        tensors |= dict.fromkeys(others, np.ones((4, 32), np.float32))
        names = {"ssm_dt.bias": "ssm_dt"}
    for old, new in names.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    file = write(tmp_path / f"sha256-{'a' * 64}", metadata | {"general.name": "My/Model"}, tensors)
    assert distance(file, model) < tiny.TOLERANCE / 3
    assert [path.name.split("@")[0] for path in home.glob("cache/shards/*")] == ["My-Model"]


@pytest.mark.parametrize("name", KEPT)
def test_a_type_that_mlx_can_hold_keeps_its_integers(name):
    kind = Kind[name]
    data = tiny_gguf.blocks(np.random.default_rng(0).normal(size=(6, 512)).astype("f4"), kind)
    (integers, *rest), to = blocks.take_apart(data, kind), blocks.kept_format(kind)
    arrays = [mx.array(part) for part in (blocks.pack(integers, to.bits), *rest)]
    got = mx.dequantize(*arrays, **to._asdict(), dtype=mx.float32)
    assert (to.group_size, to.bits) == (32, KEPT[name])
    # Only the order of a float32 product and sum may differ. A wrong integer is far more.
    np.testing.assert_allclose(got, gguf.dequantize(data, kind), rtol=0, atol=1e-6)


def test_each_tensor_keeps_its_own_type_and_the_build_says_what_was_requantised(tmp_path, cli):
    wide = dict.fromkeys(["hidden_size", "moe_intermediate_size"], 256)
    _, metadata, tensors = contents(**wide, num_experts=3, head_dim=128, num_attention_heads=2)
    matrices = [n for n, values in tensors.items() if values.ndim > 1 and "gate_inp" not in n]
    kinds = dict(zip(matrices, [*KEPT, *REQUANTISED, "F16"], strict=True))
    file = write(tmp_path / "m.gguf", metadata, tensors, lambda name: Kind[kinds[name]])
    cli("shard", file, "-o", tmp_path / "out")
    checkpoint = Checkpoint(tmp_path / "out")
    model = load_resident(checkpoint)
    modules = {path: module for path, module in model.named_modules() if "scales" in module}
    bits = sorted(module.bits for module in modules.values())
    assert bits == sorted([*KEPT.values(), *REQUANTISED.values()])
    as_floats(model)
    got = tiny_gguf.tensors_of("qwen3moe", model, {"num_hidden_layers": 2})
    for name, kind in kinds.items():
        wanted = gguf.dequantize(tiny_gguf.blocks(tensors[name], Kind[kind]), Kind[kind])
        # Half a step of the finer format, and bfloat16's rounding.
        limit = 2**-7 + (1 / (2 ** REQUANTISED[kind] - 1) if kind in REQUANTISED else 0)
        assert abs(got[name] - wanted).max() <= limit * abs(wanted).max(), kind
    assert sorted(note.split()[0] for note in checkpoint.lossy) == sorted(REQUANTISED)
    assert "**This build is lossy:**" in (tmp_path / "out/README.md").read_text()
    assert "Q6_K tensors" in cli("run", file, "hi", "--max-tokens", 1).stderr


def test_a_file_of_few_bits_says_before_its_download_that_it_will_grow(hub, tmp_path, cli):
    _, metadata, tensors = contents(hidden_size=256, moe_intermediate_size=256, num_hidden_layers=1)
    for name, kind in {"Q3_K_M": Kind.Q3_K, "IQ4_XS": Kind.IQ4_XS, "Q4_K_M": Kind.Q4_K}.items():
        types = {"exps": kind, "down": Kind.Q6_K if name == "Q4_K_M" else kind}

        def kind_of(tensor, types=types):
            return types["down" if "down" in tensor else "exps"] if "exps" in tensor else Kind.F32

        write(tmp_path / "repo" / f"m-{name}.gguf", metadata, tensors, kind_of)
    repo = hub.add("org/m-GGUF", tmp_path / "repo")
    said = cli("run", f"{repo}:Q3_K_M", "hi", "--max-tokens", 1, "--resident", 0.5).stderr
    assert said.index("from 3.4 to 5.5 bits") < said.index(f"Pick {repo}:Q4_K_M")
    assert said.index("Pick") < said.index("Downloading")
    plan = "plan", "--read-rate", "1GB"
    assert "from 4.2 to 6.5 bits" in cli(*plan, f"{repo}:IQ4_XS").stderr
    assert "grow" not in cli(*plan, f"{repo}:Q4_K_M").stderr


def test_gemmas_vocabulary_is_of_characters_and_bytes(tmp_path):
    _, metadata, tensors = contents("gemma4")
    words, special = ["▁", "a", "b", "▁a", "▁ab"], ["<eos>", "<bos>", "<turn|>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    own = {"model": "gemma4", "tokens": tokens, "merges": ["▁ a", "▁a b"], "add_bos_token": False}
    own |= {"token_type": [3] * 3 + [6] * 256 + [1] * 5, "bos_token_id": 1, "eos_token_id": 0}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    checkpoint = Checkpoint(write(tmp_path / "m.gguf", metadata, tensors))
    tokenizer = mlxlm.load_tokenizer(checkpoint.source, checkpoint.config, False)
    ids = tokenizer.encode("b abé<turn|>")
    assert [tokens[n] for n in ids] == ["<bos>", "b", "▁ab", "<0xC3>", "<0xA9>", "<turn|>"]
    assert tokenizer.decode(ids[1:-1]) == "b abé" and tokenizer.eos_token_ids == {0, 2}


def test_gemmas_that_cannot_be_run(tmp_path, cli):
    _, metadata, tensors = contents("gemma4")
    tensors["rope_freqs.weight"][8:16] = 1
    cli("run", write(tmp_path / "m.gguf", metadata, tensors), "hi", fails="rope_freqs.weight in")
    del metadata["gemma4.expert_count"]
    cli("run", write(tmp_path / "m.gguf", metadata, tensors), "hi", fails="a dense Gemma 4")


def test_bits_leaves_what_is_not_a_matrix(tmp_path):
    model, metadata, tensors = contents("qwen3next")
    file = write(tmp_path / "m.gguf", metadata, tensors, lambda name: Kind.BF16)
    built = load_resident(Checkpoint(shard_tools.shard(file, tmp_path / "out", bits=8)))
    originals = mlxlm.parameters(model)
    for name, got in as_floats(built).items():
        assert abs(got - originals[name]).max() <= 0.02 * abs(originals[name]).max(), name


def test_bits_quantises_an_unquantised_file_as_mlx_lm_would(tmp_path, cli):
    model, metadata, tensors = contents("granitemoe")
    model.set_dtype(mx.bfloat16)
    file = write(tmp_path / "m.gguf", metadata, tensors, lambda name: Kind.BF16)
    mlxlm.quantize(model, {}, 4)
    tiny.assert_same(tiny.load(file, bits=4, resident=0.5)[0], model)
    file = write(tmp_path / "q.gguf", metadata, tensors, lambda name: Kind.Q8_0)
    cli("run", file, "hi", "--bits", 4, fails="already has 8-bit experts")
    lowered = Manifest.load(shard_tools.shard(file, tmp_path / "out", expert_bits=3))
    assert {q.bits for _, q in lowered.layers[0].layout.quantization} == {3}


def vocabulary(tmp_path, words, **more):
    """A file whose tokens are the bytes, then `words` as pairs that merge, then three others."""
    _, metadata, tensors = contents()
    tokens = [*tiny_gguf.TOKENS[:256], *(word.replace(" ", "") for word in words)]
    tokens += ["<s>", "<think>", "<|call|>", "[PAD]"]
    own = {"tokens": tokens, "merges": words, "token_type": [1] * (len(tokens) - 4) + [3, 4, 3, 5]}
    own |= {"bos_token_id": len(tokens) - 4, "eos_token_id": len(tokens) - 4, **more}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    checkpoint = Checkpoint(write(tmp_path / "m.gguf", metadata, tensors))
    return checkpoint.source, mlxlm.load_tokenizer(checkpoint.source, checkpoint.config, False)


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [
        ("olmo", "aB Ġ1 2 34 . Ċ"),
        ("refact", "aB Ġ 1 2 3 4 . Ċ"),
        ("qwen2", "aB Ġ 1 2 3 4 .Ċ"),
        ("gpt-4o", "a B Ġ 12 3 4 .Ċ"),
        ("pixtral", "a B Ġ 1 2 3 4 .Ċ"),
    ],
)
def test_text_is_cut_by_the_rule_that_the_file_names(rule, pieces, tmp_path):
    _, tokenizer = vocabulary(tmp_path, ["a B", "Ġ 1", "3 4", "1 2", ". Ċ"], pre=rule)
    assert tokenizer.tokenize("aB 1234.\n") == pieces.split()


def test_special_tokens_end_tokens_and_sampling_come_from_the_metadata(tmp_path):
    source, tokenizer = vocabulary(tmp_path, ["a b"], add_bos_token=True)
    assert tokenizer.encode("ab<think><|call|>") == [257, 256, 258, 259]
    assert tokenizer.decode([257, 256, 258, 259], skip_special_tokens=True) == "ab<think>"
    assert tokenizer.eos_token_ids == {257, 259} and len(tokenizer) == 260
    assert tokenizer.chat_template == tiny_gguf.TEMPLATE
    sampling = source.read_json("generation_config.json")
    assert (sampling["temperature"], sampling["top_k"]) == (0.6, 20)


def test_the_first_run_shards_within_the_smallest_budget(tmp_path):
    """The file is larger than the budget's room for the model, and so is its one layer."""
    _, metadata, tensors = contents(hidden_size=256, num_hidden_layers=1)
    metadata |= {"qwen3moe.expert_count": 64}
    tensors["blk.0.ffn_gate_inp.weight"] = np.tile(tensors["blk.0.ffn_gate_inp.weight"], (8, 1))
    for part, shape in {"gate": (4096, 256), "up": (4096, 256), "down": (256, 4096)}.items():
        tensors[f"blk.0.ffn_{part}_exps.weight"] = np.broadcast_to(np.float32(0), (64, *shape))
    file = write(
        tmp_path / "m.gguf", metadata, tensors, lambda n: Kind.Q5_K if "exps" in n else Kind.F32
    )

    def run(*args):
        command = [sys.executable, "-m", "mlx_expert_pager", *map(str, args), "--json"]
        return json.loads(subprocess.check_output([*command, "--context", "128"]))

    plan = run("plan", file, "--read-rate", "1GB")
    budget = plan["min_budget_bytes"] + 5 * 10**6
    assert plan["needs_sharding"] and plan["download_bytes"] == 0
    reply = run("run", file, "hi", "--max-tokens", 2, "--budget", f"{budget / 1e6}MB")
    assert reply["peak_memory_bytes"] <= budget and reply["resident_fraction"] < 0.6
