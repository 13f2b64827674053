"""Each family's way of writing reasoning and calls: how it is read, and how it is held to."""

from typing import Any

from .base import Format
from .delegated import Delegated
from .gemma import Gemma
from .granite import Granite
from .harmony import CHANNEL, Harmony
from .tags import Glm, Laguna, QwenXml

# By the name of the parser that mlx-lm picks for the model.
_OURS = {
    "json_tools": Format,
    "qwen3_coder": QwenXml,
    "glm47": Glm,
    "laguna": Laguna,
    "gemma4": Gemma,
}


def format_of(tokenizer: Any, template: str) -> Format:
    if f"{CHANNEL}analysis" in template:
        return Harmony()
    if (parse := tokenizer.tool_parser) is None:
        return Granite() if Granite.openers[0] in template else Format()
    if kind := _OURS.get(parse.__module__.rpartition(".")[2]):
        return Laguna() if kind is Glm and Laguna.enders[0] in template else kind()
    noise = tuple(tokenizer.structural_markers or ())
    return Delegated(tokenizer.tool_call_start, tokenizer.tool_call_end, parse, noise)
