"""What a split will write: each expert's layout, worked out before any weight is read."""

import math
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from . import mlxlm
from .errors import ShardError
from .files import fingerprint
from .formats.arrays import placeholder, spec_of
from .formats.catalog import Catalog, Layer, Layout, Quantization
from .formats.counts import Counts
from .routers import find_scorer
from .sources.checkpoint import Checkpoint

BITS = (2, 3, 4, 5, 6, 8)


@dataclass(frozen=True)
class Recipe:
    bits: int | None = None
    experts_per_shard: int = 1
    expert_bits: int | None = None
    cold_bits: int | None = None
    cold_share: float = 0.5
    bake: str | None = None
    keep: float = 0.5

    @property
    def ranks(self) -> bool:
        """Whether it chooses experts by a profile."""
        return bool(self.bake or self.cold_bits)

    def __post_init__(self) -> None:
        for name in ("bits", "expert_bits", "cold_bits"):
            if (value := getattr(self, name)) not in (None, *BITS):
                flag = name.replace("_", "-")
                raise ShardError(f"--{flag} {value} is not possible. Choose 2, 3, 4, 5, 6 or 8.")
        if self.experts_per_shard < 1:
            raise ShardError("--experts-per-shard must be at least 1.")
        if not (0 < self.keep <= 1 and 0 < self.cold_share <= 1):
            raise ShardError("--keep and --cold-share are fractions above 0 and at most 1.")


class Blueprint(Catalog):
    """The catalog that a recipe will give, without places. `model` holds the trunk, still lazy."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        counts: Counts | None = None,
        weights: mlxlm.Weights | None = None,
    ):
        self.model, self.config = checkpoint.build(weights)
        lossy = checkpoint.lossy
        self.quantizes = needs_quantizing(checkpoint, recipe.bits)
        if self.quantizes:
            mlxlm.cast_as_convert(self.model, self.config)
        modules = mlxlm.expert_modules(self.model)
        # Experts are quantised one at a time, from these, so no layer is ever held twice.
        self.stacks = [mlxlm.stacks(module) for _, module in modules]
        self.originals = [
            layer.layouts if checkpoint.manifest else [mlxlm.layout_of(m)] * layer.num_experts
            for layer, (_, m) in zip(checkpoint.layers, modules)
        ]
        self.layers = [Layer(path, list(row)) for (path, _), row in zip(modules, self.originals)]
        if recipe.bits and self.quantizes:
            self.config = mlxlm.quantize(self.model, self.config, recipe.bits)
            for layer, (_, module) in zip(self.layers, modules):
                target = mlxlm.layout_of(module)
                layer.layouts = [layout and target for layout in layer.layouts]
            lossy.append(f"quantised to {recipe.bits} bits by mep")
        if recipe.expert_bits:
            self._lower(np.ones(self.shape, bool), recipe.expert_bits)
            lossy.append(f"all experts lowered to {recipe.expert_bits} bits")
        if recipe.bake:
            self._bake(_importance(counts, recipe.bake), recipe.keep)
            lossy.append(f"only the {recipe.keep:.0%} of experts that {recipe.bake} uses most")
        if recipe.cold_bits:
            self._lower(self._coldest(_importance(counts), recipe.cold_share), recipe.cold_bits)
            lossy.append(
                f"the least used {recipe.cold_share:.0%} of experts lowered to "
                f"{recipe.cold_bits} bits"
            )
        self.lossy = tuple(lossy)
        self._record_quantization()
        paged = {f"{path}.{name}" for path, module in modules for name in mlxlm.stacks(module)}
        specs = (spec_of(*pair) for pair in mlxlm.parameters(self.model).items())
        self.trunk = sorted(
            (spec for spec in specs if spec.name not in paged), key=lambda s: (-s.nbytes, s.name)
        )
        self.trunk_blocks = []
        chosen = [[x and x.quantization for x in layer.layouts] for layer in self.layers]
        self.recipe = fingerprint([checkpoint.identity, asdict(recipe), chosen])

    def drop_model(self) -> None:
        """Leave only the catalog. The lazy graph of a tensor for each expert can take 0.5 GB."""
        del self.model, self.stacks

    def _lower(self, chosen: np.ndarray, bits: int) -> None:
        before = [layer.layouts for layer in self.layers]
        for layer, row in zip(self.layers, chosen):
            pairs = zip(layer.layouts, row)
            layer.layouts = [_lowered(x, bits) if x and lower else x for x, lower in pairs]
        if before == [layer.layouts for layer in self.layers]:
            raise ShardError(f"Those experts have {bits} bits or fewer already. Choose fewer bits.")

    def _coldest(self, importance: np.ndarray, share: float) -> np.ndarray:
        """The same share of every layer, so that each has both kinds for its slots."""
        cold = np.zeros(self.shape, bool)
        for index, layer in enumerate(self.layers):
            ranked = _ranked(layer, importance[index])
            cold[index, ranked[len(ranked) - round(share * len(ranked)) :]] = True
        return cold

    def _bake(self, importance: np.ndarray, keep: float) -> None:
        top_k = mlxlm.top_k(self.config)
        for index, layer in enumerate(self.layers):
            require_maskable(self.model, self.config, layer)
            count = math.floor(keep * layer.num_experts)
            if count < top_k:
                raise ShardError(
                    f"--keep {keep:g} leaves {count} experts a layer and each token uses {top_k}. "
                    f"Keep at least {top_k / layer.num_experts:g}."
                )
            kept = set(_ranked(layer, importance[index])[:count])
            layer.layouts = [x if e in kept else None for e, x in enumerate(layer.layouts)]

    def _record_quantization(self) -> None:
        """So that mlx-lm builds each expert module in the shape of its layout."""
        for layer, original in zip(self.layers, self.originals):
            if layer.layout in original:
                continue
            for name, settings in layer.layout.quantization:
                table = self.config.setdefault("quantization", settings._asdict())
                table[f"{layer.path}.{name}"] = settings._asdict()
                self.config["quantization_config"] = table


def needs_quantizing(checkpoint: Checkpoint, bits: int | None) -> bool:
    """Whether `--bits` changes anything; refuses to quantise what already is."""
    present = {q.bits for layer in checkpoint.layers for _, q in layer.layout.quantization}
    if bits is None or bits == min(present, default=0):
        return False
    if present:
        raise ShardError(
            f"{checkpoint.source.name} already has {min(present)}-bit experts, so --bits {bits} "
            "can't apply. Leave it out, or lower them with `mep shard --expert-bits`."
        )
    return True


def require_maskable(model: nn.Module, config: dict[str, Any], layer: Layer) -> str:
    scorer = find_scorer(model, layer.path, layer.num_experts)
    if scorer is None:
        raise ShardError(
            f"The router of {config['model_type']} models can't be masked, so they can't be "
            "baked. Use --cold-bits or --expert-bits for a smaller build."
        )
    return scorer


def convert(arrays: mlxlm.Weights, old: Layout, new: Layout) -> mlxlm.Weights:
    """One expert's tensors, moved from one layout to another."""
    before = dict(old.quantization)
    changed = {name: q for name, q in new.quantization if before.get(name) != q}
    return requantize(arrays, before, changed)


