"""Finding a layer's router without knowing its family, for lookahead and for baked builds."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import mlxlm


def module_at(model: nn.Module, path: str) -> Any:
    for part in filter(None, path.split(".")):
        model = model[int(part)] if isinstance(model, list) else model[part]
    return model


def replace_module(model: nn.Module, path: str, module: nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    holder = module_at(model, parent)
    holder[int(name) if isinstance(holder, list) else name] = module


def find_router(model: nn.Module, path: str, num_experts: int) -> str | None:
    """The path of the module beside or just above the experts that scores each of them."""
    for _ in range(2):
        path = path.rpartition(".")[0]
        holder = module_at(model, path)
        for name in ("gate", "router"):
            child = holder.get(name) if isinstance(holder, nn.Module) else None
            if isinstance(child, nn.Module) and any(
                array.ndim == 2 and len(array) == num_experts
                for array in mlxlm.parameters(child).values()
            ):
                return f"{path}.{name}"
    return None


def find_scorer(model: nn.Module, path: str, num_experts: int) -> str | None:
    """The router's linear map, if sinking one of its outputs keeps that expert from being chosen.

    It doesn't when a bias is added after the scores are squashed, or when experts are picked
    by group first.
    """
    router = find_router(model, path, num_experts)
    if router is None:
        return None
    block = module_at(model, router.rpartition(".")[0])
    parts = [block, *module_at(model, router).modules()]
    for part in parts:
        linear = isinstance(part, (nn.Linear, nn.QuantizedLinear))
        grouped = (getattr(part, "n_group", None) or 1) > 1
        biased = any("bias" in name and isinstance(v, mx.array) for name, v in part.items())
        if grouped or (biased and not linear):
            return None
    for inner, part in module_at(model, router).named_modules():
        if isinstance(part, (nn.Linear, nn.QuantizedLinear)) and len(part.weight) == num_experts:
            return f"{router}.{inner}".rstrip(".")
    return None


class MaskedScorer(nn.Module):
    """Scores the experts that a build left out below every other."""

    def __init__(self, scorer: nn.Module, present: list[bool]):
        super().__init__()
        self.scorer = scorer
        self._present = mx.array(present)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.where(self._present, self.scorer(x), -mx.inf)
