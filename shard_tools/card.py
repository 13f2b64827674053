"""The model card of a sharded model."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from .formats.manifest import Manifest
from .report import size

PLACEHOLDER = "PATH_OR_REPOSITORY"
_KEPT = ("license", "license_name", "license_link", "language")


def render(manifest: Manifest, source: Path) -> str:
    """Keeps the licence that the card in the folder `source` states, and credits the base model."""
    try:
        inherited: dict[str, Any] = ModelCard((source / "README.md").read_text()).data.to_dict()
    except Exception:  # Absent, not UTF-8, or with front matter that isn't YAML.
        inherited = {}
    name, revision = manifest.source["name"], manifest.source["revision"]
    on_hub, repo = "/" in name, name.partition(":")[0]  # A GGUF's name ends in :QUANT.
    data = ModelCardData(
        **{key: inherited[key] for key in _KEPT if key in inherited},
        base_model=repo if on_hub else inherited.get("base_model"),
        library_name="mlx",
        pipeline_tag="text-generation",
        tags=["mlx", "mixture-of-experts", "mep", *(["lossy"] if manifest.lossy else [])],
    )
    base = f"[{name}](https://huggingface.co/{repo})" if on_hub else name
    licence = f" ({inherited['license']})" if "license" in inherited else ""
    bits = sorted({q.bits for x in manifest.layers for _, q in x.layout.quantization})
    precision = " and ".join(map(str, bits)) + " bits" if bits else "the source's precision"
    changes = "The router's choice always runs, so the answers are those of these weights unpaged."
    if manifest.lossy:
        changes = (
            f"**This build is lossy:** {'; '.join(manifest.lossy)}. `mep eval` measures the cost."
        )
    layers, experts = manifest.shape
    return f"""---
{data.to_yaml()}
---

# {name.split("/")[-1]}, sharded for mep

The weights of {base}{f" at `{revision[:12]}`" if revision else ""}, split for
mlx-expert-pager, which runs them within a memory budget by paging experts. The model is its
authors' work, and their licence{licence} applies to these files.

```sh
pip install ./mlx-expert-pager  # A clone of its repository, or that repository's git+ address.
mep chat {PLACEHOLDER} --budget 8GB
```

It needs Python 3.11 or newer, on a Mac with Apple Silicon or on Linux. It is not on PyPI.

| part | size |
|---|---|
| trunk, always in memory | {size(manifest.trunk_bytes)} |
| {layers} layers of {experts} experts, at {precision} | {size(manifest.expert_bytes)} |

{changes}
"""
