"""Where each family's class in mlx-lm parts from transformers', found by varying its settings.

tests/model/test_judge.py holds this table against transformers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from . import ranges, rope
from .rope import Config

Allowed = dict[str, Sequence[Any]]
# Names for one setting. A class that reads one of them gets it from any other.
SYNONYMS = (
    ranges.COUNTS,
    ranges.TOP_K,
    ("num_shared_experts", "n_shared_experts"),
    ("norm_topk_prob", "moe_renormalize"),
    ("n_group", "num_expert_group"),
    ("max_position_embeddings", "model_max_length"),
    ("rms_norm_eps", "layernorm_epsilon"),
)
SILU: Allowed = {"hidden_act": ["silu", "swish"]}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Family:
    arguments: str  # mlx-lm's module, and its dataclass of settings unless that is `ModelArgs`.
    # From the language model's config: the settings to add or to change, in mlx-lm's terms.
    derive: Callable[[Config], Config] = lambda _: {}
    # From the same: the only values that each of these settings may have.
    only: Callable[[Config], Allowed] = lambda _: SILU
    defaults: Config = field(default_factory=dict)  # For what transformers has no setting for.
    renames: tuple[tuple[str, str], ...] = ()  # Of tensors: a pattern, and what it becomes.
    model_type: str | None = None  # mlx-lm's, where it differs.
    takes_scaling: bool = True  # Whether the class can be built with any `rope_scaling`.


def _layers(config: Config) -> range:
    return range(config["num_hidden_layers"])


def _no_window(config: Config) -> Allowed:
    """A window as long as the context is none."""
    window = config.get("sliding_window") or 0
    harmless = window >= config.get("max_position_embeddings", 2**17) or not window
    return SILU | ({} if harmless else {"sliding_window": [None]})


def _all_full(config: Config) -> Allowed:
    return SILU | {"layer_types": [[FULL for _ in _layers(config)]]}


def _qwen_window(config: Config) -> Allowed:
    return SILU | ({"use_sliding_window": [False]} if _no_window(config) != SILU else {})


def _small_epsilon(config: Config) -> Allowed:
    """One library gives some norms the config's epsilon, and the other 1e-6."""
    return {"rms_norm_eps": [1e-5]} if config["rms_norm_eps"] > 1e-5 else {}


def _dense_layers(config: Config) -> Config:
    kinds = config.get("mlp_layer_types")
    return {"first_k_dense_replace": kinds.count("dense")} if kinds else {}


def _dense_first(config: Config) -> Allowed:
    dense = config.get("first_k_dense_replace", 0)
    kinds = ["dense" if i < dense else "sparse" for i in _layers(config)]
    return SILU | {"mlp_layer_types": [kinds]}


def _latent(config: Config) -> Allowed:
    return _dense_first(config) | _small_epsilon(config) | {"attention_bias": [False]}


def _interval(config: Config) -> Config:
    kinds = config.get("layer_types")
    if not kinds or SLIDING in kinds:  # These families have no such layers.
        return {"layer_types": None}
    return {"full_attention_interval": [*kinds, FULL].index(FULL) + 1}


def _regular(config: Config) -> Allowed:
    interval = config.get("full_attention_interval", 4)
    return SILU | {
        "layer_types": [[LINEAR if (i + 1) % interval else FULL for i in _layers(config)]]
    }


def _head_dim(config: Config) -> Config:
    usual = config["hidden_size"] // config["num_attention_heads"]
    return {"head_dim": config.get("head_dim") or usual}


