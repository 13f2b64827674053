"""A checkpoint understood from its headers alone: no weights are read."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.nn as nn

from .. import mlxlm
from ..errors import ShardError
from ..files import fingerprint
from ..formats.arrays import placeholder
from ..formats.catalog import Catalog, Layer, StockCatalog
from ..formats.manifest import Manifest
from ..formats.tensorfile import Spec, Tensor
from ..formats.tower import Tower, find_tower
from . import gguf, quantized

# The model, its config, and the stored name of each parameter that is used as it lies, by its `id`.
LazyModel = tuple[nn.Module, dict[str, Any], dict[int, str]]


class Checkpoint:
    """`catalog` is None when the experts can't be paged as they lie, and must be split first."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        trust_remote_code: bool = False,
        context: int | None = None,
    ):
        self._context = context  # Some kinds of RoPE depend on it.
        self._misreadings: list[str] | None = None
        source, self.gguf = gguf.open_model(model, revision)
        if revision and not source.revision:
            raise ShardError(f"{source.name} is not on the hub. Leave out --revision.")
        self.source = source
        self.manifest = Manifest.load(source.folder) if source.sharded else None
        self.config = mlxlm.load_config(source)
        self.classes = mlxlm.model_classes(self.config, source.folder, trust_remote_code)
        self.catalog: Catalog | None = self.manifest
        self.tensors: dict[str, Tensor] = {}
        self._inspected: LazyModel | None = None
        if self.manifest:
            self.files = self.manifest.files()
            self.layers = self.manifest.layers
            self.specs = self.manifest.trunk + stacked(self.layers)
        elif self.gguf:
            self.files, self.specs = source.weight_files(), self.gguf.specs
            self.layers = _layers_of(self.build()[0])
        else:
            quantized.settings_of(self.config)  # An unknown method is refused before any header.
            self.files = source.weight_files()
            with ThreadPoolExecutor(8) as pool:
                for header in pool.map(source.header, self.files):
                    if twice := next((name for name in header if name in self.tensors), None):
                        raise ShardError(
                            f"{self.tensors[twice].file} and {header[twice].file} of {source.name} "
                            f"both hold {twice}. Move the stray file out of the folder."
                        )
                    self.tensors.update(header)
            self.specs = [tensor.spec for tensor in self.tensors.values()]
            self._inspect_stock()

    def build(self, weights: mlxlm.Weights | None = None) -> tuple[nn.Module, dict[str, Any]]:
        """The lazy model, with placeholders for whatever `weights` leaves out."""
        weights = weights or {}
        tensors = {
            s.name: weights[s.name] if s.name in weights else placeholder(s) for s in self.specs
        }
        # Others are as sanitize() leaves them, and a second pass would shift some models' norms.
        config, stock = self.config, not (self.manifest or self.gguf)
        method = quantized.method_of(config) if stock else None
        if stock and quantized.settings_of(config):
            config, tensors = quantized.decode(config, tensors)
        model, config = mlxlm.build(self.classes, config, tensors, stock, method, self._context)
        self._misreadings = mlxlm.misreadings(model, self.config)
        return model, config

    @property
    def misreadings(self) -> list[str]:
        """In which ways mlx-lm alone would compute another model, as mep's first releases did."""
        if self._misreadings is None:
            self.build()
        return self._misreadings or []

    def lazy_model(self) -> LazyModel:
        """A model of placeholders, which is the caller's to change."""
        inspected, self._inspected = self._inspected, None
        if inspected:
            return inspected
        weights = {spec.name: placeholder(spec) for spec in self.specs}
        model, config = self.build(weights)
        # A parameter that is still the very placeholder we passed is used as it is stored.
        names = {id(array): name for name, array in weights.items()}
        used = (id(array) for array in mlxlm.parameters(model).values())
        return model, config, {key: names[key] for key in used if key in names}

    @property
    def tower(self) -> Tower:
        return self.manifest.tower if self.manifest else find_tower(self.tensors.values())

    @property
    def is_remote(self) -> bool:
        return self.source.revision is not None

    @property
    def lossy(self) -> list[str]:
        """How the weights differ from the publisher's, before any recipe."""
        origin = self.manifest or self.gguf
        return list(origin.lossy) if origin else []

    @property
    def split_peak(self) -> int:
        """A bound on what splitting holds, fitted to measured splits."""
        if self.gguf:
            # An expert in a few forms, and the trunk's scales, which are written after its weights.
            trunk = sum(s.nbytes for s in self.specs) - sum(s.nbytes for s in stacked(self.layers))
            return 4 * max(layer.layout.nbytes for layer in self.layers) + trunk // 5 + 40 * 10**6
        layer = max(layer.layout.nbytes * layer.num_experts for layer in self.layers)
        # A layer, and half again for the copies that reshaping makes.
        peak = int(1.5 * max(layer, *(spec.nbytes for spec in self.specs))) + 20 * 10**6
        if self.manifest or not quantized.settings_of(self.config):
            return peak
        # Expanding goes through float32: for a whole layer if its experts are one tensor, and
        # otherwise for the few that are in flight. Each tensor also has a lazy graph of its own.
        fused = any(len(spec.shape) == 3 and spec.nbytes > layer / 16 for spec in self.specs)
        return (
            peak
            + (int(2.5 * layer) if fused else min(2 * layer, 200 * 10**6))
            + 8000 * len(self.specs)
        )

    def local_files(self) -> list[Path]:
        return [path for file in self.files if (path := self.source.local(file))]

    def changed_companions(self) -> list[str]:
        """Config and tokenizer files that differ from when the model was sharded."""
        return self.manifest.changed_companions(self.source.folder) if self.manifest else []

    @property
    def identity(self) -> str:
        """Changes whenever the weights or the config do."""
        return self._identity(self.source.identity)

    @property
    def version_1_identity(self) -> str:
        """What files of format version 1 know this checkpoint by. Two folders could share it."""
        return self.as_read(self._identity(self.source.version_1_identity))

    def as_read(self, identity: str) -> str:
        """An identity for caches. Those that were computed by a misread model don't share it."""
        return fingerprint([identity, self.misreadings]) if self.misreadings else identity

    def _identity(self, of_file: Callable[[str], str]) -> str:
        if self.manifest:
            return fingerprint([self.config, [self.manifest.trunk_file, self.manifest.places]])
        return fingerprint([self.config, [of_file(file) for file in self.files]])

    def _inspect_stock(self) -> None:
        model, _, names = self._inspected = self.lazy_model()
        modules = mlxlm.expert_modules(model)
        if not modules:
            raise ShardError(
                f"{self.source.name} has no experts to page: it is a dense model, or mlx-lm builds "
                f"{self.config['model_type']} without its expert modules. Run it with mlx-lm."
            )
        self.layers = _layers_of(model)
        origin = {key: self.tensors[name] for key, name in names.items()}
        stacks = []
        for layer, (_, module) in zip(self.layers, modules):
            arrays = mlxlm.stacks(module)
            stacks.append([origin.get(id(arrays[spec.name])) for spec in layer.layout.tensors])
        found = [[tensor for tensor in row if tensor] for row in stacks]
        if found != stacks:
            self._inspected = None  # Nothing will use it, and a graph for each expert is large.
            return
        used = [origin.get(id(array)) for array in mlxlm.parameters(model).values()]
        # If sanitize() derives a parameter, its inputs are unknown and everything is kept.
        kept = {t for t in used if t} if all(used) else set(self.tensors.values())
        trunk = kept - {tensor for row in found for tensor in row}
        self.catalog = StockCatalog(self.layers, found, list(trunk))


def _layers_of(model: nn.Module) -> list[Layer]:
    return [
        Layer(path, [mlxlm.layout_of(module)] * len(next(iter(mlxlm.stacks(module).values()))))
        for path, module in mlxlm.expert_modules(model)
    ]


def stacked(layers: list[Layer]) -> list[Spec]:
    """The layers' experts as mlx-lm holds them."""
    return [
        Spec(f"{layer.path}.{spec.name}", spec.dtype, (layer.num_experts, *spec.shape))
        for layer in layers
        for spec in layer.layout.tensors
    ]
