"""The served models, as each API lists them. These may read the disk, so threads run them."""

import json
import os
import re
import time

from shard_tools.files import fingerprint

from ... import backends
from ...chat.schemas import Json
from ...local_models import LocalModel, find
from ...memory.system import this_system
from ...model.vision.tower import FAMILIES as SEEING
from ...settings import is_among
from ..models import Models, adapters_of, not_found
from .ollama import timestamp

OLLAMA_VERSION = "0.12.11"  # Apps turn features on by it. mep's API has those of this one.
_REASONING = re.compile(r"</think>|<\|channel|enable_thinking")
_YEARS = 100 * 365 * 86400  # For a model that never expires.


def openai(models: Models, name: str | None = None) -> Json:
    """OpenAI's and Anthropic's fields together. With a `name`, that one entry."""
    entries: list[Json] = []
    for each, model in _named(models):
        settings = model.settings
        entry: Json = {
            "id": each,
            "object": "model",
            "created": int(model.modified),
            "owned_by": "mep",
        }
        entry |= {"type": "model", "display_name": each, "lifecycle": "active"}
        entry["created_at"] = timestamp(int(model.modified))
        # Clients know it by OpenRouter's name, by vLLM's or by Anthropic's.
        lengths = ("context_length", "max_model_len", "max_input_tokens")
        entry |= dict.fromkeys(lengths, _context(models, model))
        entry["aliases"] = model.aliases if each == model.name else ()
        is_path = os.path.exists(settings.source)
        source = os.path.abspath(settings.source) if is_path else settings.source
        ours: Json = {"source": source, "options": settings.load}  # For mep's own commands.
        ours |= {"defaults": settings.reply, "pinned": models.pinned}
        entries.append(entry | {"mep": json.loads(json.dumps(ours, default=str))})
    ids = [entry["id"] for entry in entries]
    if name is None:
        paging = {"first_id": ids[0] if ids else None, "last_id": ids[-1] if ids else None}
        return {"object": "list", "data": entries, "has_more": False, **paging}
    for entry in entries:
        if is_among(name, entry["id"], *entry["aliases"]):
            return entry
    raise not_found(name, models.catalog())


def tags(models: Models) -> Json:
    return {"models": [_tag(name, model) for name, model in _named(models)]}


def running(models: Models) -> Json:
    if not (loaded := models.loaded) or models.resting:
        return {"models": []}
    size = this_system(backends.choose("mlx")).footprint()  # Of the whole process.
    entry = _tag(loaded.model.name, loaded.model) | {"size": size, "size_vram": size}
    expires = min(models.expires, time.time() + _YEARS)
    return {
        "models": [entry | {"expires_at": timestamp(expires), "context_length": loaded.context}]
    }


def show(models: Models, model: LocalModel) -> Json:
    context = _context(models, model) or model.context
    tag, defaults = _tag(model.name, model), model.settings.reply
    return {
        "modelfile": "",
        "template": "",
        "system": model.settings.system or "",
        "parameters": "\n".join(f"{name} {json.dumps(value)}" for name, value in defaults.items()),
        "details": tag["details"],
        "model_info": {
            "general.architecture": model.family,
            f"{model.family}.context_length": context,
        },
        "capabilities": _capabilities(models, model),
        "modified_at": tag["modified_at"],
    }


def pull(models: Models, name: str) -> Json:
    """Programs pull a model before they use it, to be sure that it is here."""
    if not find(catalog := models.catalog(), name):
        raise not_found(name, catalog)
    return {"status": "success"}


def version(models: Models) -> Json:
    return {"version": OLLAMA_VERSION}


def _named(models: Models) -> list[tuple[str, LocalModel]]:
    """An adapter is listed as a model of its own."""
    named: dict[str, LocalModel] = {}
    for model in models.catalog():
        named |= {name: model for name in adapters_of(model) if name not in named}
        named[model.name] = model
    return sorted(named.items(), key=lambda pair: pair[0] != pair[1].name)


def _context(models: Models, model: LocalModel) -> int | None:
    """None if it is not set and the model is not loaded, since the budget then decides it."""
    loaded = models.loaded
    is_loaded = loaded and loaded.model.name == model.name
    return loaded.context if loaded and is_loaded else model.settings.load.get("context")


def _capabilities(models: Models, model: LocalModel) -> list[str]:
    """Apps ask before they chat, so for a model that isn't loaded this goes by its files."""

    def text(*names: str) -> str:
        paths = (model.folder / name for name in names)
        return "".join(path.read_text("utf-8", "replace") for path in paths if path.is_file())

    if (loaded := models.loaded) and loaded.model.name == model.name:
        reasons, sees = loaded.reasons, loaded.sees
    else:
        template = text("chat_template.jinja", "chat_template.json")
        template = template or text("tokenizer_config.json").partition('"chat_template"')[2]
        reasons = bool(_REASONING.search(template))
        sees = model.family in SEEING and '"vision_config"' in text("config.json")
    return ["completion", "tools", *["thinking"] * reasons, *["vision"] * sees]


def _tag(name: str, model: LocalModel) -> Json:
    details = {"parent_model": "", "format": "mlx", "family": model.family}
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(model.modified),
        "size": model.nbytes,
        "digest": fingerprint([name, model.settings.source, model.modified]),
        "details": details
        | {
            "families": [model.family],
            "parameter_size": "",
            "quantization_level": f"Q{model.bits}" if model.bits else "",
        },
    }