def _usual_head_dim(config: Config) -> Allowed:
    return {"head_dim": [config["hidden_size"] // config["num_attention_heads"]]}


def _qwen3(config: Config) -> Config:
    return _head_dim(config) | {"mlp_only_layers": config.get("mlp_only_layers") or []}


def _new_rope(config: Config) -> Config:
    """For a class that reads only transformers 5's spelling."""
    return {"rope_parameters": rope.settings_of(config)}


def _gemma4(config: Config) -> Config:
    """transformers 5 writes what differs in the full layers once for each of them."""
    if (table := config.get("per_layer_config")) is None:
        return {}
    own: Config = next(iter(table.values()), {})
    return {
        "global_head_dim": own.get("head_dim", config["head_dim"]),
        "num_global_key_value_heads": own.get("num_key_value_heads"),
    }


def _gemma4_only(config: Config) -> Allowed:
    table = config.get("per_layer_config") or {}
    own: Config = next(iter(table.values()), {})
    own = {key: own[key] for key in ("head_dim", "num_key_value_heads") if key in own}
    full = [i for i, kind in enumerate(config.get("layer_types") or ()) if kind == FULL]
    alike = sorted(map(int, table)) in (full, []) and all(x == own for x in table.values())
    return {
        "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"],
        "use_bidirectional_attention": ["vision", False],
        "per_layer_config": [table if alike else dict.fromkeys(map(str, full), own)],
    }


def _granite_hybrid(config: Config) -> Config:
    names = {LINEAR: "mamba", FULL: "attention"}
    rotates = config.get("position_embedding_type") == "rope"
    return {
        "layer_types": [names.get(kind, kind) for kind in config["layer_types"]],
        "position_embedding_type": "rope" if rotates else "nope",
    }


def _exaone(config: Config) -> Config:
    kinds = config.get("mlp_layer_types")
    sparse = {"is_moe_layer": [kind == "sparse" for kind in kinds]} if kinds else {}
    return _head_dim(config) | sparse


def _kimi_linear(config: Config) -> Config:
    if "linear_num_heads" not in config:
        return {}
    linear = {
        "kda_layers": [i + 1 for i, kind in enumerate(config["layer_types"]) if kind == LINEAR],
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }
    return _dense_layers(config) | {"linear_attn_config": linear}


def _llama4(config: Config) -> Allowed:
    rotates = [int((i + 1) % 4 != 0) for i in _layers(config)]
    step = config["interleave_moe_layer_step"]
    return {
        **SILU | _small_epsilon(config),
        "no_rope_layers": [rotates, []],
        "no_rope_layer_interval": [4],
        "layer_types": [["chunked_attention" if r else FULL for r in rotates]],
        "moe_layers": [list(_layers(config)[step - 1 :: step])],
        "num_experts_per_tok": [1],
    }


def _mimo(config: Config) -> Config:
    if not rope.is_per_layer(config):
        return {}
    full, sliding = rope.settings_of(config, FULL), rope.settings_of(config, SLIDING)
    return {
        "hybrid_layer_pattern": [int(kind == SLIDING) for kind in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "sliding_window_size": config.get("sliding_window_size") or config["sliding_window"],
        "rope_theta": full["rope_theta"],
        "swa_rope_theta": sliding["rope_theta"],
        "partial_rotary_factor": full["partial_rotary_factor"],
        "swa_num_attention_heads": config["num_attention_heads"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "swa_head_dim": config["head_dim"],
        "swa_v_head_dim": config["v_head_dim"],
    }


def _minimax(config: Config) -> Config:
    share = config.get("partial_rotary_factor", 1)
    return {"rotary_dim": config.get("rotary_dim") or int(_head_dim(config)["head_dim"] * share)}


def _minimax_m3(config: Config) -> Config:
    """transformers writes a `rotary_dim` that it doesn't use."""
    return {"rotary_dim": int(config["head_dim"] * config.get("partial_rotary_factor", 1))}


def _bailing(config: Config) -> Config:
    shared = config.get("moe_shared_expert_intermediate_size") or config["moe_intermediate_size"]
    return _dense_layers(config) | {
        "head_dim": config.get("linear_head_dim") or config["head_dim"],
        "moe_shared_expert_intermediate_size": shared,
    }


def _bailing_only(config: Config) -> Allowed:
    unlimited = [[0 for _ in _layers(config)]]
    return (
        _latent(config)
        | _regular(config | {"full_attention_interval": config["layer_group_size"]})
        | dict.fromkeys(("expert_swiglu_limit_list", "share_expert_swiglu_limit_list"), unlimited)
        | dict.fromkeys(("norm_topk_prob", "moe_renormalize", "kda_safe_gate"), (True,))
    )


_NOAUX = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_SPARSE_MOE = (r"\.mlp\.", ".block_sparse_moe.")
_GRANITE = ((r"\.router\.weight", ".router.layer.weight"),)
_NESTED = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
)
_DEEPSEEK_V3 = Family("deepseek_v3", only=lambda _: SILU | {"scoring_func": ["sigmoid"]})
_MINIMAX = Family(
    "minimax",
    _minimax,
    _all_full,  # transformers' own `minimax` is an older model, with linear attention.
    {"shared_intermediate_size": 0},
    (_SPARSE_MOE,),
)
_GEMMA4 = Family("gemma4_text", _gemma4, _gemma4_only)
_HUNYUAN = Family(
    "hunyuan",
    # Its class can't be built without an `alpha`. The config's own is applied afterwards.
    lambda _: {"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1.0}},
    lambda c: SILU | _usual_head_dim(c) | {"tie_word_embeddings": [True]},
    {
        **{"use_mixed_mlp_moe": True, "num_shared_expert": 1, "use_qk_norm": True},
        **{"use_cla": False, "cla_share_factor": 1},
    },
    model_type="hunyuan",
)

FAMILIES = {
    "afmoe": Family("afmoe"),
    "bailing_hybrid": Family(
        "bailing_moe_v3", _bailing, _bailing_only, model_type="bailing_moe_v3"
    ),
    "bailing_moe": Family("bailing_moe"),
    "bailing_moe_linear": Family("bailing_moe_linear"),
    "deepseek": Family("deepseek", takes_scaling=False),
    "deepseek_v2": Family(
        "deepseek_v2",
        lambda c: {"rope_scaling": {"factor": 1.0} | (c["rope_scaling"] or {})},
        lambda _: SILU | {"scoring_func": ["softmax"]},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": Family("deepseek_v32", _dense_layers, _dense_first),
    "dots1": Family("dots1", only=_all_full),
    "ernie4_5_moe": Family(
        "ernie4_5_moe", only=lambda _: SILU | {"moe_norm_min": [1e-12], "use_bias": [False]}
    ),
    "exaone_moe": Family("exaone_moe", _exaone),
    "gemma4": replace(_GEMMA4, renames=_NESTED[1:]),
    "gemma4_text": _GEMMA4,
    "glm4_moe": Family("glm4_moe", _head_dim, defaults={"partial_rotary_factor": 0.5}),
    "glm4_moe_lite": Family(
        "glm4_moe_lite", _dense_layers, lambda c: _dense_first(c) | _small_epsilon(c)
    ),
    "glm_moe_dsa": Family(
        "glm_moe_dsa",
        lambda c: _dense_layers(c) | _new_rope(c),
        lambda c: _dense_first(c) | {"indexer_types": [["full" for _ in _layers(c)]]},
        _NOAUX,
    ),
    "gpt_oss": Family("gpt_oss", only=lambda _: {}),
    "granitemoe": Family("granitemoe", renames=_GRANITE),
    "granitemoehybrid": Family(
        "granitemoehybrid",
        _granite_hybrid,
        lambda _: SILU | {"mamba_n_groups": [1]},
        renames=_GRANITE,
    ),
    "hunyuan": _HUNYUAN,
    "hunyuan_v1_moe": _HUNYUAN,
    "jamba": Family(
        "jamba",
        # mlx-lm adds the offset to a layer's number, where transformers subtracts it.
        lambda c: {"expert_layer_offset": -c["expert_layer_offset"] % c["expert_layer_period"]},
    ),
    "joyai_llm_flash": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_k25": Family(
        "deepseek_v3",
        renames=(
            (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
            *_NESTED,
            (r"^model\.(mm_projector|vision_tower)", r"\1"),
        ),
    ),
    "kimi_linear": Family(
        "kimi_linear",
        _kimi_linear,
        _latent,
        renames=((r"\.block_sparse_moe\.(\w+_proj)\.", r".mlp.\1."),),
    ),
    "Klear": Family("Klear"),
    "laguna": Family(
        "laguna",
        only=lambda _: (
            SILU | {"moe_apply_router_weight_on_input": [False], "gating": [True, "per-head"]}
        ),
        renames=((r"\.shared_experts\.", ".shared_expert."),),
    ),
    "lfm2_moe": Family("lfm2_moe", only=lambda _: {"tie_word_embeddings": [True]}),
    "llama4": Family(
        "llama4.TextArgs", only=_llama4, renames=((r"^(model|lm_head)\.", r"language_model.\1."),)
    ),
    "longcat_flash": Family(
        "longcat_flash",
        defaults={
            **{"attention_method": "MLA", "zero_expert_type": "identity"},
            **{"mla_scale_q_lora": True, "mla_scale_kv_lora": True},
        },
    ),
    "mellum": Family(
        "mellum", only=lambda c: SILU | {"mlp_layer_types": [["sparse" for _ in _layers(c)]]}
    ),
    "mimo_v2_flash": Family(
        "mimo_v2_flash",
        _mimo,
        defaults={
            **_NOAUX,
            **{"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False},
            "n_shared_experts": None,
        },
        renames=((r"\.sinks$", ".attention_sink_bias"),),
    ),
    "minimax": _MINIMAX,
    "minimax_m2": _MINIMAX,
    "minimax_m3_vl": Family("minimax_m3_vl.TextArgs", _minimax_m3, lambda _: {}),
    "mistral4": Family("mistral4", _new_rope),
    "mixtral": Family(
        "mixtral", only=lambda c: _no_window(c) | _usual_head_dim(c), renames=(_SPARSE_MOE,)
    ),
    "muse_spark": Family(
        "muse_spark.TextArgs", only=lambda _: SILU | {"residual_gate_temperature": [0.3]}
    ),
    "nemotron_h": Family(
        "nemotron_h",
        lambda c: {"mamba_proj_bias": c["use_bias"]},
        lambda _: {
            "mlp_hidden_act": ["relu2"],
            "mamba_hidden_act": SILU["hidden_act"],
            "attention_bias": [False],
        },
        renames=((r"^model\.", "backbone."), (r"\.embedding\.", ".embeddings.")),
    ),
    "olmoe": Family("olmoe", only=lambda _: SILU | {"clip_qkv": [None]}),
    "phimoe": Family(
        "phimoe",
        only=lambda c: _no_window(c) | {"num_experts_per_tok": [2]},
        renames=(_SPARSE_MOE, (r"\.router\.", ".gate.")),
        takes_scaling=False,
    ),
    "qwen2_moe": Family(
        "qwen2_moe",
        only=lambda c: (
            _qwen_window(c)
            | {"norm_topk_prob": [False], "mlp_only_layers": [[]], "decoder_sparse_step": [1]}
        ),
        takes_scaling=False,
    ),
    "qwen3_5_moe": Family("qwen3_5.TextModelArgs", lambda c: _interval(c) | _new_rope(c), _regular),
    "qwen3_moe": Family("qwen3_moe", _qwen3, _qwen_window),
    "qwen3_next": Family(
        "qwen3_next", lambda c: _qwen3(c) | _interval(c), _regular, {"partial_rotary_factor": 0.25}
    ),
    "qwen3_vl_moe": Family("qwen3_moe", _qwen3, defaults={"norm_topk_prob": True}, renames=_NESTED),
    "solar_open": Family(
        "solar_open",
        defaults={"first_k_dense_replace": 0, "intermediate_size": 0, "partial_rotary_factor": 1.0},
    ),
}
