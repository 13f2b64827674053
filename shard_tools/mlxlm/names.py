"""From the name that transformers gives a module to its path in mlx-lm's model."""

import re
from collections.abc import Container

import mlx.nn as nn

from .modules import expert_modules
from .settings import Config, family_of
from .weights import projection_name, renamed

_TAIL = re.compile(r"layers\.\d+\..*|\w+$")  # What is left of a path without its wrappers.


class Names:
    """A name that the model lacks comes back as it was given."""

    def __init__(self, model: nn.Module, config: Config):
        self._family, self._modules = family_of(config), dict(model.named_modules())
        self._paths = {_tail(path): path for path in self._modules if path}
        self._blocks = {
            _tail(path.rpartition(".")[0].removesuffix(".experts")): path
            for path, _ in expert_modules(model)
        }
        self._interleaved = config["model_type"] == "gpt_oss"

    def module(self, name: str) -> str:
        return self._paths.get(self._ours(name), name)

    def projection(self, block: str, name: str) -> str:
        """Of the experts in the MoE `block`."""
        if not (path := self._blocks.get(self._ours(block))):
            return f"{block}.experts.{name}"
        return f"{path}.{projection_name(self._modules[path], name)}"

    def num_experts(self, projection: str) -> int:
        return len(self._modules[projection].weight) if projection in self._modules else 1

    def fused(
        self, block: str, inputs: int, outputs: int, taken: Container[str]
    ) -> tuple[int, str, list[tuple[str, slice]]]:
        """Which of a block's fused tensors maps so many inputs to so many outputs: its number of
        experts, its name, and each projection in it with its share of the outputs."""
        gate, up, down = (self.projection(block, f"{x}_proj") for x in ("gate", "up", "down"))
        count, whole = self.num_experts(up), slice(None)
        if up not in self._modules or up in taken:
            return count, "down_proj", [(down, whole)]
        first = self._modules[up]
        width = first.output_dims
        if gate not in self._modules and (inputs, outputs) == (first.input_dims, width):
            return count, "up_proj", [(up, whole)]
        if (inputs, outputs) != (first.input_dims, 2 * width):
            return count, "down_proj", [(down, whole)]
        halves = (slice(width), slice(width, None))
        cuts = (slice(0, None, 2), slice(1, None, 2)) if self._interleaved else halves
        return count, "gate_up_proj", list(zip((gate, up), cuts))

    def _ours(self, name: str) -> str:
        return _tail(renamed(self._family, f"{name}.weight").removesuffix(".weight"))


def _tail(path: str) -> str:
    return match[0] if (match := _TAIL.search(path)) else path
