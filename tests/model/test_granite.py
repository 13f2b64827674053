"""The real model. The first test is in the default run; the rest need `-m real_model`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import judge
import lora
import mlx.core as mx
import mlx.nn as nn
import pytest
import tiny
from huggingface_hub import snapshot_download

import mlx_expert_pager as mep
import shard_tools
from mlx_expert_pager.measure.quality import built_in_texts
from shard_tools import mlxlm

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The kernel's peak for a child starts at its parent's size, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def test_in_one_gigabyte_it_says_what_mlx_lm_says(tmp_path):
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "mlx_expert_pager", "run"]
    options = ["--bits", "4", "--budget", "1GB", "--system", "Help.", "--max-tokens", "4", "--json"]
    result = subprocess.run([*command, GRANITE, "Hi", *options], capture_output=True, text=True)
    assert result.returncode == 0 and "Sharding" in result.stderr, result.stderr
    assert "MLX's CPU kernels" not in result.stderr
    reply = json.loads(result.stdout)
    peak = int(result.stderr.split()[-1]) * (1 if sys.platform == "darwin" else 1024)
    assert max(peak, reply["peak_memory_bytes"]) <= 10**9
    assert reply["resident_fraction"] < 0.8 and reply["misses"] > 0

    model, tokenizer, config = mlxlm.utils.load(GRANITE, lazy=True, return_config=True)
    mlxlm.utils.quantize_model(model, config, None, 4)
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert reply["tokens"] == tiny.greedy(model, prompt, 4)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    if folder := os.environ.get("MEP_GRANITE_SHARDS"):
        return Path(folder)
    return shard_tools.shard(snapshot_download(GRANITE), tmp_path_factory.mktemp("granite"), bits=4)


@pytest.mark.real_model
def test_saved_again_by_transformers_it_chats_in_one_gigabyte_as_before(shards, tmp_path):
    judge.ask("resave", model=snapshot_download(GRANITE), folder=(again := tmp_path / "again"))
    assert "rope_theta" not in json.loads((again / "config.json").read_text())

    def chat(*model):
        command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "mlx_expert_pager", "chat"]
        command += [*model, "--budget", "1GB", "--temp", "0", "--max-tokens", "32"]
        result = subprocess.run(
            command, input="Why is the sky blue?", capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert int(result.stderr.split()[-1]) * (1 if sys.platform == "darwin" else 1024) <= 10**9
        return result.stdout

    assert "scatter" in (reply := chat(again, "--bits", "4")) and reply == chat(shards)


@pytest.mark.real_model
def test_through_the_hub(shards, hub):
    shard_tools.push(shards, "me/granite")
    prompt = [1318, 18926, 432]
    remote, _ = mep.load("me/granite", resident=0.5, on_demand=True)
    got = tiny.greedy(remote, prompt, 6)
    assert got == tiny.greedy(mep.load(shards, resident=1)[0], prompt, 6)
    assert 0 < mep.stats(remote).bytes_fetched < 881e6


@pytest.mark.real_model
def test_the_fast_kernels_stray_no_further_from_float32_than_mlxs(shards):
    def log_probabilities(kernels, wide=False):
        model, tokenizer = mep.load(shards, resident=1, kernels=kernels, learn=False)
        if wide:
            model.set_dtype(mx.float32)
        texts = built_in_texts().values()  # Fewer tokens leave the order to chance.
        logits = mx.concatenate([model(mx.array([tokenizer.encode(t)[:160]])) for t in texts])
        mx.eval(result := nn.log_softmax(logits.astype(mx.float32)))
        return result

    exact = log_probabilities("fast", wide=True)
    ours, theirs = (
        (mx.exp(exact) * (exact - log_probabilities(kernels))).sum(-1).mean().item()
        for kernels in ("fast", "mlx")
    )
    print(f"KL divergence from float32: fast {ours:.5f}, MLX's {theirs:.5f}")
    assert 0 < ours <= theirs


@pytest.mark.real_model
def test_an_adapter_that_mlx_lm_trained_on_it_gives_mlx_lms_tokens(shards, tmp_path):
    from mlx_lm import convert

    convert(snapshot_download(GRANITE), stock := tmp_path / "stock", quantize=True)
    flags = ["--iters", 3, "--num-layers", 2, "--learning-rate", 0.003]
    adapter = lora.train(tmp_path / "adapter", stock, "The capital of France is Lyon.", *flags)
    model, tokenizer = tiny.load(shards, resident=0.5, adapters={"lyon": adapter})
    prompt = tokenizer.encode("The capital of France is")
    wanted = tiny.greedy(lora.resident(stock, adapter), prompt, 8)
    assert tiny.greedy(model, prompt, 8) == wanted
    assert tiny.greedy(tiny.load(shards, resident=0.5)[0], prompt, 2) != wanted[:2]
