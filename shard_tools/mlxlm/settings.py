"""The one translation from a config, as transformers means it, into what mlx-lm's class reads.

mlx-lm drops every key that it doesn't know, without a word. Here such a key is given the name that
it knows, or is refused. docs/checkpoints.md has the rules, and families.py each family's own.
"""

import copy
import dataclasses
import importlib
import json
from typing import Any

from ..errors import ShardError
from . import ranges, rope
from .families import FAMILIES, SYNONYMS, Config, Family

# Types that mlx-lm knows only as the language model inside another.
_WRAPPERS = {"qwen3_5_moe_text": "qwen3_5_moe", "llama4_text": "llama4"}


def text_of(config: Config) -> Config:
    """The language model's own part."""
    return config.get("text_config") or config


def top_k(config: Config) -> int:
    """The most experts that a layer uses for a token."""
    values = (text_of(config).get(key) or 1 for key in ranges.TOP_K)
    return max(max(value) if isinstance(value, list) else value for value in values)


def family_of(config: Config) -> Family | None:
    """None for a family that is run as mlx-lm reads it, or that brings its own code."""
    kind = str(config["model_type"])
    if config.get("model_file") or (kind == "llama4_text" and not config.get("num_local_experts")):
        return None
    if kind == "mistral3":  # It wraps dense models too.
        return FAMILIES["mistral4"] if text_of(config).get("model_type") == "mistral4" else None
    if kind == "bailing_hybrid" and "kda_lower_bound" not in config:  # An older model of the name.
        return None
    return FAMILIES.get(_WRAPPERS.get(kind, kind))


def translate(config: Config) -> Config:
    """Raises ShardError for a setting that can't be honoured. `config` stays as it is."""
    config, family = copy.deepcopy(config), family_of(config)
    if not isinstance(text_of(config), dict):
        raise ShardError("The text_config in config.json is not a table of settings. Restore it.")
    ranges.check(text_of(config))
    if family is None:
        if not config.get("model_file"):
            _spell_rope_the_old_way(text_of(config))
        return config
    kind = config["model_type"]
    if kind in _WRAPPERS:
        config = config | {"model_type": _WRAPPERS[kind], "text_config": config}
    config["model_type"] = family.model_type or config["model_type"]
    text = text_of(config)
    if text is not config:
        text |= {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        config |= {key: text[key] for key in ("vocab_size",) if key in text}
    try:
        _translate_text(text, family, kind)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ShardError(
            f"config.json doesn't describe a {kind} model ({error!r}). Restore the file."
        ) from error
    return config


def misread_keys(config: Config) -> list[str]:
    """The settings for which mlx-lm's class would take other values without the translation."""
    if (family := family_of(config)) is None:
        before, after = text_of(config), text_of(translate(config))
        return [key for key in ("rope_theta", "rope_scaling") if before.get(key) != after.get(key)]
    arguments = _arguments(family)
    try:
        before = vars(arguments.from_dict(copy.deepcopy(text_of(config))))
    except (LookupError, TypeError, ValueError):
        return []  # It would have refused them all.
    after = vars(arguments.from_dict(text_of(translate(config))))
    for values in (before, after):
        # Spellings differ. Its effect on RoPE is found by `rope.correction`, and this is the rest.
        values["rope_scaling"] = (values.get("rope_scaling") or {}).get("mscale_all_dim")
        values["rope_parameters"] = None
    before, after = json.loads(json.dumps([before, after]))  # Tuples become lists.
    return [key for key in after if before[key] != after[key]]


def longest_context(config: Config, context: int | None = None) -> int:
    """How many tokens the model was made for, when it is loaded for this `context`."""
    text = text_of(config)
    found = [text.get(key) or 0 for key in ("max_position_embeddings", "model_max_length")]
    settings = rope.settings_of(text, "full_attention")
    longest = max(found) or 2**17
    applies = family_of(config) or (
        settings["rope_type"] == "yarn" and not config.get("model_file")
    )
    return rope.longest_context(settings, longest, context) if applies else longest


def _translate_text(text: Config, family: Family, kind: str) -> None:
    fields = {field.name: field for field in dataclasses.fields(_arguments(family))}
    for names in SYNONYMS:
        if given := next((name for name in names if text.get(name) is not None), None):
            text |= {name: text[given] for name in names if name in fields and name not in text}
    given_rope, theirs = rope.settings_of(text), _transformers_class(text, kind)
    for name, field in fields.items():
        default = family.defaults.get(name, getattr(theirs, name, None))
        default = None if isinstance(default, property) else default
        needed = field.default is field.default_factory is dataclasses.MISSING
        # Sizes are left alone, since the weights show at once if one is wrong.
        usable = needed or name in family.defaults or isinstance(default, (bool, float, tuple))
        if name not in text and usable and (default is not None or name in family.defaults):
            text[name] = default
    if rope.is_per_layer(text):
        for layer_type in text["rope_parameters"]:
            rope.check(rope.settings_of(text, layer_type))
    elif "rope_theta" in fields:
        rope.check(given_rope)
        text.setdefault("rope_theta", getattr(theirs, "default_theta", 10000.0))
        _spell_rope_the_old_way(text)
        text.setdefault("rope_scaling", None)
        if not family.takes_scaling or given_rope["rope_type"] == "dynamic":
            text["rope_scaling"] = None  # `corrections.correct` applies it.
    text |= family.derive(text)
    for key, allowed in family.only(text).items():
        if text.get(key) is not None and text[key] not in allowed:
            can = f"mlx-lm computes it only with {json.dumps(allowed[0]):.200}"
            raise ShardError(
                f"config.json sets {key} to {json.dumps(text[key]):.200}, which mep can't honour "
                f"for a {kind} model: {can}. Run this model with transformers."
            )
    for name, field in fields.items():
        if name not in text and field.default is field.default_factory is dataclasses.MISSING:
            raise ShardError(f"config.json lacks {name}, which a {kind} model needs. Restore it.")


def _spell_rope_the_old_way(text: Config) -> None:
    """Beside the new one, since mlx-lm's classes read either."""
    if rope.is_per_layer(text) or not text.get("rope_parameters"):
        if text.get("rope_scaling") and "type" not in text["rope_scaling"]:
            text["rope_scaling"] = rope.settings_of(text)
        return
    text["rope_parameters"] = settings = rope.settings_of(text)
    text |= {
        key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings
    }
    text["rope_scaling"] = None if settings["rope_type"] == "default" else settings


def _arguments(family: Family) -> Any:
    """The dataclass in which mlx-lm keeps the language model's settings."""
    module, _, name = family.arguments.partition(".")
    return getattr(importlib.import_module(f"mlx_lm.models.{module}"), name or "ModelArgs")


def _transformers_class(text: Config, kind: str) -> Any:
    """Its attributes are the defaults of what a config leaves out. It needs no torch."""
    from transformers import CONFIG_MAPPING

    kind = text.get("model_type") or kind
    found = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401  It is lazy.
    return getattr(found, "sub_configs", {}).get("text_config", found)
