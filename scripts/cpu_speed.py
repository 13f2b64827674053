"""The fast CPU kernels beside llama.cpp, and beside MLX's kernels, in one run.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
    mep shard ibm-granite/granite-3.1-1b-a400m-instruct --bits 4 -o GRANITE
    python scripts/cpu_speed.py GRANITE

llama.cpp gets the same weights, each tensor as Q4_0 or Q8_0 to match its bits here. Every contender
has a process of its own, and they take turns, so that a machine whose speed drifts treats them
alike. Each round is a new prompt and then a greedy reply; the figures are medians over the rounds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any

import numpy as np

TEXTS = Path(__file__).parent.parent / "mlx_expert_pager" / "measure" / "texts"
Round = Callable[[dict[str, Any]], dict[str, Any]]
TENSORS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.switch_mlp.gate_proj": "ffn_gate_exps",
    "block_sparse_moe.switch_mlp.up_proj": "ffn_up_exps",
    "block_sparse_moe.switch_mlp.down_proj": "ffn_down_exps",
}


def write_gguf(shards: str, path: Path) -> None:
    import gguf
    import mlx.core as mx

    from mlx_expert_pager.measure.bench import load_resident
    from shard_tools.routers import module_at
    from shard_tools.sources.checkpoint import Checkpoint

    model = load_resident(Checkpoint(shards))
    args, writer = model.args, gguf.GGUFWriter(path, "granitemoe")
    for key, value in {
        "context_length": args.max_position_embeddings,
        "embedding_length": args.hidden_size,
        "feed_forward_length": args.intermediate_size,
        "block_count": args.num_hidden_layers,
        "head_count": args.num_attention_heads,
        "head_count_kv": args.num_key_value_heads,
        "layer_norm_rms_eps": args.rms_norm_eps,
        "rope_freq_base": args.rope_theta,
        "expert_count": args.num_local_experts,
        "expert_used_count": args.num_experts_per_tok,
        "vocab_size": args.vocab_size,
        "attention_scale": args.attention_multiplier,
        "embedding_scale": args.embedding_multiplier,
        "residual_scale": args.residual_multiplier,
        "logit_scale": args.logits_scaling,
        "tokenizer_model": "no_vocab",
    }.items():
        getattr(writer, f"add_{key}")(value)
    names = {"embed_tokens": "token_embd", "norm": "output_norm"}
    for layer in range(args.num_hidden_layers):
        names |= {f"layers.{layer}.{ours}": f"blk.{layer}.{name}" for ours, name in TENSORS.items()}
    for ours, name in names.items():
        m, kind = module_at(model.model, ours), gguf.GGMLQuantizationType.F32
        weight = m.weight
        if "scales" in m:
            weight = mx.dequantize(m.weight, m.scales, m.biases, m.group_size, m.bits)
            kind = kind if "router" in ours else gguf.GGMLQuantizationType[f"Q{m.bits}_0"]
        values = np.asarray(weight.astype(mx.float32))
        if name.endswith(("attn_q", "attn_k")):
            # Its RoPE turns neighbours together, where MLX's pairs the two halves of a head.
            half = args.hidden_size // args.num_attention_heads // 2
            values = (
                values.reshape(-1, 2, half, args.hidden_size).swapaxes(1, 2).reshape(values.shape)
            )
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_contender(path: str, threads: int) -> Round:
    import llama_cpp

    model = llama_cpp.Llama(
        path, n_ctx=1024, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )

    def step(ids: list[int]) -> int:
        model.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    def run(asked: dict[str, Any]) -> dict[str, Any]:
        model.reset()
        began = time.perf_counter()
        first = step(asked["long"])
        prefill = len(asked["long"]) / (time.perf_counter() - began)
        model.reset()
        token = step(asked["short"])
        began = time.perf_counter()
        for _ in range(asked["tokens"] - 1):
            token = step([token])
        decode = (asked["tokens"] - 1) / (time.perf_counter() - began)
        return {"prefill": prefill, "decode": decode, "first": first}

    return run


def mep_contender(shards: str, options: dict[str, Any]) -> Round:
    import mlx_expert_pager as mep

    session = mep.Session(shards, sampling="greedy", learn=False, speculation="off", **options)

    def run(asked: dict[str, Any]) -> dict[str, Any]:
        long = session.complete(asked["long_text"], max_tokens=1).result()
        short = session.chat(asked["messages"], max_tokens=asked["tokens"]).stats
        speeds = {"prefill": long.stats.prefill_tps, "decode": short.decode_tps}
        return speeds | {"first": long.tokens[0], "peak": short.peak_memory_bytes}

    return run


def serve(who: list[Any]) -> None:
    run = (llama_cpp_contender if who[0] == "llama.cpp" else mep_contender)(*who[1:])
    print(flush=True)
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)


def race(contenders: dict[str, list[Any]], args: argparse.Namespace) -> dict[str, list[Any]]:
    from transformers import AutoTokenizer

    tokenizer, running = AutoTokenizer.from_pretrained(args.shards), {}
    for name, who in contenders.items():
        command = [sys.executable, __file__, args.shards, "--only", json.dumps(who)]
        running[name] = process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        assert process.stdout and process.stdout.readline(), f"{name} did not start"
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    texts = sorted(TEXTS.iterdir())
    for number in range(1 + args.rounds):  # The first is a warm-up.
        text = texts[number % len(texts)].read_text(encoding="utf-8")
        long = tokenizer.encode(f"{number}. {text * 4}")[: args.prompt_tokens]
        messages = [{"role": "user", "content": f"Write {900 + number} words on: {text[:80]}"}]
        short = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        asked = {"long": long, "long_text": tokenizer.decode(long), "short": short}
        line = json.dumps(asked | {"messages": messages, "tokens": args.tokens})
        for name, process in running.items():
            assert process.stdout
            print(line, file=process.stdin, flush=True)
            results[name].append(json.loads(process.stdout.readline()))
            print(name, results[name][-1], file=sys.stderr)
    for process in running.values():
        process.communicate()
    return {name: rounds[1:] for name, rounds in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shards", help="of a Granite MoE model")
    parser.add_argument("--budget", default="1GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--gguf", type=Path, help="keep the converted model here, and reuse it")
    parser.add_argument("--only", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return serve(args.only)
    import psutil

    with tempfile.TemporaryDirectory() as temporary:
        gguf = args.gguf or Path(temporary) / "model.gguf"
        if not gguf.exists():
            write_gguf(args.shards, gguf)
        cores = psutil.cpu_count() or 1
        counts = sorted({max(1, cores // 2), cores})
        contenders: dict[str, list[Any]] = {
            f"llama.cpp, threads: {n}": ["llama.cpp", str(gguf), n] for n in counts
        }
        contenders["mep, resident"] = ["mep", args.shards, {"resident": 1.0}]
        contenders["mep, paged"] = ["mep", args.shards, {"budget": args.budget}]
        results = race(contenders, args)
    speeds = {
        name: {key: median(r[key] for r in rounds) for key in ("decode", "prefill")}
        for name, rounds in results.items()
    }
    for name, speed in speeds.items():
        print(f"{name}: decoding {speed['decode']:.1f}, prefill {speed['prefill']:.1f} tokens/s")
    ours, paged = speeds.pop("mep, resident"), speeds.pop("mep, paged")
    for key in ("decode", "prefill"):
        print(f"{key}: {ours[key] / max(s[key] for s in speeds.values()):.2f} x llama.cpp's best")
    peak = results["mep, paged"][-1]["peak"] / 1e6
    print(f"paged: {paged['decode'] / ours['decode']:.2f} x resident, with a peak of {peak:.0f} MB")


if __name__ == "__main__":
    main()