def requantize(
    arrays: mlxlm.Weights, before: dict[str, Quantization], changed: dict[str, Quantization]
) -> mlxlm.Weights:
    arrays = dict(arrays)
    for name, settings in changed.items():
        weight = arrays[f"{name}.weight"]
        if name in before:
            scales, biases = arrays[f"{name}.scales"], arrays.pop(f"{name}.biases", None)
            scale = arrays.pop(f"{name}.global_scale", None)
            weight = mx.dequantize(weight, scales, biases, *before[name], global_scale=scale)
        packed = mx.quantize(weight, *settings)
        arrays.update(zip((f"{name}.{kind}" for kind in ("weight", "scales", "biases")), packed))
    return arrays


@cache
def _lowered(layout: Layout, bits: int) -> Layout:
    """Every projection at `bits`. One that has as few already is left alone."""
    before, changed = dict(layout.quantization), {}
    for spec in layout.tensors:
        name, _, kind = spec.name.partition(".")
        old = before.get(name)
        if kind != "weight" or (old and old.bits <= bits):
            continue
        width = spec.shape[-1] * 32 // old.bits if old else spec.shape[-1]
        if width % 32:
            raise ShardError(f"{name} is {width} wide; quantising needs a multiple of 32.")
        changed[name] = Quantization(32 if width % 64 else 64, bits, "affine")
    arrays = requantize({s.name: placeholder(s) for s in layout.tensors}, before, changed)
    return Layout.of([spec_of(*pair) for pair in arrays.items()], before | changed)


def _ranked(layer: Layer, importance: np.ndarray) -> list[int]:
    present = [expert for expert, layout in enumerate(layer.layouts) if layout]
    return sorted(present, key=lambda expert: -importance[expert])


def _importance(counts: Counts | None, task: str | None = None) -> np.ndarray:
    """By saliency for a task that was calibrated, and otherwise by use."""
    if not counts or (popularity := counts.popularity(task)) is None:
        what = f"a profile for the task {task!r}" if task else "a profile"
        has = f"only {', '.join(sorted(counts.tokens))}" if counts and counts.tokens else "none"
        raise ShardError(
            f"This build needs {what}, and the model has {has}. "
            "Add --calibrate, or run `mep calibrate` first."
        )
    importance = counts.saliency.get(task, popularity) if task else popularity
    return importance if counts.vital is None else np.where(counts.vital, np.inf, importance)
