"""Fields that mep doesn't implement: which are accepted, and which are refused."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from shard_tools import report

from ...errors import UsageError

# These change no answer. Most are for billing, tracing or speed.
HARMLESS = {
    *("user", "metadata", "safety_identifier", "service_tier", "speed", "inference_geo", "usage"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "cache_prompt", "prediction"),
    *("client_metadata", "diagnostics", "fallbacks", "billing_policy", "betas", "priority"),
    "verbosity",  # A hint that only OpenAI's models know. Its libraries send it unasked.
    *("stream_options", "max_tool_calls", "keep_alive", "model_options", "request_id"),
}
# These would change the answer on OpenAI's, Anthropic's, vLLM's, llama.cpp's, mlx-lm's or Ollama's
# servers. Each is accepted only when it is empty, or has a value that asks for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "length_penalty", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_a", "min_tokens", "mirostat", "n_probs", "top_logprobs"), (0,)),
    **dict.fromkeys(("dynatemp_range", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("skip_special_tokens", "add_special_tokens", "include_reasoning"), (True,)),
    "modalities": (["text"],),
    "truncation": ("disabled",),
    "top_n_sigma": (-1, 0),
}
UNSUPPORTED = {
    *NEUTRAL,
    *("audio", "image", "web_search_options", "moderation", "background", "conversation"),
    *("prompt", "context_management", "suffix", "mcp_servers", "container", "compaction"),
    *("thread", "resumption", "ignore_eos", "stop_token_ids", "allowed_token_ids"),
    *("bad_words", "use_beam_search", "prompt_logprobs", "include_stop_str_in_output"),
    *("truncate_prompt_tokens", "return_token_ids", "return_tokens_as_token_ids"),
    *("chat_template", "documents", "structured_outputs", "logits_processors", "prompt_embeds"),
    *("mm_processor_kwargs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("grammar", "json_schema", "regex", "schema", "n_predict", "samplers", "lora"),
    *("repeat_penalty", "repeat_last_n", "repetition_context_size", "presence_context_size"),
    *("frequency_context_size", "adapters", "draft_model", "role_mapping", "max_new_tokens"),
    *("temp", "enable_thinking", "template", "context"),
}
# For these, a value of false changes the answer too.
_OFF_MATTERS = {"think", "thinking", "enable_thinking", "parallel_tool_calls"}
_OFF_MATTERS |= {"add_generation_prompt"}
_OFF_MATTERS |= {name for name, values in NEUTRAL.items() if values[0] is True}


def refuse_unhonoured(
    given: dict[str, Any], known: Collection[str], others: Collection[str]
) -> None:
    """`known` are the fields that are honoured here, and `others` those of the other APIs.

    One that no server is known to have is let through: agents add such fields with each release.
    """
    for name, value in given.items():
        if name in known or name in HARMLESS or value is None or value in NEUTRAL.get(name, ()):
            continue
        likely = difflib.get_close_matches(name[:60], known, 1, 0.85)
        if name in UNSUPPORTED or name in others:
            if name in _OFF_MATTERS if value is False else value not in ("", [], {}):
                hint = f"Did you mean `{likely[0]}`?" if likely else "Leave it out."
                raise UsageError(f"`{name}` is not supported here. {hint}")
        elif likely:
            raise UsageError(f"The field {name!r:.60} is unknown. Did you mean `{likely[0]}`?")
        elif re.fullmatch(r"[a-z_]{1,40}", name):
            report.warn(f"Requests have a field that mep doesn't know, `{name}`. It has no effect.")
