"""What mep keeps on this machine."""

import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shard_tools.errors import ShardError
from shard_tools.files import cache_home, data_home, folder_size
from shard_tools.sources import hf_cache
from shard_tools.sources.folder import parse_name, place_of, split_choice
from shard_tools.sources.gguf.choice import quant, titles

from .fetched import FetchedStore
from .profiles import plain_name
from .prompts import prompts_home, remove_prompts

_PLACE = re.compile(r"@in-[0-9a-f]{8}")


@dataclass(frozen=True)
class Item:
    kind: str
    name: str
    nbytes: int
    path: Path | None

    @property
    def learned(self) -> bool:
        """It can't be fetched or made again at once."""
        return self.kind in ("profile", "tuning")

    @property
    def place(self) -> Path:
        return self.path or FetchedStore().folder

    def belongs_to(self, names: list[str]) -> bool:
        """`names` are one model's, from `names_of`."""
        name = self.name.replace("/", "--").lower()
        model = _stem(name, self.kind) if self.learned else name.split("@")[0]
        places = _PLACE.findall(name)
        for wanted in (each.replace("/", "--").lower() for each in names):
            if wanted == name:
                return True
            if place := _PLACE.search(wanted):
                # It is a folder's, so what came from another folder or from the hub is not its.
                if place[0] not in places and (places or ("--" in model and not self.learned)):
                    continue
                wanted = wanted[: place.start()]
            if model == (plain_name(wanted) if self.learned else wanted):
                return True
            # A repository stands for each of its GGUF files, which are called org/name:QUANT.
            if "--" in wanted and model.startswith(wanted + ("--" if self.learned else ":")):
                return True
        return False

    def remove(self) -> None:
        if self.path is None:
            FetchedStore().remove(self.name)
        elif self.kind == "prompts":
            remove_prompts(self.path)
        elif self.path.is_dir():
            # First, so that a removal that is cut short doesn't look like a whole model.
            for marker in ("mep.json", "config.json"):
                (self.path / marker).unlink(missing_ok=True)
            shutil.rmtree(self.path)
        else:
            self.path.unlink()


@dataclass(frozen=True)
class Download(Item):
    """The files of one model that mep put in the HF cache."""

    files: tuple[Path, ...]

    def remove(self) -> None:
        hf_cache.remove_downloads(self.name.partition(":")[0], self.files)


def downloads() -> list[Item]:
    found: list[Item] = []
    for repo in hf_cache.cached_repos():
        by_model = defaultdict(list)
        for path in hf_cache.downloads(repo):
            by_model[f"{repo}:{quant(str(path))}" if path.suffix == ".gguf" else repo].append(path)
        for name, files in by_model.items():
            nbytes = sum(blob.stat().st_size for blob in {path.resolve() for path in files})
            found.append(Download("download", name, nbytes, hf_cache.repo_folder(repo), (*files,)))
    return found


def names_of(model: str) -> list[str]:
    """Those that its items may be stored under, however it is named."""
    path = Path(os.path.expanduser(model))
    local = [path.resolve().name, *titles(path)] if path.is_dir() else titles(path)
    names = [name + place_of(path) for name in local] or [model]
    with suppress(ShardError):
        # With an @ it is an entry's own name, which stands for no other.
        if "@" not in model and not isinstance(place := parse_name(model), Path):
            choice = split_choice(model)[1]
            names.append(f"{place[0]}:{quant(choice)}" if choice else place[0])
    return names


def _stem(name: str, kind: str) -> str:
    return name.rsplit("-", 1 if kind == "profile" else 3)[0]


def items() -> list[Item]:
    """All that is in mep's own folders."""
    found = [Item("fetched", name, size, None) for name, size in FetchedStore().usage().items()]
    for kind, folder in (
        ("shards", cache_home() / "shards"),
        ("hub metadata", cache_home() / "hub"),
        ("GGUF tokenizer", cache_home() / "gguf"),
        ("random weights", cache_home() / "random"),
        ("prompts", prompts_home()),
    ):
        for path in sorted(folder.glob("[!.]*")):
            found.append(Item(kind, path.name.replace("--", "/", 1), folder_size(path), path))
    for kind, pattern in (("profile", "profiles/*.npz"), ("tuning", "tuned/*.json")):
        for path in sorted(data_home().glob(pattern)):
            found.append(Item(kind, path.stem.replace("--", "/", 1), path.stat().st_size, path))
    return found
