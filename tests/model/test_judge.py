"""Checkpoints as transformers builds and saves them give transformers' logits, or are refused."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import judge
import pytest
import tiny

import mlx_expert_pager as mep
import shard_tools
from shard_tools import ShardError, mlxlm
from shard_tools.mlxlm.families import FAMILIES
from shard_tools.mlxlm.ranges import TOP_K
from shard_tools.sources.checkpoint import Checkpoint

README = ["gemma4", "gpt_oss", "nemotron_h", "qwen3_5_moe", "qwen3_moe", "qwen3_next"]
# Not in transformers, another name of one that is, or only for a Mac.
UNJUDGED = {"deepseek", "Klear", "gemma4_text", "kimi_k2", "minimax", "muse_spark"}
UNJUDGED |= {"bailing_moe", "bailing_moe_linear", "hunyuan", "joyai_llm_flash"}
OTHERS = sorted(FAMILIES.keys() - UNJUDGED - {*README})
ONLY_AS_PUBLISHED = {"bailing_hybrid", "kimi_linear", "minimax_m3_vl"}
slow = pytest.mark.all_families
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 3.0},
    YARN,
    YARN | {"attention_factor": 1.5, "beta_fast": 4.0, "beta_slow": 0.5},
    YARN | {"mscale": 0.7, "mscale_all_dim": 0.4},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | ORIGINAL,
]


def every(fast, rest):
    return [*fast, *(pytest.param(family, marks=slow) for family in rest)]


def paged(folder, **options):
    return mep.load(folder, resident=0.5, **options)[0]


def whole(folder):
    """As mep builds it, without the time that sharding and paging take."""
    checkpoint = Checkpoint(folder)
    return checkpoint.build(mlxlm.load_weights(checkpoint.source, checkpoint.files))[0]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return judge.make(tmp_path_factory.mktemp("judged") / "qwen", "qwen3_moe")


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "copy")


@pytest.mark.parametrize("family", every(README, OTHERS))
def test_a_family_as_transformers_saves_it(family, tmp_path):
    folder = judge.make(tmp_path / "model", family)
    assert judge.off(paged(folder), folder) < judge.TOLERANCE
    config = mlxlm.text_of(json.loads((folder / "config.json").read_text()))
    if "rope_theta" in (scaling := config.get("rope_parameters") or {}):
        # In the spelling of transformers 4.
        beside = {
            k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling
        }
        scaling = None if scaling == {"rope_type": "default"} else scaling
        judge.edit(folder, rope_parameters=..., rope_scaling=scaling, **beside)
        assert judge.off(whole(folder), folder) < judge.TOLERANCE


@pytest.mark.parametrize(
    "family",
    every(
        ["qwen3_next", "mixtral"],
        sorted({*README, *OTHERS} - ONLY_AS_PUBLISHED - {"qwen3_next", "mixtral"}),
    ),
)
def test_with_transformers_own_names_and_fused_experts(family, tmp_path):
    folder = judge.make(tmp_path / "model", family, original_format=False)
    assert judge.off(whole(folder), folder) < judge.TOLERANCE


@pytest.mark.parametrize("family", every(["qwen3_5_moe"], ["gemma4", "llama4"]))
def test_a_language_model_saved_without_its_tower(family, tmp_path):
    folder = judge.make(tmp_path / "model", family, text_only=True)
    assert judge.off(paged(folder), folder) < judge.TOLERANCE


def test_gpt_oss_in_bf16(tmp_path):
    folder = judge.make(tmp_path / "model", "gpt_oss", {"swiglu_limit": 1.0}, dtype="bfloat16")
    model = paged(folder)
    model.set_dtype(tiny.mx.float32)
    assert judge.off(model, folder) < judge.TOLERANCE


def test_yarn_as_a_model_card_advises_it(copy, tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    old = {"rope_parameters": ..., "rope_theta": 1e4, "max_position_embeddings": 64}
    judge.edit(copy, **old, rope_scaling=scaling)
    plain = judge.np.load(copy / "logits.npy")
    judge.ask("rescore", folder=copy, tokens=judge.TOKENS)
    assert judge.distance(plain, judge.np.load(copy / "logits.npy")) > 0.1
    model = paged(shard_tools.shard(copy, tmp_path / "shards"))
    assert judge.off(model, copy) < judge.TOLERANCE
    assert mlxlm.longest_context(Checkpoint(copy).config) == 256


def test_hunyuan_routes_alike_under_both_of_its_names(tmp_path):
    folder = tiny.make(tmp_path / "model", "hunyuan")
    older = whole(folder)
    judge.edit(folder, model_type="hunyuan_v1_moe")
    tiny.assert_same(older, whole(folder))
    judge.edit(folder, model_type="hunyuan", **dict.fromkeys(TOP_K, 1))  # Its weight isn't scaled.
    tiny.assert_same(whole(folder), mlxlm.utils.load_model(folder)[0])


def test_scaling_applies_or_is_refused_where_transformers_has_no_such_family(tmp_path):
    folder = tiny.make(tmp_path / "model", "bailing_moe", bits=None, max_position_embeddings=64)
    judge.edit(folder, rope_scaling=YARN | {"attention_factor": 1.5})
    assert mlxlm.longest_context(Checkpoint(folder).config) == 256
    assert whole(folder).layers[0].attention.rope.magnitude == 1.5
    config = {"model_type": "phixtral", "num_layers": 1, "model_dim": 64, "num_heads": 2}
    phixtral, arguments = mlxlm.utils._get_classes(config)
    model = phixtral(arguments.from_dict(config))
    assert mlxlm.correct(model, config) == []
    with pytest.raises(ShardError, match=r"yarn RoPE scaling.*phixtral"):
        mlxlm.correct(model, config | {"rope_scaling": YARN})
    with pytest.raises(ShardError, match=r"linear RoPE scaling.*deepseek_v41"):
        mlxlm.correct(whole(folder), {"model_type": "deepseek_v41", "rope_scaling": SCALINGS[1]})


def test_longrope_takes_its_long_factors_for_a_long_context(tmp_path):
    factors = {"short_factor": [1.0 + i / 9 for i in range(8)], "long_factor": [4.0] * 8}
    for original, context in ((64, None), (16, 64)):
        scaling = {"rope_type": "longrope", "original_max_position_embeddings": original}
        changes = {"rope_parameters": scaling | factors, "max_position_embeddings": 256}
        folder = judge.make(tmp_path / str(original), "qwen3_moe", changes)
        assert judge.off(paged(folder, context=context), folder) < judge.TOLERANCE


def test_dynamic_scaling_is_refused_where_it_would_act(copy):
    judge.edit(copy, rope_scaling={"type": "dynamic", "factor": 4.0}, max_position_embeddings=64)
    assert judge.off(paged(copy, context=64), copy) < judge.TOLERANCE
    with pytest.raises(mep.PagerError, match=r"dynamic RoPE .* past 64 tokens"):
        paged(copy, context=65)


def test_biases_and_a_tied_head_that_mlx_lm_has_no_setting_for(tmp_path):
    changes = {"attention_bias": False, "tie_word_embeddings": True}
    for family, changed in (("gpt_oss", changes), ("qwen3_moe", {"attention_bias": True})):
        folder = judge.make(tmp_path / family, family, changed)
        assert judge.off(paged(folder), folder) < judge.TOLERANCE


def test_a_head_of_its_own_counts_though_the_config_ties_it(copy):
    judge.edit(copy, tie_word_embeddings=True)
    judge.ask("rescore", folder=copy, tokens=judge.TOKENS)
    assert judge.off(paged(copy), copy) < judge.TOLERANCE


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": {"__float__": "NaN"}}}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": "1e6"}}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"rope_parameters": [1]}, "rope_parameters"),
        ({"rope_scaling": {"type": "yarn", "factor": -4}}, "factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "spiral", "factor": 2}}, "spiral"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps"),
        ({"rms_norm_eps": -1e-6}, "rms_norm_eps"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_name(changes, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.config_for("qwen3_moe", **changes)))
    with pytest.raises(mep.PagerError, match=name):
        mep.load(tmp_path)


ATTENTION = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "o_proj"]}
EXPERTS = ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"gate_up_proj": 1}}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", EXPERTS | PATTERNS),
        ("gpt_oss", EXPERTS),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("qwen3_moe", ATTENTION | {"target_modules": "all-linear"}),
                ("qwen3_moe", ATTENTION | {"target_parameters": ["experts.down_proj"]}),
                ("qwen3_moe", ATTENTION | {"target_modules": ["embed_tokens", "lm_head"]}),
                ("gemma4", EXPERTS | {"target_modules": r".*language.*(q_proj|embed_tokens)"}),
                ("nemotron_h", ATTENTION | {"target_parameters": ["experts.up_proj", "down_proj"]}),
                *((family, EXPERTS) for family in ("qwen3_5_moe", "mixtral", "granitemoe")),
            ]
        ),
    ],
)
def test_an_adapter_as_peft_saves_it(family, settings, tmp_path):
    model, adapter = judge.make(tmp_path / "model", family), tmp_path / "adapter"
    judge.ask("adapt", model=model, folder=adapter, tokens=judge.TOKENS, settings=settings)
    assert judge.distance(*(judge.np.load(f / "logits.npy") for f in (model, adapter))) > 0.02
    assert judge.off(paged(model, adapters={"mine": adapter}), adapter) < judge.TOLERANCE


def test_an_adapter_with_tensors_for_single_experts(qwen, copy, tmp_path):
    """As PEFT saved them beside transformers 4. The judge gets W + (α/r)·BA."""
    mx, adapter, tensors = tiny.mx, tmp_path / "adapter", {}
    weights = mx.load(str(qwen / "model.safetensors"))
    for rank, name in enumerate(["0.up_proj", "5.up_proj", "2.down_proj"], 2):
        path = f"model.layers.1.mlp.experts.{name}"
        outputs, inputs = weights[f"{path}.weight"].shape
        a, b = (0.2 * mx.random.normal(shape) for shape in ((rank, inputs), (outputs, rank)))
        weights[f"{path}.weight"] += 6 / rank * b @ a
        tensors |= {f"base_model.model.{path}.lora_{k}.weight": m for k, m in zip("AB", (a, b))}
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapter_model.safetensors"), tensors)
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 6}')
    mx.save_safetensors(str(copy / "model.safetensors"), weights, {"format": "pt"})
    judge.ask("rescore", folder=copy, tokens=judge.TOKENS)
    model = paged(qwen, adapters={"mine": adapter})
    assert judge.off(model, copy) < judge.TOLERANCE < judge.off(model, qwen)


def test_no_family_that_both_have_is_left_out():
    """A new release of either may bring one. DBRX has no module of experts in mlx-lm to page."""
    files = Path(mlxlm.base.__file__).parent.glob("*.py")
    paged = {file.stem for file in files if re.search("Switch(GLU|MLP)", file.read_text())}
    paged |= {name for name, module in mlxlm.utils.MODEL_REMAPPING.items() if module in paged}
    assert len(paged) > 30 and paged & {*judge.ask("families")} <= FAMILIES.keys()


def test_the_command_never_imports_torch(stock):
    run = "from mlx_expert_pager.__main__ import run; import atexit, sys; "
    run += "atexit.register(lambda: print('torch._C' in sys.modules)); run()"
    command = [judge.python(), "-c", run, "plan", stock, "--budget", "1GB"]
    assert subprocess.check_output(command, text=True).split()[-1] == "False"


# Varying every setting of every family.

UNVARIED = re.compile(
    r"_token_id|dropout|loss|initializer|use_cache|output_router|pretraining|mtp|nextn|kernels"
    r"|^(hidden|vocab)_size$|^num_(hidden_)?layers$|^max_position|^model_max|^_"
)
SUGGESTED = {
    **{"sliding_window": 8, "attention_chunk_size": 8, "clip_qkv": 0.3},
    **{"mlp_only_layers": [1], "decoder_sparse_step": 2, "max_window_layers": 2, "n_group": 1},
    **{"topk_method": "group_limited_greedy", "position_embedding_type": None, "index_topk": 8},
    **{"moe_router_logit_softcapping": 0.5, "time_step_limit": [0.01, 0.02], "swiglu_limit": 0.5},
    **{"q_lora_rank": None, "moe_latent_size": 32, "gating": "per-element", "moe_norm_min": 0.9},
    **{"use_bidirectional_attention": "all", "hidden_size_per_layer_input": 16},
}


def variations(settings):
    for name, value in settings.items():
        if UNVARIED.search(name):
            continue
        if name == "rope_parameters" and value:
            yield from ({name: scaled(value, scaling)} for scaling in SCALINGS)
        elif name == "use_sliding_window":
            yield {name: True, "sliding_window": 8, "max_window_layers": 2}
        elif name == "head_dim":
            yield {name: (value or 64) // 2}
        elif name in SUGGESTED:
            yield {name: SUGGESTED[name]}
        elif isinstance(value, bool):
            yield {name: not value}
        elif isinstance(value, float):
            yield {name: 0.02 if "eps" in name else 1.7 * value}
        elif isinstance(value, int) and not re.search("size$|dim$|rank$|heads$", name):
            yield {name: value + 1}
        elif isinstance(value, list) and value != value[::-1]:
            yield {name: value[::-1]}
        elif isinstance(value, str) and "act" in name:
            yield {name: "relu"}


def scaled(parameters, scaling):
    if "full_attention" in parameters:
        return parameters | {"full_attention": scaled(parameters["full_attention"], scaling)}
    kept = ("partial_rotary_factor", "mrope_section", "llama_4_scaling_beta")
    own = {key: parameters[key] for key in kept if key in parameters}
    return own | scaling | {"rope_theta": 300.0}


@slow
@pytest.mark.parametrize("family", [*README, *OTHERS])
def test_every_setting_is_honoured_or_refused_by_its_name(family, tmp_path):
    faults = []
    for changes in variations(judge.ask("settings", family=family)):
        # transformers takes this model's q_proj for its tower's, and saves it shuffled.
        as_published = (family, changes) != ("kimi_k25", {"q_lora_rank": None})
        try:
            folder = judge.make(tmp_path / "model", family, changes, original_format=as_published)
            if (off := judge.off(whole(folder), folder)) >= judge.TOLERANCE:
                faults.append(f"{changes}: {off:.1%} off")
        except judge.Refused:
            pass
        except ShardError as error:
            if not re.search("can't honour|has no experts", str(error)):
                faults.append(f"{changes}: {error}")
    assert not faults, "\n".join(faults)
