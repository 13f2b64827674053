"""The model card of a sharded model."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from .files import write_bytes
from .formats.manifest import Manifest
from .report import size

NAME = "README.md"
PLACEHOLDER = "PATH_OR_REPOSITORY"
_KEPT = ("license", "license_name", "license_link", "language")


def write(folder: Path, manifest: Manifest, source: Path, earlier: Manifest | None) -> None:
    """A card that is there already may have been edited, so it is only ever added to: with the
    losses that the folder's `earlier` manifest didn't record."""
    path = folder / NAME
    if not path.exists():
        write_bytes(path, render(manifest, source).encode())
    elif earlier and set(manifest.lossy) - set(earlier.lossy):
        write_bytes(path, path.read_bytes() + f"\n{_changes(manifest)}\n".encode())


def is_edited(folder: Path, manifest: Manifest) -> bool:
    return (folder / NAME).read_bytes() != render(manifest, folder).encode()


def render(manifest: Manifest, source: Path) -> str:
    """Keeps the licence that the card in the folder `source` states, and credits the base model."""
    try:
        inherited: dict[str, Any] = ModelCard((source / NAME).read_text()).data.to_dict()
    except Exception:  # Absent, not UTF-8, or with front matter that isn't YAML.
        inherited = {}
    name, revision = manifest.source["name"], manifest.source["revision"]
    on_hub, repo = "/" in name, name.partition(":")[0]  # A GGUF's name ends in :QUANT.
    data = ModelCardData(
        **{key: inherited[key] for key in _KEPT if key in inherited},
        base_model=repo if on_hub else _repositories(inherited.get("base_model")),
        library_name="mlx",
        pipeline_tag="text-generation",
        tags=["mlx", "mixture-of-experts", "mep", *(["lossy"] if manifest.lossy else [])],
    )
    base = f"[{name}](https://huggingface.co/{repo})" if on_hub else name
    licence = f" ({inherited['license']})" if "license" in inherited else ""
    bits = sorted({q.bits for x in manifest.layers for _, q in x.layout.quantization})
    precision = " and ".join(map(str, bits)) + " bits" if bits else "the source's precision"
    layers, experts = manifest.shape
    return f"""---
{data.to_yaml()}
---

# {name.split("/")[-1]}, sharded for mep

The weights of {base}{f" at `{revision[:12]}`" if revision else ""}, split for
mlx-expert-pager, which runs them within a memory budget by paging experts. The model is its
authors' work, and their licence{licence} applies to these files.

```sh
mep chat {PLACEHOLDER} --budget 8GB
```

mep needs Python 3.11 or newer, on a Mac with Apple Silicon or on Linux. It is not on PyPI: its
README says how to install it.

| part | size |
|---|---|
| trunk, always in memory | {size(manifest.trunk_bytes)} |
| {layers} layers of {experts} experts, at {precision} | {size(manifest.expert_bytes)} |

{_changes(manifest)}
"""


def _changes(manifest: Manifest) -> str:
    if not manifest.lossy:
        return "The router's choice always runs, so the answers are those of these weights unpaged."
    return (
        f"**This build is lossy:** {'; '.join(manifest.lossy)}. Whoever made these shards did "
        "that, not the model's authors. `mep eval` measures the cost."
    )


def _repositories(named: Any) -> list[str] | None:
    """Trainers write a folder of their machine here when the base model came from one."""
    names = named if isinstance(named, list) else [named]
    return [name for name in names if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name))] or None
