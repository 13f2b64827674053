"""What mep keeps on this machine. The HF cache is the user's, and is never touched."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from shard_tools.errors import ShardError
from shard_tools.files import cache_home, data_home, folder_size
from shard_tools.sources.folder import parse_name, split_choice
from shard_tools.sources.gguf.choice import quant, stem

from .fetched import FetchedStore
from .prompts import prompts_home, remove_prompts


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

    def belongs_to(self, model: str) -> bool:
        """A repository's name stands for each of its GGUF files too."""
        wanted, name = set(map(_flat, _names_of(model))), _flat(self.name)
        if self.learned:  # Their names have -- for a colon as well.
            wanted = {each.replace(":", "--") for each in wanted}
            return bool(wanted & {name, _stem(name, self.kind)})
        title = name.split("@")[0]
        return bool(wanted & {name, title, title.split(":")[0]})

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


def _flat(name: str) -> str:
    return name.replace("/", "--").lower()


def _names_of(model: str) -> list[str]:
    """What entries may be called, for a model that is named in any way that would load it."""
    try:
        place = parse_name(model)
    except ShardError:
        return [model]
    if not isinstance(place, Path):
        if "@" in model:  # An entry's own name, which stands for no other.
            return [model]
        choice = split_choice(model)[1]
        return [model, f"{place[0]}:{quant(choice)}" if choice else place[0]]
    if place.is_file():
        return [stem(model)]
    return [place.name, *(stem(file.name) for file in place.glob("*.gguf"))]


def _stem(name: str, kind: str) -> str:
    return name.rsplit("-", 1 if kind == "profile" else 3)[0]


def items() -> list[Item]:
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
