"""From a model's name to a ledger for it, before any weight is read or downloaded."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.nn as nn

from shard_tools import mlxlm, report
from shard_tools.files import cache_home, checksum, fingerprint
from shard_tools.formats.catalog import Catalog
from shard_tools.formats.manifest import NAME
from shard_tools.recipe import Blueprint, Recipe, needs_quantizing
from shard_tools.routers import find_router, module_at
from shard_tools.sources.checkpoint import Checkpoint
from shard_tools.sources.folder import Source
from shard_tools.sources.hub import open_source
from shard_tools.split import split

from .. import backends
from ..errors import UsageError
from ..memory import system as systems
from ..memory.costs import Costs
from ..memory.ledger import Ledger
from ..options import Options
from ..paging import bias
from ..sizes import spell_up
from ..storage.download import by_popularity, within_budget
from ..storage.profiles import Profiles, model_key
from ..storage.store import Store, Throttle
from ..storage.tuning import load_tuning
from . import shape
from .adapters import AdapterFile
from .embedding import Table, find_table
from .ranks import ring
from .ranks.share import share_of

Name = str | os.PathLike[str]


class ModelSpec:
    """A model that could be loaded, known from its headers. One thread uses it.

    `original` is what was named, and `checkpoint` what will be paged. `pending` is the folder that
    the model must be sharded into first, if any. Among several ranks, `catalog` is this one's
    share of `whole_catalog`.
    """

    def __init__(self, model: Name, options: Options):
        # First, so that the others learn of it if this rank fails.
        self.ring = ring.join() if options.distributed else None
        self.follows = bool(self.ring and self.ring.rank)
        if self.follows:  # It holds no conversation, and rank 0 sees all of the routing.
            options = replace(options, context=2, draft_model=None, trace=None, learn=False)
        if options.draft_model and options.speculation == "off":
            raise UsageError("A draft model is of no use with speculation off. Leave one out.")
        trust = options.trust_remote_code
        self.original = self.checkpoint = Checkpoint(
            model, options.revision, trust, options.context
        )
        self._recipe, self._trust = Recipe(bits=options.bits), trust
        self._context = options.context
        self.pending: Path | None = None
        if needs_quantizing(self.original, options.bits) or self.original.catalog is None:
            # Older shards lack a tensor that mlx-lm drops. Any other misreading leaves them sound.
            lacking = [name for name in self.original.misreadings if name in mlxlm.DROPPED]
            mark = fingerprint([_files_identity(self.original), options.bits, *lacking])[:12]
            self.pending = self.original.source.stored_in(cache_home() / "shards", mark)
            if (self.pending / NAME).exists():
                self._use_shards()
        if self.pending:
            self._use_catalog(blueprint := Blueprint(self.checkpoint, self._recipe))
            self._model, self._config = blueprint.model, blueprint.config
            blueprint.drop_model()
            self._stored_names = {id(a): n for n, a in mlxlm.parameters(self._model).items()}
        else:
            self._use_catalog(self.checkpoint.catalog)
            self._model, self._config, self._stored_names = self.checkpoint.lazy_model()
        self.options = options.tuned(load_tuning(self.key))
        named = (options.adapters or {}).items()
        self.adapters = [AdapterFile.open(*each, self._model, self._config) for each in named]
        if self.follows:
            self.adapters = [replace(adapter, trunk={}) for adapter in self.adapters]
        self.paged_embedding: Table | None = None  # Settled by `ledger`.
        self.bias_obstacle: str | None = None  # Likewise: why its routers can't be biased.

    @property
    def name(self) -> str:
        return self.original.source.short_name

    @property
    def folder(self) -> Path:
        """Of the config and the other small files of what will be paged."""
        return self.checkpoint.source.folder

    @property
    def key(self) -> str:
        """Names this model at this size on this backend, for what `mep tune` saves."""
        name = model_key(self.original.source, self.original.catalog or self.whole_catalog)
        return f"{name}-{self.whole_catalog.expert_bytes}-{backends.choose('mlx').name}"

    @cached_property
    def system(self) -> systems.System:
        return systems.this_system(backends.choose(self.options.kernels, self.options.threads))

    @cached_property
    def tokenizer(self) -> Any:
        """The original's: shards that mep made itself would keep an old chat template."""
        return mlxlm.load_tokenizer(self.original.source, self._config, self._trust)

    @cached_property
    def draft(self) -> Source | None:
        source = open_source(self.options.draft_model) if self.options.draft_model else None
        if source and source.sharded:
            raise UsageError(
                f"The draft model {source.name} is sharded, and a draft model is never paged. "
                "Name the checkpoint that it was made from."
            )
        return source

    def profiles(self) -> Profiles:
        return Profiles(self.original.source, self.original.catalog or self.whole_catalog)

    def store(self, throttle: Throttle | None = None) -> Store:
        disk, bypass = self.options.disk_budget_bytes, self.options.setting("bypass_cache")
        return Store(self.checkpoint.source, self.catalog, disk, bypass, throttle)

    def ledger(self, hypothetical: Options | None = None) -> Ledger:
        """A new one for this load, or for a forecast with other options."""
        costs, table, in_use, other_weights = self._measured
        options, trunk = hypothetical or self.options, self.catalog.trunk_bytes + other_weights
        parts = (
            self.system,
            in_use,
            trunk,
            self.checkpoint.split_peak if self.pending else 0,
            bool(hypothetical),
        )
        ledger = Ledger(self.catalog, costs, options, *parts)
        if self.adapters:
            ledger.with_charge("adapters", max(adapter.nbytes for adapter in self.adapters))
        plan = ledger.plan
        # A table on disk needs each token's id on the host. That costs a model that pages little,
        # and buys it slots. One that fits would only lose the step that it builds ahead.
        room = ledger.room(plan.conversation(plan.context))
        if table is None or plan.budget is None or room >= self.catalog.expert_bytes:
            return ledger
        if not hypothetical:
            self.paged_embedding = table
        return ledger.with_charge("trunk", trunk - table.nbytes)

    @cached_property
    def _measured(self) -> tuple[Costs, Table | None, int, int]:
        """The costs, a table that could stay on disk, the process's size, and the bytes of weights
        beside the trunk: a draft model's, or a follower's routers."""
        backend, model = self.system.backend, self._model
        figures = shape.measure(model, self._config, self.options.kv_bits, self.options.context)
        self.bias_obstacle = bias.obstacle(model, self.whole_catalog, figures.top_k)
        if self.bias_obstacle and self.options.router_bias_strength:
            raise UsageError(
                f"The router of {self._config['model_type']} models can't be biased: "
                f"{self.bias_obstacle}. Leave out --router-bias."
            )
        if self.adapters:
            figures = replace(figures, itemsize=4)  # Their products are float32.
        weights, draft_token_bytes = _draft_costs(self.draft) if self.draft else (0, 0)
        if self.follows:
            figures = replace(figures, cache=(), heads=0, vocabulary=0, dense_width=0)
            routers = filter(None, find_routers(model, self.catalog))
            table, weights = (
                None,
                sum(a.nbytes for r in routers for a in mlxlm.parameters(r).values()),
            )
        else:
            self.tokenizer  # noqa: B018  It is loaded on first use, and must be measured.
            table = find_table(model, self._stored_names)
        del self._model, model
        layouts = dict.fromkeys(x for layer in self.catalog.layers for x in layer.layouts if x)
        backend.warm_up()
        self.system.return_freed_memory()
        downloads = self.checkpoint.is_remote and not self.pending
        costs = Costs(figures, backend, tuple(layouts), draft_token_bytes, downloads)
        return costs, table, self.system.footprint(), weights

    def download_bytes(self) -> int:
        source = self.checkpoint.source
        if self.pending:
            return sum(source.size(f) for f in self.checkpoint.files if not source.local(f))
        store = self.store()
        experts = within_budget(store, by_popularity(store, None))
        return store.missing(self.catalog.trunk_blocks + experts)

    def prepare(self) -> None:
        """Shard it, if it can't be paged as it lies."""
        if self.pending:
            nbytes = self.whole_catalog.trunk_bytes + self.whole_catalog.expert_bytes
            self._check_whole_download(nbytes)
            source, size = self.original.source, report.size(nbytes)
            report.warn(f"Sharding {source.name} once, into {size} in {self.pending.parent}.")
            split(self.checkpoint, self.pending, self._recipe, wait=True)
            self._use_shards()
            self._use_catalog(self.checkpoint.catalog)
            self.system.return_freed_memory()

    def _check_whole_download(self, shard_bytes: int) -> None:
        """Some options promise a partial download, and sharding needs all of it."""
        if not (download := self.download_bytes()):
            return
        why = f"{self.name} must be downloaded whole and sharded"
        limit, needed = self.options.disk_budget_bytes, download + shard_bytes
        if limit is not None and needed > limit:
            raise UsageError(
                f"{why}, which takes {spell_up(needed)} of disk. Raise --disk-budget or leave it "
                "out, or name a quantised MLX version, which is fetched expert by expert."
            )
        if self.options.on_demand:
            report.warn(f"{why}, so nothing is left to fetch on demand.")

    def _use_catalog(self, whole: Catalog | None) -> None:
        assert whole
        self.whole_catalog = whole
        self.catalog = share_of(whole, self.ring.rank, self.ring.size) if self.ring else whole

    def _use_shards(self) -> None:
        assert self.pending
        self.checkpoint = Checkpoint(self.pending, None, self._trust, self._context)
        self.pending = None


