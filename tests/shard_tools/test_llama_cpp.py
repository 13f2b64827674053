"""GGUF files from llama.cpp's own converter, against their originals and against llama.cpp.

These need torch, and LLAMA_CPP set to a folder of llama.cpp's sources. Those that run llama.cpp
itself need llama-cpp-python too. Granite's files take minutes to make, and are kept in
MEP_GRANITE_GGUF if that names a folder.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny
import tiny_gguf
from huggingface_hub import snapshot_download

import mlx_expert_pager as mep
from mlx_expert_pager.measure.bench import load_resident
from mlx_expert_pager.measure.quality import built_in_texts
from mlx_expert_pager.measure.synthetic import write_tokenizer
from shard_tools import mlxlm, shard
from shard_tools.sources.checkpoint import Checkpoint
from shard_tools.sources.gguf.header import parse_header
from shard_tools.sources.gguf.tokenizer import Vocabulary

pytestmark = pytest.mark.llama_cpp
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The converter knows tokenizers by a hash, and a tiny model's is new to it.
CONVERT = """
import os, sys
sys.path.insert(0, os.environ["LLAMA_CPP"])
import convert_hf_to_gguf, conversion.base
if os.environ["TINY"]:
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
convert_hf_to_gguf.main()
"""
WORDS = """
the The THE it's IT'S we'll don’t naïve straße Ünï 123 4567890 3.14 ½ ٣٤ x2 a_b -> ... ?! // {} </a>
你好世界 こんにちは 한국어 привет مرحبا हिन्दी ไทย 🙂 👩\u200d👩\u200d👧 🇩🇪 e\u0301
"""
PIECES = [
    *WORDS.split(),
    *(" ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u2003", "\x7f", "\x01"),
    *("<|end_of_text|>", "<|start_of_role|>", "<|tool_call|>", "<fim_prefix>", "<|im_end|>", "<|"),
]


def convert(folder, file, *options, is_tiny=True):
    command = [sys.executable, "-c", CONVERT, folder, "--outfile", file, *options]
    environment = os.environ | {"TINY": "1" * is_tiny}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return file


def quantize(source, file, kind):
    llama_cpp = pytest.importorskip("llama_cpp")
    settings = llama_cpp.llama_model_quantize_default_params()
    name = kind if kind == "ALL_F32" else f"MOSTLY_{kind}"
    settings.ftype, settings.allow_requantize = getattr(llama_cpp, f"LLAMA_FTYPE_{name}"), True
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(file), settings) == 0
    return file


def llama(file, **options):
    llama_cpp = pytest.importorskip("llama_cpp")
    return llama_cpp.Llama(str(file), verbose=False, n_threads=1, n_threads_batch=1, **options)


def their_logits(model, ids):
    model.reset()
    model.eval(ids)
    return mx.array(model.scores[: len(ids)])


def original(architecture, folder, **changes):
    """As transformers saves it, which is what publishers release. Wide enough for the K types."""
    import torch
    import transformers

    family = tiny_gguf.ARCHITECTURES[architecture]
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size")
    shared = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    sizes = dict.fromkeys((*widths, *shared), 256)
    sizes |= {"num_attention_heads": 8, "linear_num_value_heads": 8, "num_hidden_layers": 4}
    sizes |= {"mamba_num_heads": 8, "mamba_head_dim": 64}
    if family == "olmoe":
        sizes["num_key_value_heads"] = 8  # As in the real model. llama.cpp takes no fewer.
    config = tiny.config_for(family, **sizes)
    config = config.get("text_config", config)
    if family == "gpt_oss":  # llama.cpp rounds YaRN's bounds, whatever this says.
        config["rope_scaling"] = config["rope_scaling"] | {"truncate": True}
    kind = transformers.CONFIG_MAPPING[f"{family}_text" if family in tiny.NESTED else family]
    older = {
        "gemma4": {"global_head_dim", "num_global_key_value_heads"},
        "nemotron_h": {"hybrid_override_pattern"},
        "granitemoe": {"rope_theta", "rope_scaling"},
    }.get(family, {"rope_theta", "rope_scaling", "full_attention_interval", "num_experts"})
    known = {*kind().to_dict(), *older, "head_dim"} - {"model_type"}
    settings = {key: value for key, value in config.items() if key in known and value is not None}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(kind(**settings | changes))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not (
            name == "lm_head.weight" and model.config.tie_word_embeddings
        ):
            tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    write_tokenizer(folder, tiny.VOCABULARY - 20 * (family != "gemma4"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["ab"] = tokenizer["model"]["vocab"].pop("aaaaa")
    tokenizer["model"]["merges"] = [["a", "b"]]  # llama.cpp loads no vocabulary without one.
    if family == "gemma4":  # The converter takes only a tokenizer of Gemma's kind.
        tokenizer["model"]["byte_fallback"] = True
        tokenizer["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model.eval()


def converted(architecture, folder, name, *options):
    no_draft_head = ["--no-mtp"] * (architecture in ("qwen35moe", "qwen3next"))
    return convert(folder, folder.with_name(name), "--outtype", "f32", *no_draft_head, *options)


def logits_in_transformers(model):
    import torch

    return mx.array(model(torch.tensor(tiny.tokens(40).tolist())).logits[0].detach().numpy())


def as_mxfp4(folder):
    """gpt-oss's experts as OpenAI released them."""
    weights = mx.load(str(folder / "model.safetensors"))
    for name in [name for name in weights if name.endswith("_proj")]:
        packed, scales = mx.quantize(weights.pop(name).swapaxes(1, 2), mode="mxfp4")
        weights[f"{name}_blocks"] = packed.view(mx.uint8).reshape(*scales.shape, 16)
        weights[f"{name}_scales"] = scales
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))


