"""A checkpoint understood from its headers alone: no weights are read."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.nn as nn

from . import mlxlm
from .arrays import placeholder
from .catalog import Catalog, Layer, StockCatalog
from .errors import ShardError
from .files import fingerprint
from .hub_source import open_source
from .manifest import Manifest
from .tensorfile import Spec, Tensor


class Checkpoint:
    """`catalog` is None when the experts can't be paged as they lie, and must be split first."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
    ):
        self.source = source = open_source(model, revision)
        self.manifest = Manifest.load(source.folder) if source.sharded else None
        self.config = mlxlm.load_config(source)
        self.classes = mlxlm.model_classes(self.config, source.folder, trust_remote_code)
        self.catalog: Catalog | None = self.manifest
        self.tensors: dict[str, Tensor] = {}
        if self.manifest:
            self.files = self.manifest.files()
            self.layers = self.manifest.layers
            self.specs = self.manifest.trunk + stacked(self.layers)
        else:
            self.files = source.weight_files()
            with ThreadPoolExecutor(8) as pool:
                for header in pool.map(source.header, self.files):
                    self.tensors.update(header)
            self.specs = [tensor.spec for tensor in self.tensors.values()]
            self._inspect_stock()

    def build(self, weights: mlxlm.Weights | None = None) -> tuple[nn.Module, dict[str, Any]]:
        """The lazy model, with placeholders for whatever `weights` leaves out."""
        weights = weights or {}
        whole = {
            s.name: weights[s.name] if s.name in weights else placeholder(s) for s in self.specs
        }
        # Shards were cut after sanitize(), and a second pass would shift some models' norms.
        return mlxlm.build(self.classes, self.config, whole, sanitize=not self.manifest)

    @property
    def identity(self) -> str:
        """Changes whenever the weights or the config do."""
        if self.manifest:
            weights = [self.manifest.trunk_file, self.manifest.places]
            return fingerprint([self.config, weights])
        return fingerprint([self.config, [self.source.identity(file) for file in self.files]])

    def _inspect_stock(self) -> None:
        weights = {spec.name: placeholder(spec) for spec in self.specs}
        model, _ = self.build(weights)
        modules = mlxlm.expert_modules(model)
        if not modules:
            raise ShardError(
                f"{self.source.name} has no experts to page: it is a dense model, or mlx-lm builds "
                f"{self.config['model_type']} without its expert modules. Run it with mlx-lm."
            )
        self.layers = []
        # A parameter that is still the very placeholder we passed lies in the file as it is used.
        origin = {id(array): self.tensors[name] for name, array in weights.items()}
        stacks = []
        for path, module in modules:
            arrays, layout = mlxlm.stacks(module), mlxlm.layout_of(module)
            self.layers.append(Layer(path, [layout] * len(arrays[layout.tensors[0].name])))
            stacks.append([origin.get(id(arrays[spec.name])) for spec in layout.tensors])
        found = [[tensor for tensor in row if tensor] for row in stacks]
        if found != stacks:
            return
        used = [origin.get(id(array)) for array in mlxlm.parameters(model).values()]
        # If sanitize() derives a parameter, its inputs are unknown and everything is kept.
        kept = {t for t in used if t} if all(used) else set(self.tensors.values())
        trunk = kept - {tensor for row in found for tensor in row}
        self.catalog = StockCatalog(self.layers, found, list(trunk))


def stacked(layers: list[Layer]) -> list[Spec]:
    """The layers' experts as mlx-lm holds them."""
    return [
        Spec(f"{layer.path}.{spec.name}", spec.dtype, (layer.num_experts, *spec.shape))
        for layer in layers
        for spec in layer.layout.tensors
    ]