def identity_of(checkpoint: Checkpoint) -> str:
    """Of what it computes. A cache may be reused only under the identity that made it."""
    return checkpoint.as_read(_files_identity(checkpoint))


def _files_identity(checkpoint: Checkpoint) -> str:
    """Of the weights, the config and the repository's own code."""
    if not (file := checkpoint.config.get("model_file")):
        return checkpoint.identity
    code = (checkpoint.source.folder / file).read_bytes()
    return fingerprint([checkpoint.identity, checksum([code])])


def find_routers(model: nn.Module, catalog: Catalog) -> list[nn.Module | None]:
    paths = (find_router(model, layer.path, layer.num_experts) for layer in catalog.layers)
    return [module_at(model, path) if path else None for path in paths]


def _draft_costs(source: Source) -> tuple[int, int]:
    """Its weights with a tenth for its passes, and a token of its cache even if that is float32."""
    config = mlxlm.text_of(mlxlm.load_config(source))
    try:
        heads = config["num_attention_heads"]
        width = config.get("head_dim") or config["hidden_size"] // heads
        items = 2 * config["num_hidden_layers"] * config.get("num_key_value_heads", heads) * width
    except KeyError as error:
        raise UsageError(f"The draft model's config lacks {error}. Use another.") from error
    return int(1.1 * sum(map(source.size, source.weight_files()))), 4 * items