def resident(file):
    return load_resident(Checkpoint(shard(file, file.with_suffix(""))))


def logits(model):
    return mep.load(model, resident=0.5, kernels="fast")[0](tiny.tokens(40))[0]


@pytest.mark.parametrize("architecture", tiny_gguf.ARCHITECTURES)
def test_a_tiny_model_agrees_with_its_original(architecture, tmp_path):
    wanted = logits_in_transformers(original(architecture, folder := tmp_path / "original"))
    fused = ["--fuse-qkv", "--split-max-tensors", "20"]
    fused += ["--fuse-gate-up-exps"] * (architecture in ("qwen35moe", "qwen3next"))
    converted(architecture, folder, "fused.gguf", *fused)
    files = converted(architecture, folder, "m.gguf"), next(tmp_path.glob("fused-*"))
    print(architecture, errors := [tiny.distance(logits(file), wanted) for file in files])
    assert max(errors) < 1e-4


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        tiny.yarn(4.0, 8192),
        tiny.yarn(4.0, 64, attention_factor=1.5, beta_fast=8.0, truncate=False),
    ],
    ids=["linear", "yarn", "yarn with every setting"],
)
def test_rope_scaling_agrees_with_its_original(scaling, tmp_path):
    model = original("qwen3moe", folder := tmp_path / "original", rope_scaling=dict(scaling))
    file = converted("qwen3moe", folder, "m.gguf")
    assert tiny.distance(logits(file), logits_in_transformers(model)) < 1e-4


@pytest.mark.parametrize("architecture", tiny_gguf.ARCHITECTURES)
def test_a_tiny_model_agrees_with_llama_cpp(architecture, tmp_path):
    pytest.importorskip("llama_cpp")
    original(architecture, folder := tmp_path / "original")
    file = converted(architecture, folder, "m.gguf")
    model = llama(file, logits_all=True, type_k=0, type_v=0)  # A KV cache in float32.
    theirs = their_logits(model, tiny.tokens(40)[0].tolist())
    print(architecture, apart := tiny.distance(logits(file), theirs))
    assert apart < 2e-3
    # Rounding flips a random model's routing, so here it is the weights that are compared.
    for kind in ("Q8_0", "Q4_K_M"):
        small = quantize(file, tmp_path / f"{kind}.gguf", kind)
        decoded = quantize(small, tmp_path / f"{kind}-decoded.gguf", "ALL_F32")
        got, exact = (tiny_gguf.as_floats(resident(each)) for each in (small, decoded))
        assert got.keys() == exact.keys()
        for name, values in exact.items():
            assert abs(got[name] - values).max() <= 0.012 * abs(values).max(), (kind, name)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    original("gpt-oss", folder := tmp_path / "original")
    as_mxfp4(folder)
    file = convert(folder, tmp_path / "m.gguf", "--outtype", "bf16")
    wanted = mlxlm.parameters(load_resident(Checkpoint(folder)))
    got = mlxlm.parameters(resident(file))
    assert got.keys() == wanted.keys() and any(name.endswith(".scales") for name in got)
    assert [n for n in got if not mx.array_equal(got[n], wanted[n].astype(got[n].dtype))] == []


