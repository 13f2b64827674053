"""transformers, in a process of its own: it builds, saves and scores tiny float32 models.

It reads one JSON job a line, and answers each with a line. tests/judge.py is its client.
"""

import dataclasses
import json
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import transformers

WIDTH, LAYERS, VOCABULARY = 64, 4, 320
WINDOWS = ["sliding_attention", "full_attention"] * 2
LINEAR = ["linear_attention", "full_attention"] * 2
# Each family takes the sizes that its config has, and keeps its own defaults for the rest.
SIZES = {
    "hidden_size": WIDTH,
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_hidden_size"], 96),
    **dict.fromkeys(["moe_intermediate_size", "expert_ffn_hidden_size"], 96),
    **dict.fromkeys(["shared_intermediate_size", "shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "dense_intermediate_size"], 96),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"], 2),
    **dict.fromkeys(["num_attention_heads", "linear_num_value_heads", "index_n_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["n_group", "n_groups", "num_layers"], 2),
    **dict.fromkeys(["topk_group", "n_shared_experts", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32),
    **dict.fromkeys(["linear_head_dim", "index_head_dim", "kv_lora_rank", "q_lora_rank"], 32),
    **dict.fromkeys(["qk_nope_head_dim", "v_head_dim", "ssm_state_size", "mamba_d_state"], 32),
    **dict.fromkeys(["qk_rope_head_dim", "mamba_head_dim", "mamba_d_head", "rotary_dim"], 16),
    **dict.fromkeys(["mamba_num_heads", "mamba_n_heads"], 8),
    **dict.fromkeys(["chunk_size", "mamba_chunk_size"], 16),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], VOCABULARY - 1),
    "num_hidden_layers": LAYERS,
    "num_dense_layers": 1,
}
LATENT = {"num_key_value_heads": 4}
# With few heads, many tokens score exactly zero, and the libraries break the ties differently.
INDEXED = LATENT | {"index_topk": 64, "index_n_heads": 32}
SLIDING = {"sliding_window": 16, "layer_types": WINDOWS}
OWN = {
    "afmoe": SLIDING,
    "bailing_hybrid": LATENT | {"layer_group_size": 2},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v32": INDEXED,
    "exaone_moe": SLIDING,
    "gemma4": {
        **SLIDING,
        **{"enable_moe_block": True, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
        **{"global_head_dim": 64, "num_global_key_value_heads": 1},
        **{"final_logit_softcapping": 30.0, "use_bidirectional_attention": "vision"},
    },
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": INDEXED,
    "gpt_oss": SLIDING,
    "granitemoehybrid": {"layer_types": LINEAR, "position_embedding_type": "rope"},
    "hunyuan_v1_moe": {
        **{"head_dim": 16, "tie_word_embeddings": True},
        "rope_parameters": {
            "rope_type": "dynamic",
            "rope_theta": 1e4,
            "alpha": 50.0,
            "factor": 1.0,
        },
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_k25": LATENT,
    "kimi_linear": LATENT | {"layer_types": LINEAR, "q_lora_rank": None},
    "laguna": SLIDING,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"num_experts_per_tok": 1, "attention_chunk_size": 32, "floor_scale": 16},
    "longcat_flash": LATENT | {"zero_expert_num": 4, "head_dim": 16},
    "mellum": SLIDING,
    "mimo_v2_flash": SLIDING | {"head_dim": 48},
    "mistral4": LATENT,
    "mixtral": {"head_dim": None},
    "nemotron_h": {"hybrid_override_pattern": "ME*E", "use_mamba_kernels": False},
    "qwen3_5_moe": {
        "full_attention_interval": 2,
        "rope_parameters": {
            **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
            **{"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
        },
    },
    "qwen3_next": {"full_attention_interval": 2},
    "qwen3_vl_moe": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [6, 5, 5]}
    },
}
TOWER = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "vt_hidden_size"], 32),
    **dict.fromkeys(["depth", "num_hidden_layers", "num_heads", "num_attention_heads"], 2),
    **dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    **{"num_key_value_heads": 2, "head_dim": 16, "num_position_embeddings": 64},
    **{"out_hidden_size": WIDTH, "position_embedding_size": 256, "standardize": True},
    "deepstack_visual_indexes": [],
}
SPECIAL = {"image_token_id": 300, "video_token_id": 301, "audio_token_id": 302}
SPECIAL |= {"vision_start_token_id": 303, "vision_end_token_id": 304}
SPECIAL |= {"boi_token_id": 303, "eoi_token_id": 304}
SPECIAL |= {"projector_hidden_size": 32, "projection_hidden_size": 32}


