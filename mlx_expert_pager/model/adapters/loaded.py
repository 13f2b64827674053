"""Which adapters are in memory, and which one the model computes with."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence

import mlx.nn as nn

from shard_tools.routers import module_at, replace_module

from ...backends.fast_cpu import FastCpuBackend
from ...errors import BudgetError, UsageError, translated
from ...options import NO_ADAPTER
from ...paging.bias import unwrapped
from ..runtime import Runtime
from .file import AdapterFile
from .layers import Linear, Lora, Projections

# Of the budget. Reading an adapter again costs less than the slots that keeping more would take.
KEPT_SHARE = 0.05


def adapters_of(model: nn.Module) -> "Adapters":
    return model._mep_adapters


def check_adapter(asked: str | None, names: Sequence[str]) -> None:
    if asked not in (None, NO_ADAPTER, *names):
        known = ", ".join(names)
        way_out = f"Choose {known} or {NO_ADAPTER}." if known else "Load it with --adapter."
        raise UsageError(f"There is no adapter called {asked!r}. {way_out}")


class Adapters:
    """Owns the adapters' arrays and their charge, which never falls below the largest adapter's
    size. Only the thread that runs the model may call `use`; any thread may call the rest."""

    def __init__(self, model: nn.Module, runtime: Runtime, files: Iterable[AdapterFile]):
        self._model = weakref.proxy(model)  # A cycle would delay closing a model that is dropped.
        self._runtime, self._files = runtime, {file.name: file for file in files}
        self._loaded: dict[str, dict[str, Lora]] = {}  # Least recently used first.
        self._replaced: dict[str, nn.Module] = {}  # The model's own modules, by their paths.
        self._budget = runtime.plan.budget  # The one that they were last fitted to.
        self.names = tuple(self._files)
        self.active: str | None = None

    def choose(self, asked: str | None, task: str | None) -> str | None:
        """The adapter of a request: the one that it names, or else the one named after its task."""
        if asked is None:
            return next((name for name in self.names if name.lower() == task), None)
        check_adapter(asked, self.names)
        return None if asked == NO_ADAPTER else asked

    def check_sight(self, asked: str | None, task: str | None) -> None:
        """For a request with pictures."""
        if (name := self.choose(asked, task)) and self._files[name].contents.adapts_sight:
            raise UsageError(
                f"The adapter {name!r} changes how pictures are read, and mep can't apply that "
                f"part. Ask with the adapter {NO_ADAPTER!r}, or make a model of it with PEFT's "
                "merge_and_unload."
            )

    def identity(self, name: str | None) -> str | None:
        """A cache may be reused only under the identity that made it."""
        return None if name is None else self._files[name].identity

    @property
    def all_stay_loaded(self) -> bool:
        budget, total = self._runtime.plan.budget, sum(f.nbytes for f in self._files.values())
        return budget is None or total <= KEPT_SHARE * budget

    def use(self, name: str | None) -> None:
        """For the passes that follow. If it fails, no adapter is in use."""
        if self._loaded and self._budget != self._runtime.plan.budget:
            self._evict_for(0)
        if name == self.active:
            return
        while self._replaced:
            replace_module(self._model, *self._replaced.popitem())
        self._runtime.adapt_experts({})
        self.active = None
        if name is not None:
            file = self._files[name]
            with translated():
                self._loaded[name] = self._loaded.pop(name, {}) or self._read(file)
            self._apply(file, self._loaded[name])
            self.active = name

    def _apply(self, file: AdapterFile, matrices: dict[str, Lora]) -> None:
        for path, kind in file.trunk.items():
            place = unwrapped(self._model, path)
            self._replaced[place] = base = module_at(self._model, place)
            replace_module(self._model, place, kind(base, matrices[path]))
        layers: dict[int, Projections] = defaultdict(Projections)
        for path, (layer, projection) in file.experts.items():
            layers[layer][projection] = matrices[path]
        self._runtime.adapt_experts(dict(layers))

    def _read(self, file: AdapterFile) -> dict[str, Lora]:
        self._evict_for(file.nbytes)
        fast = isinstance(self._runtime.backend, FastCpuBackend)
        return {
            path: Lora(*file.read(path), file.scale, fast and file.trunk.get(path) is Linear)
            for path in (*file.trunk, *file.experts)
        }

    def _evict_for(self, nbytes: int) -> None:
        """The one in use is the last to go, and alone it always fits."""
        self._budget = self._runtime.plan.budget
        while not self._make_room(nbytes) and self._loaded:
            del self._loaded[next(iter(self._loaded))]
            self._runtime.return_freed_memory()

    def _make_room(self, nbytes: int) -> bool:
        """For so much beside the adapters that are loaded."""
        budget, largest = self._runtime.plan.budget, max(f.nbytes for f in self._files.values())
        needed = nbytes + sum(self._files[name].nbytes for name in self._loaded)
        if budget is not None and needed > max(largest, KEPT_SHARE * budget):
            return False
        try:
            self._runtime.charge("adapters", max(largest, needed))
        except BudgetError:
            return False
        return True
