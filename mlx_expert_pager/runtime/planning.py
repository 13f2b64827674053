"""From a model's name to a plan for it, before any weight is read or downloaded."""

import os
from dataclasses import replace
from pathlib import Path

from shard_tools import mlxlm, report
from shard_tools.catalog import Catalog
from shard_tools.checkpoint import Checkpoint
from shard_tools.files import cache_home, fingerprint
from shard_tools.hub_source import open_source
from shard_tools.manifest import NAME
from shard_tools.recipe import Blueprint, Recipe, needs_quantizing
from shard_tools.source import Source
from shard_tools.split import split

from ..errors import UsageError
from ..storage.download import by_popularity, within_budget
from ..storage.profiles import Profiles, model_key
from ..storage.store import Store
from . import machine, shape
from .budget import MB, Extra, Plan
from .options import Options

Name = str | os.PathLike[str]


class Candidate:
    """A model that could be loaded. `pending` is the folder it must be sharded into first."""

    def __init__(self, model: Name, options: Options):
        self.options = options
        self.original = self.checkpoint = Checkpoint(
            model, options.revision, options.trust_remote_code
        )
        self.recipe = Recipe(bits=options.bits)
        self.pending: Path | None = None
        if needs_quantizing(self.original, options.bits) or self.original.catalog is None:
            name = self.original.source.short_name.replace("/", "--")
            mark = fingerprint([self.original.identity, options.bits])[:12]
            self.pending = cache_home() / "shards" / f"{name}@{mark}"
            if (self.pending / NAME).exists():
                self._use_shards()
        self.catalog: Catalog
        if self.pending:
            self.catalog = blueprint = Blueprint(self.checkpoint, self.recipe)
            self._model, self.config = blueprint.model, blueprint.config
        else:
            assert self.checkpoint.catalog
            self.catalog = self.checkpoint.catalog
            self._model, self.config = self.checkpoint.build()

    @property
    def key(self) -> str:
        """Names this model at this size on this backend, for what `mep tune` saves."""
        name = model_key(self.original.source, self.original.catalog or self.catalog)
        return f"{name}-{self.catalog.expert_bytes}-{machine.backend()}"

    def profiles(self) -> Profiles:
        return Profiles(self.original.source, self.original.catalog or self.catalog)

    def store(self) -> Store:
        bypass = self.options.setting("bypass_cache")
        return Store(self.checkpoint.source, self.catalog, self.options.disk_budget_bytes, bypass)

    def plan(self) -> Plan:
        """Loads the tokenizer, because only then is its size known."""
        trust = self.options.trust_remote_code
        self.tokenizer = mlxlm.load_tokenizer(self.checkpoint.source, self.config, trust)
        self.tokenizer.detokenizer  # noqa: B018  Its table is built on first use.
        self.options = within_ceiling(self.options.tuned(self.key))
        self.shape = shape.measure(self._model, self.config, self.options.kv_bits)
        self.draft = open_source(self.options.draft_model) if self.options.draft_model else None
        self.extra = replace(_draft_cost(self.draft), split_peak=self._split_peak())
        del self._model
        machine.return_freed_memory()
        self.in_use = machine.footprint()
        return self.replan(self.options)

    def replan(self, options: Options) -> Plan:
        return Plan(self.catalog, self.shape, options, self.extra, self.in_use)

    def download_bytes(self) -> int:
        source = self.checkpoint.source
        if self.pending:
            return sum(
                source.size(file) for file in self.checkpoint.files if not source.local(file)
            )
        store = self.store()
        experts = within_budget(store, by_popularity(store, None))
        return store.missing(self.catalog.trunk_blocks + experts)

    def prepare(self) -> None:
        """Shard it, if it can't be paged as it lies."""
        if self.pending:
            size = report.size(self.catalog.trunk_bytes + self.catalog.expert_bytes)
            report.note(
                f"Sharding {self.original.source.name} once, into {size} in {self.pending.parent}."
            )
            split(self.checkpoint, self.pending, self.recipe, wait=True)
            self._use_shards()
            assert self.checkpoint.catalog
            self.catalog = self.checkpoint.catalog
            machine.return_freed_memory()

    def _use_shards(self) -> None:
        assert self.pending
        self.checkpoint = Checkpoint(self.pending, None, self.options.trust_remote_code)
        self.pending = None

    def _split_peak(self) -> int:
        """A layer as the source has it, with room for the copies that reshaping makes."""
        if not self.pending:
            return 0
        layer = max(layer.layout.nbytes * layer.num_experts for layer in self.checkpoint.layers)
        tensor = max(spec.nbytes for spec in self.checkpoint.specs)
        return int(1.5 * max(layer, tensor)) + 20 * MB


def within_ceiling(options: Options) -> Options:
    limit, why = machine.ceiling()
    if (options.budget_bytes or 0) <= limit:
        return options
    report.note(f"The budget is lowered to the {report.size(limit)} that {why}.")
    return replace(options, budget=limit)


def _draft_cost(source: Source | None) -> Extra:
    if source is None:
        return Extra()
    config = mlxlm.load_config(source)
    config |= config.get("text_config") or {}
    try:
        heads = config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        per_token = (
            2 * config["num_hidden_layers"] * config.get("num_key_value_heads", heads) * width
        )
    except KeyError as error:
        raise UsageError(f"The draft model's config lacks {error}. Use another.") from error
    weights = sum(map(source.size, source.weight_files()))
    return Extra(int(1.1 * weights), 4 * per_token)