@pytest.fixture(scope="module", params=["Q8_0", "Q4_K_M"])
def granite(request, tmp_path_factory):
    folder = Path(os.environ.get("MEP_GRANITE_GGUF") or tmp_path_factory.getbasetemp())
    whole, file = folder / "granite-BF16.gguf", folder / f"granite-{request.param}.gguf"
    if not (file.exists() or whole.exists()):
        convert(snapshot_download(GRANITE), whole, "--outtype", "bf16", is_tiny=False)
    return file if file.exists() else quantize(whole, file, request.param)


def varied_texts():
    dice = random.Random(0)
    mixed = ["".join(dice.choices(PIECES, k=dice.randint(1, 12))) for _ in range(3000)]
    return [*built_in_texts().values(), *PIECES, *mixed]


def differences(encode, model):
    return [
        text
        for text in varied_texts()
        if encode(text) != model.tokenize(text.encode(), special=True)
    ]


def test_granite_has_llama_cpps_token_ids(granite):
    checkpoint = Checkpoint(granite)
    tokenizer = mlxlm.load_tokenizer(checkpoint.source, checkpoint.config, False)
    assert differences(tokenizer.encode, llama(granite, vocab_only=True)) == []


VOCABULARIES = ["qwen2", "qwen35", "gemma-4", "mpt", "gpt-2", "starcoder", "llama-bpe"]


def real_vocabulary(name):
    """Its file among llama.cpp's sources, and mep's tokenizer from that."""
    file = Path(os.environ["LLAMA_CPP"]) / "models" / f"ggml-vocab-{name}.gguf"
    data = file.read_bytes()
    metadata = parse_header(name, len(data), lambda at, n: data[at : at + n]).metadata
    return file, Vocabulary(metadata, "").tokenizer()


@pytest.mark.parametrize("name", VOCABULARIES)
def test_other_real_vocabularies_have_llama_cpps_token_ids(name):
    file, tokenizer = real_vocabulary(name)
    assert differences(lambda text: tokenizer.encode(text).ids, llama(file, vocab_only=True)) == []


def test_gemmas_real_vocabulary_has_its_originals_token_ids():
    """llama.cpp's own tests record what the original tokenizer gave for their texts."""
    file, tokenizer = real_vocabulary("gemma-4")
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    wanted = [[*map(int, line.split())] for line in Path(f"{file}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == wanted
    assert [*map(tokenizer.decode, wanted)] == texts and len(texts) > 40


def test_granite_has_llama_cpps_perplexity(granite):
    model, tokenizer = mep.load(granite, resident=0.75, kernels="fast")
    theirs, losses = llama(granite, logits_all=True), []
    for text in built_in_texts().values():
        ids = tokenizer.encode(text)[:512]
        both = model(mx.array([ids]))[0].astype(mx.float32), their_logits(theirs, ids)
        losses.append(np.array([nn.losses.cross_entropy(x[:-1], mx.array(ids[1:])) for x in both]))
    ours, wanted = np.exp(np.concatenate(losses, axis=1).mean(axis=1))
    each = [round(float(np.exp(a.mean() - b.mean())), 4) for a, b in losses]
    print(granite.name, sum(x.shape[1] for x in losses), "tokens:", ours, wanted, "each:", each)
    assert ours == pytest.approx(wanted, rel=0.02)