def known(kind, values):
    names = {field.name for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if name in names}


def config_of(family, changes, text_only):
    kind = transformers.CONFIG_MAPPING[family]
    if "text_config" not in kind.sub_configs:
        return kind(**known(kind, SIZES) | OWN.get(family, {}) | changes)
    default = kind()
    text_kind = type(default.text_config)
    text = text_kind(**known(text_kind, SIZES) | OWN.get(family, {}) | changes)
    if text_only:
        return text
    tower = (
        type(default.vision_config) if default.vision_config else kind.sub_configs["vision_config"]
    )
    tied = known(kind, {"tie_word_embeddings": text.tie_word_embeddings})
    return kind(
        text_config=text, vision_config=tower(**known(tower, TOWER)), **known(kind, SPECIAL) | tied
    )


def auto(config):
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def build(family, changes, text_only=False):
    config = config_of(family, changes, text_only)
    torch.manual_seed(0)
    model = auto(config).from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    # Fresh weights are so small, or so regular, that they would hide a wrong position or norm.
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                if tensor.ndim > 1 and "conv" not in name:
                    tensor.normal_(0, 0.1)
                else:
                    tensor.add_(0.1 * torch.randn_like(tensor))
    return model.eval()


def score(model, folder, tokens):
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits
    np.save(Path(folder) / "logits.npy", logits.float().numpy())


def make(folder, family, tokens, changes, text_only=False, original_format=True, dtype=None):
    model = build(family, changes, text_only)
    if dtype:
        model.to(getattr(torch, dtype))
    model.save_pretrained(folder, save_original_format=original_format)
    rescore(folder, tokens) if dtype else score(model, folder, tokens)


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return auto(config).from_pretrained(folder, dtype=torch.float32, **eager).eval()


def rescore(folder, tokens):
    """After the folder was edited."""
    score(load(folder), folder, tokens)


def adapt(model, folder, tokens, settings):
    """A LoRA adapter as PEFT saves it, with the logits that it gives."""
    import peft

    adapted = peft.get_peft_model(load(model), peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for name, tensor in adapted.named_parameters():
            if "lora_" in name:
                tensor.normal_(0, 0.05)
    adapted.save_pretrained(folder)
    score(adapted, folder, tokens)


def processor_of(folder):
    qwen = "qwen" in transformers.AutoConfig.from_pretrained(folder).model_type
    kind = transformers.Qwen2VLImageProcessorPil if qwen else transformers.Gemma4ImageProcessorPil
    return kind.from_pretrained(folder)


def process(folder, files):
    """The processor's output, and each picture's number of tokens."""
    from PIL import Image

    inputs = dict(processor_of(folder)([Image.open(f) for f in files], return_tensors="pt"))
    if "image_grid_thw" in inputs:
        return inputs, (inputs["image_grid_thw"].prod(-1) // 4).tolist()
    return inputs, [int(count) for count in inputs.pop("num_soft_tokens_per_image")]


def picture_tokens(folder, files):
    return process(folder, files)[1]


def see(folder, parts, out):
    """Saves the logits of `parts`, each a list of tokens or a picture's file."""
    inputs, counts = process(folder, [part for part in parts if isinstance(part, str)])
    start, image, end = (SPECIAL[f"{name}_token_id"] for name in ("boi", "image", "eoi"))
    parts = [[start, *[image] * counts.pop(0), end] if isinstance(p, str) else p for p in parts]
    ids = torch.tensor([[token for part in parts for token in part]])
    with torch.no_grad():
        output = load(folder)(ids, mm_token_type_ids=(ids == image).int(), **inputs)
    np.save(out, output.logits[0].numpy())


def resave(model, folder):
    """As a fine-tune ends."""
    transformers.AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def families():
    """Of every model that generates text."""
    from transformers.models.auto import modeling_auto as names

    text, sight = (
        names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return [*text, *sight]


def settings(family):
    """Every setting of the family's language model, with its value here."""
    config = config_of(family, {}, text_only=True)
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    saved = json.loads(config.to_json_string(use_diff=False))
    return {name: value for name, value in saved.items() if name not in common}


def main():
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        job = json.loads(line)
        try:
            answer = {"result": globals()[job.pop("job")](**job)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
