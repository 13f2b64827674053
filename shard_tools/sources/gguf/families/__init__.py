"""Each architecture's config, and how llama.cpp's converter renamed and reordered its tensors.

Everything here undoes that converter, so that the result is mlx-lm's model after `sanitize()`.
Ollama's own converter spells a few things differently, and those are read too.
"""

from typing import Any

from ....errors import ShardError
from .base import Family, Parameter
from .gemma import Gemma4
from .nemotron import NemotronH
from .plain import GptOss, Granite, Olmoe
from .qwen import Qwen3, Qwen3Next, Qwen35

__all__ = ["FAMILIES", "Family", "Parameter", "family_of"]

FAMILIES: dict[str, type[Family]] = {
    "qwen3moe": Qwen3,
    "qwen35moe": Qwen35,
    "qwen3next": Qwen3Next,
    "gemma4": Gemma4,
    "nemotron_h_moe": NemotronH,
    "gpt-oss": GptOss,
    "granitemoe": Granite,
    "olmoe": Olmoe,
}
_OLLAMA_NAMES = {"gptoss": "gpt-oss"}


def family_of(name: str, metadata: dict[str, Any]) -> type[Family]:
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model" or architecture == "clip":
        what = "mmproj" if architecture == "clip" else kind
        raise ShardError(f"{name} is a GGUF {what} file, not a model. Name the model's own file.")
    family = FAMILIES.get(_OLLAMA_NAMES.get(str(architecture), str(architecture)))
    way_out = "Use the model's safetensors or MLX version."
    if not metadata.get(f"{architecture}.expert_count"):
        way_out = "This one has no experts to page: run it with llama.cpp."
        if family is Gemma4:  # Its dense models have the same name.
            raise ShardError(f"{name} is a dense Gemma 4. {way_out}")
    if family:
        return family
    raise ShardError(
        f"{name} has the architecture {architecture!r}, and from GGUF mep reads only "
        f"{', '.join(FAMILIES)}. {way_out}"
    )
