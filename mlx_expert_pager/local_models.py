"""The models on this machine, found without the network and without opening any weights."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from shard_tools.files import cache_home, read_state
from shard_tools.formats import manifest
from shard_tools.sources import hf_cache
from shard_tools.sources.folder import SHORT_NAMES

from .settings import ModelSettings, Settings, is_among, plain, same_source
from .storage import inventory
from .storage.inventory import Item

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True)
class LocalModel:
    """`stored` is what mep downloaded or made for it, and `own_bytes` what the user or another
    program put on this machine. A model from the hub may be only partly here."""

    name: str
    aliases: tuple[str, ...]
    settings: ModelSettings
    stored: tuple[Item, ...]
    own_bytes: int
    modified: float
    family: str
    bits: int | None
    context: int | None
    folder: Path  # Where its config and its chat template are, if anywhere.

    @property
    def nbytes(self) -> int:
        return self.own_bytes + sum(item.nbytes for item in self.stored)


def local_models(settings: Settings, **flags: Any) -> list[LocalModel]:
    """The tables whose models are here, and then every other model that mep stores or that the HF
    cache holds. `flags` apply to all of them."""
    stored = _stored()
    found = dict(_stored_models(stored))
    models = []
    for name in (name for name, table in settings.tables.items() if "source" in table):
        chosen = settings.model(name, **flags)
        if os.path.exists(chosen.source) or any(same_source(chosen.source, s) for s in found):
            models.append(_describe([name], chosen, stored))
    taken = {plain(model.name) for model in models}
    for name, made_with in found.items():
        short = [s for s in SHORT_NAMES if same_source(settings.model(s).source, name)]
        if names := [each for each in (*short, name) if plain(each) not in taken]:
            chosen = settings.model(names[0], source=made_with.pop("source", None), **flags)
            chosen = replace(chosen, load=made_with | chosen.load)
            models.append(_describe(names, chosen, stored))
    return models


def find(models: list[LocalModel], name: str) -> LocalModel | None:
    return next((m for m in models if is_among(name, m.name, *m.aliases)), None)


def resolve(settings: Settings, name: str, **flags: Any) -> ModelSettings:
    """As `Settings.model`, which knows every name but those of shards that mep made from a file."""
    chosen = settings.model(name, **flags)
    if "/" in chosen.source or os.path.exists(os.path.expanduser(chosen.source)):
        return chosen
    listed = find(local_models(settings, **flags), name)
    return listed.settings if listed else chosen


def for_program(name: object) -> ModelSettings | None:
    """A program gets the file's settings only if it gives a name that `mep list` could show. For a
    folder or a repository this is None, so that such a program runs the same on every machine."""
    if not isinstance(name, str) or "/" in name:
        return None
    model = resolve(Settings.read(), name)
    return None if model.source == name else model


def stored_names(source: str) -> list[str]:
    """Those that `Item.belongs_to` takes. Shards that mep made stand for all of their name."""
    path = Path(os.path.expanduser(source))
    return [_name_of(path)] if _is_ours(path) else inventory.names_of(source)


def describe(chosen: ModelSettings, *names: str) -> LocalModel:
    """Any one model, whether or not it is listed."""
    return _describe(list(names or [chosen.name]), chosen, _stored())


def _is_ours(path: Path) -> bool:
    return cache_home().absolute() in path.absolute().parents


def _name_of(shards: Path) -> str:
    return shards.name.replace("--", "/", 1).partition("@")[0]


def _stored() -> list[Item]:
    return [item for item in (*inventory.items(), *inventory.downloads()) if not item.learned]


def _stored_models(stored: list[Item]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each name, with the options that open what is stored. Of two for a name, the later wins."""
    for repo in hf_cache.cached_repos():
        folder = _folder_of(repo)
        if _has_experts(_config(folder)) and any(_weights(hf_cache.repo_folder(repo), "*/*/")):
            yield repo, _revision(repo)
    for item in stored:
        repo = item.name.partition(":")[0]
        if item.kind in ("fetched", "download") and item.nbytes and _listings(repo):
            yield item.name, _revision(repo)
    for shards in sorted(_shards(stored), key=os.path.getmtime):
        name = _name_of(shards)
        if not _listings(repo := name.partition(":")[0]):
            yield name, {"source": str(shards)}  # Made from a folder or a file, wherever that is.
        elif ":" in name or _bits(_config(_folder_of(repo))) or not _bits(_config(shards)):
            yield name, _revision(repo)
        else:
            yield name, _revision(repo) | {"bits": _bits(_config(shards))}


def _describe(names: list[str], chosen: ModelSettings, stored: list[Item]) -> LocalModel:
    source = Path(os.path.expanduser(chosen.source))
    spellings = stored_names(chosen.source)
    ours = [item for item in stored if item.belongs_to(spellings)]
    if source.exists():
        folder = source
        own = [] if _is_ours(source) else [source] if source.is_file() else _weights(source)
    else:
        repo = spellings[-1].partition(":")[0]
        folder, downloaded = _folder_of(repo), {p.resolve() for p in hf_cache.downloads(repo)}
        own = list({p.resolve() for p in _weights(hf_cache.repo_folder(repo), "*/*/")} - downloaded)
    newest = sorted(_shards(ours), key=os.path.getmtime)[-1:]
    config = _config(folder) or (_config(newest[0]) if newest else {})
    places = [folder, *own[:1], *newest]
    return LocalModel(
        names[0],
        tuple(names[1:]),
        chosen,
        tuple(ours),
        sum(path.stat().st_size for path in own),
        max((path.stat().st_mtime for path in places if path.exists()), default=0.0),
        str(config.get("model_type", "gguf" if source.is_file() else "unknown")),
        _bits(config) or chosen.load.get("bits"),
        _text_config(config).get("max_position_embeddings"),
        folder if _config(folder) or not newest else newest[0],
    )


def _shards(items: list[Item]) -> list[Path]:
    """Those that were finished."""
    folders = (item.path for item in items if item.kind == "shards" and item.path)
    return [folder for folder in folders if (folder / manifest.NAME).exists()]


def _weights(folder: Path, below: str = "") -> list[Path]:
    patterns = ("*.safetensors", "*.gguf", "experts/*/*.safetensors")
    return [path for p in patterns for path in folder.glob(below + p) if path.is_file()]


def _listings(repo: str) -> list[Path]:
    """One for each revision that mep has opened, the main one or else the latest first."""
    paths = (cache_home() / "hub" / repo.replace("/", "--")).glob("*.json")
    return sorted(paths, key=lambda path: (path.stem != "main", -path.stat().st_mtime))


def _revision(repo: str) -> dict[str, Any]:
    name = next((unquote(path.stem) for path in _listings(repo)), "main")
    return {} if name == "main" else {"revision": name}


def _folder_of(repo: str) -> Path:
    """Where its config is, if it is anywhere."""
    cached = hf_cache.repo_folder(repo)
    for listing in _listings(repo):
        commit = str((read_state(listing) or {}).get("commit"))
        for folder in (listing.parent / commit, cached / "snapshots" / commit):
            if (folder / "config.json").exists():
                return folder
    with suppress(OSError):
        return cached / "snapshots" / (cached / "refs" / "main").read_text().strip()
    return cached


def _config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return config | inner if isinstance(inner, dict) else config


def _has_experts(config: dict[str, Any]) -> bool:
    return any(_text_config(config).get(key) not in (None, 0, 1) for key in _EXPERT_COUNTS)


def _bits(config: dict[str, Any]) -> int | None:
    settings = config.get("quantization") or config.get("quantization_config")
    return settings.get("bits") if isinstance(settings, dict) else None
