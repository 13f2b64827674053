"""Tiny random models, made and run by mlx-lm alone, to hold mep against."""

import json
import os
from itertools import pairwise
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_expert_pager as mep
from mlx_expert_pager.measure.synthetic import write_tokenizer
from mlx_expert_pager.model import kvcache
from shard_tools import mlxlm

ROOT = Path(__file__).parent.parent
VOCABULARY = 320
ON_CPU = mx.default_device() == mx.cpu
# MEP_TEST_AS_GPU=1 runs the suite on the CPU with a GPU's model sizes and tolerances.
EXACT = ON_CPU and not os.environ.get("MEP_TEST_AS_GPU")
TOLERANCE = 0.03  # Of `distance`, for prefill on a GPU.
WINDOWS = ["sliding_attention", "full_attention", "sliding_attention", "full_attention"]
# On Hopper GPUs MLX's product is wrong for a matrix as narrow as one quantisation group, which no
# real model has. A CPU is spared the work.
WIDTH = 64 if EXACT else 192
EXPERT = 3 * WIDTH * WIDTH * 9 // 16  # Bytes, at 4 bits with a scale and a bias for each 64.

# Each family reads the keys it knows.
COMMON = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "intermediate_size_mlp"], WIDTH),
    **dict.fromkeys(["moe_intermediate_size", "moe_hidden_size"], WIDTH),
    **dict.fromkeys(["shared_intermediate_size", "shared_expert_intermediate_size"], WIDTH),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"], 2),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "num_shared_expert"], 1),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "mamba_n_groups"], 1),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers", "decoder_sparse_step"], 1),
    **dict.fromkeys(["num_attention_heads", "linear_num_value_heads"], WIDTH // 32),
    **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads", "full_attention_interval"], 2),
    **dict.fromkeys(["mamba_num_heads", "mamba_n_heads"], WIDTH // 16),
    **dict.fromkeys(["head_dim", "global_head_dim", "mamba_head_dim", "mamba_d_head"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "rotary_dim"], 32),
    **dict.fromkeys(["ssm_state_size", "mamba_d_state"], 32),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim"], WIDTH),
    **dict.fromkeys(["linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "conv_L_cache"], 4),
    **dict.fromkeys(["rms_norm_eps", "norm_eps", "layer_norm_epsilon", "post_norm_eps"], 1e-5),
    **dict.fromkeys(["attention_bias", "mlp_bias", "use_bias", "conv_bias", "use_cla"], False),
    **dict.fromkeys(["tie_word_embeddings", "mamba_proj_bias"], False),
    **dict.fromkeys(["norm_topk_prob", "use_qk_norm", "use_conv_bias", "mamba_conv_bias"], True),
    **dict.fromkeys(["logits_scaling", "embedding_multiplier", "residual_multiplier"], 1.0),
    "moe_shared_expert_intermediate_size": WIDTH,
    "num_hidden_layers": 4,
    "qk_rope_head_dim": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32768,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "partial_rotary_factor": 0.5,
    "routed_scaling_factor": 1.0,
    "attention_multiplier": 0.2,
    "sliding_window": 16,
    "mlp_only_layers": [],
}


def yarn(factor, original, kind="rope_type", **more):
    return {kind: "yarn", "factor": factor, "original_max_position_embeddings": original, **more}


def granite(attention, logits):
    scales = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": logits}
    return {**scales, "attention_multiplier": attention, "tie_word_embeddings": True}


def deepseek_yarn(mscale):
    return yarn(40, 4096, "type", beta_fast=32, beta_slow=1, mscale=mscale, mscale_all_dim=mscale)


QWEN3_NEXT = {"rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "rope_theta": 1e7}
GROUPED = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
# Only sizes differ from the real models. Scaled RoPE, biases, tied heads and the like each take a
# path of their own through mlx-lm, and a stand-in without them hides what breaks there.
FAMILIES = {
    "afmoe": {"layer_types": WINDOWS, "mup_enabled": True, "route_scale": 2.826},
    "bailing_moe": {
        **GROUPED,
        **{"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "rope_theta": 6e5},
    },
    "deepseek": {"norm_topk_prob": False, "rms_norm_eps": 1e-6},
    "deepseek_v2": {"rope_scaling": deepseek_yarn(0.707), "q_lora_rank": None},
    "deepseek_v3": {**GROUPED, "rope_scaling": deepseek_yarn(1.0), "rms_norm_eps": 1e-6},
    "dots1": {"routed_scaling_factor": 2.5, "rope_theta": 1e7},
    "ernie4_5_moe": {
        **{"moe_layer_interval": 1, "moe_layer_start_index": 1, "moe_num_shared_experts": 2},
        **{"tie_word_embeddings": True, "rope_theta": 5e5},
    },
    "exaone_moe": {
        **{"layer_types": WINDOWS, "is_moe_layer": [False, True, True, True]},
        **{"routed_scaling_factor": 2.5, "rope_theta": 1e6},
    },
    "gemma4": {
        **{"layer_types": WINDOWS, "enable_moe_block": True, "num_kv_shared_layers": 0},
        **{"hidden_size_per_layer_input": 0, "use_double_wide_mlp": False},
        **{"attention_k_eq_v": True, "global_head_dim": 64, "num_global_key_value_heads": 1},
        **{"final_logit_softcapping": 30.0, "tie_word_embeddings": True, "rms_norm_eps": 1e-6},
        "rope_parameters": {
            "full_attention": {
                **{"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
            },
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "glm4_moe": {"attention_bias": True, "routed_scaling_factor": 2.5, "rope_theta": 1e6},
    "glm4_moe_lite": {"routed_scaling_factor": 1.8, "partial_rotary_factor": 1, "rope_theta": 1e6},
    "gpt_oss": {
        **{"layer_types": WINDOWS, "attention_bias": True, "swiglu_limit": 7.0},
        "rope_scaling": yarn(32.0, 4096, beta_fast=32.0, beta_slow=1.0, truncate=False),
        "rope_theta": 150000,
    },
    "granitemoe": {**granite(0.015625, 6.0), "rope_theta": 1.5e6, "rms_norm_eps": 1e-6},
    "granitemoehybrid": {
        **granite(0.0078125, 6.0),
        "layer_types": ["mamba", "attention", "mamba", "attention"],
        "position_embedding_type": "nope",
    },
    "hunyuan": {
        **{"use_mixed_mlp_moe": True, "cla_share_factor": 2, "tie_word_embeddings": True},
        "rope_scaling": {"alpha": 1000.0, "factor": 1.0, "type": "dynamic"},
    },
    "jamba": {
        **{"attn_layer_offset": 1, "attn_layer_period": 2, "mamba_expand": 2},
        **{"expert_layer_offset": 1, "expert_layer_period": 2},
    },
    "Klear": {"rope_theta": 5e5},
    "laguna": {
        **{"layer_types": WINDOWS, "mlp_layer_types": ["dense"] + ["sparse"] * 3},
        **{"gating": "per-head", "moe_routed_scaling_factor": 2.5, "mlp_only_layers": [0]},
        "num_attention_heads_per_layer": [WIDTH // 16, WIDTH // 32] * 2,
        "rope_parameters": {
            "full_attention": yarn(32.0, 8192, beta_fast=64.0, beta_slow=1.0, rope_theta=5e5)
            | {"attention_factor": 1.0, "partial_rotary_factor": 0.5},
            "sliding_attention": {
                **{"rope_type": "default", "partial_rotary_factor": 1.0, "rope_theta": 1e4}
            },
        },
    },
    "lfm2_moe": {
        "tie_word_embeddings": True,
        **{"use_expert_bias": True, "full_attn_idxs": [1, 3], "conv_L_cache": 3, "rope_theta": 1e6},
    },
    "llama4": {
        **{"num_experts_per_tok": 1, "attention_chunk_size": 32, "interleave_moe_layer_step": 1},
        "rope_scaling": {
            **{"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192},
            **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
        "rope_theta": 5e5,
    },
    "minimax": {"rotary_dim": 16, "rope_theta": 5e6, "rms_norm_eps": 1e-6},
    "mixtral": {"rope_theta": 1e6, "sliding_window": None},
    "muse_spark": {
        "layer_types": WINDOWS,
        "rope_parameters": {"rope_theta": 10000.0},
        "layer_rope_theta": [10000.0, 0, 10000.0, 0],
        "final_logit_softcapping": 20.0,
        "output_multiplier": 1.0,
        "num_shared_experts": 0,
    },
    "nemotron_h": {
        **{"hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5, "n_groups": 2},
        **{"mlp_hidden_act": "relu2", "time_step_min": 0.001, "time_step_max": 0.1},
    },
    "olmoe": {"norm_topk_prob": False},
    "phimoe": {
        "sliding_window": 32768,
        "attention_bias": True,
        "rope_scaling": {
            **{"long_factor": [1.0 + i for i in range(16)], "short_factor": [1.0] * 16},
            **{"long_mscale": 1.243, "short_mscale": 1.243, "type": "longrope"},
        },
    },
    "qwen2_moe": {"norm_topk_prob": False, "rope_theta": 1e6, "rms_norm_eps": 1e-6},
    "qwen3_5_moe": {
        **QWEN3_NEXT,
        "attn_output_gate": True,
        "rope_parameters": {
            **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            **{"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
        },
    },
    "qwen3_moe": {"rope_theta": 1e6, "rms_norm_eps": 1e-6},
    "qwen3_next": QWEN3_NEXT,
}
NESTED = {"gemma4", "llama4", "muse_spark", "qwen3_5_moe"}


def config_for(family, **changes):
    config = {**COMMON, **FAMILIES[family], "model_type": family, **changes}
    if family in NESTED:
        towers = {"audio_config": {"out_hidden_size": WIDTH}, "out_hidden_size": WIDTH}
        outer = {"model_type": family, "vocab_size": config["vocab_size"], "text_config": config}
        return outer | (towers if family == "muse_spark" else {})
    return config


def build(family, dtype=mx.bfloat16, seed=0, **changes):
    config = config_for(family, **changes)
    model_class, args_class = mlxlm.utils._get_classes(config)
    mx.random.seed(seed)
    model = model_class(args_class.from_dict(config))
    # Routers and biases start at zero, and would hide a wrong expert or a lost bias.
    shaken = [
        (name, (value + 0.1 * mx.random.normal(value.shape)).astype(dtype))
        for name, value in tree_flatten(model.parameters())
        if mx.issubdtype(value.dtype, mx.floating)
    ]
    for name, value in shaken:
        if name.endswith("lm_head.weight"):
            value[-1] = 0  # The end token, which would otherwise cut replies short at random.
    model.update(tree_unflatten(shaken))
    return model, config


def save(folder, config, weights, files=1):
    folder.mkdir(parents=True, exist_ok=True)
    names = sorted(weights)
    for part in range(files):
        name = f"model-{part + 1:05}-of-{files:05}" if files > 1 else "model"
        held = {key: weights[key] for key in names[part::files]}
        mx.save_safetensors(str(folder / f"{name}.safetensors"), held, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["vocab_size"])
    return folder


def make(folder, family="qwen3_moe", bits=4, mode="affine", choose=None, scaled=False, **changes):
    """`choose(path)` gives one module's quantisation."""
    model, config = build(family, **changes)
    if bits:
        predicate = choose and (lambda path, _: choose(path))
        model, config = mlxlm.utils.quantize_model(
            model, config, None, bits, mode, scaled, predicate
        )
    return save(folder, config, dict(tree_flatten(model.parameters())), files=3)


class _InFloat32(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts
        experts.set_dtype(mx.float32)

    def __call__(self, x, indices):
        return self.experts(x.astype(mx.float32), indices).astype(x.dtype)


def need_quantized_cache(kv_bits):
    if kv_bits and not kvcache.device_can_quantize():
        pytest.skip("MLX has no product for a quantised KV cache here")


def resident(folder, widen=False):
    from shard_tools.routers import replace_module

    model, config = mlxlm.utils.load_model(folder)
    mlxlm.correct(model, config)  # What mlx-lm misreads is for transformers to judge.
    # Experts cut from a fused tensor are strided, and MLX's CUDA prefill reads them as dense.
    model.update(tree_map(mx.contiguous, model.parameters()))
    mx.eval(model.parameters())
    for path, module in mlxlm.expert_modules(model) if widen else ():
        replace_module(model, path, _InFloat32(module))
    return model


def load(*args, **options):
    """mep's model on MLX's kernels, whose logits are mlx-lm's bit for bit."""
    return mep.load(*args, **{"kernels": "mlx"} | options)


def tokens(count, seed=1):
    return mx.random.randint(0, 256, (1, count), key=mx.random.key(seed))


def steps(model, prompt=40, decode=6):
    """Lazy logits of a prefill, then of single tokens."""
    ids, cache = tokens(prompt + decode), mlxlm.cache.make_prompt_cache(model)
    spans = [(0, prompt)] * bool(prompt) + [(i, i + 1) for i in range(prompt, prompt + decode)]
    return [model(ids[:, a:b], cache=cache) for a, b in spans]


def distance(got, wanted):
    """How far the median token's logits are off, as a share of their norm."""
    a, b = got.astype(mx.float32), wanted.astype(mx.float32)
    error = mx.linalg.norm(a - b, axis=-1) / mx.linalg.norm(b, axis=-1)
    return mx.sort(error.flatten())[error.size // 2].item()


def assert_same(model, reference):
    """The same answers: bit for bit, but for prefill on a GPU."""
    got, wanted = steps(model), steps(reference)
    mx.eval(got, wanted)  # All at once, so that a slot overwritten too soon shows.
    assert all(mx.isfinite(logits).all().item() for logits in wanted)
    if not EXACT:
        assert distance(got[0], wanted[0]) < TOLERANCE
        got, wanted = steps(model, 0, 12), steps(reference, 0, 12)
    assert [mx.array_equal(a, b).item() for a, b in zip(got, wanted)] == [True] * len(wanted)


def assert_same_in_chunks(model, reference, count, chunk):
    """One call that `model` cuts into chunks, and decoding on the cache that it leaves."""
    after = 1 if EXACT else 7  # Rounding may change one token's experts, but not the median's.
    ids = tokens(count + after)
    ours, theirs = map(mlxlm.cache.make_prompt_cache, (model, reference))
    ends = [*range(0, count, chunk), count]
    wanted = [reference(ids[:, a:b], cache=theirs) for a, b in pairwise(ends)]
    assert_close(model(ids[:, :count], cache=ours), mx.concatenate(wanted, axis=1))
    got, wanted = (
        mx.concatenate([m(ids[:, i : i + 1], cache=cache) for i in range(count, ids.size)])
        for m, cache in ((model, ours), (reference, theirs))
    )
    assert_close(got, wanted)


def greedy(model, prompt, count):
    from mlx_lm.generate import generate_step

    return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=count)]


def assert_close(got, wanted):
    """For logits that come of a prefill."""
    assert mx.array_equal(got, wanted) if EXACT else distance(got, wanted) < TOLERANCE


def assert_greedy(tokens, reference, prompt, backend=None):
    """`tokens` are the reference's greedy reply, on `backend`'s kernels.

    Where prefill rounds differently, a near tie may fall the other way, and all that follows then
    differs too. So there most tokens must be all but the best after the tokens before them.
    """
    run = backend.run if backend else lambda function, *args: function(*args)
    if EXACT:
        assert tokens == run(greedy, reference, prompt, len(tokens))
        return
    # Step by step, as the reply was made: a GPU's kernels for one row and for many differ too.
    cache = mlxlm.cache.make_prompt_cache(reference)
    passes = [prompt[:-1], *([token] for token in prompt[-1:] + tokens[:-1])]
    outputs = [run(lambda ids=ids: reference(mx.array([ids]), cache=cache)) for ids in passes]
    logits = mx.concatenate(outputs[1:])[:, 0].astype(mx.float32)
    shortfall = (logits.max(-1) - logits[mx.arange(len(tokens)), mx.array(tokens)]) / logits.std(-1)
    assert mx.median(shortfall).item() < 4 * TOLERANCE


def encode(text):
    from tokenizers.pre_tokenizers import ByteLevel

    pieces = ByteLevel(add_prefix_space=False).pre_tokenize_str(text)
    alphabet = sorted(ByteLevel.alphabet())
    return [alphabet.index(letter) for piece, _ in pieces for letter in piece]
