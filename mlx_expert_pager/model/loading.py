"""Loading a model: the trunk is read, and the experts never are."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from huggingface_hub import constants

from shard_tools import mlxlm, report
from shard_tools.errors import ShardError
from shard_tools.files import saving
from shard_tools.formats.catalog import Catalog
from shard_tools.recipe import require_maskable
from shard_tools.routers import MaskedScorer, module_at, replace_module
from shard_tools.sources.trunk import read_trunk

from ..memory.ledger import Ledger
from ..options import Options
from ..paging.bias import RouterBias
from ..storage.download import Downloader, by_popularity, pull
from ..storage.store import Store, Throttle
from .adapters import Adapters
from .embedding import PagedEmbedding
from .finalizer import close_with
from .forward import attach
from .ranks import follower, leader
from .runtime import Runtime
from .spec import ModelSpec, find_routers


def open_model(
    spec: ModelSpec, caller_owns_cache: bool = False, throttle: Throttle | None = None
) -> nn.Module:
    """If the caller owns the KV cache, one of the whole context is reserved from the start.

    On a rank other than 0 it serves rank 0 until that has finished, and then raises SystemExit.
    """
    if not (ring := spec.ring):
        return _open(spec, _prepare(spec), caller_owns_cache, throttle)[0]
    ring.claim()
    with ring.ending_on_error():
        ledger = _prepare(spec)
        if spec.follows:
            follower.answer_greeting(ring, spec, ledger.plan.chunk)
            model, routers = _open(spec, ledger, False, throttle)
            follower.Follower(ring, spec, model, routers).serve()
        if (chunk := leader.greet(ring, spec)) < ledger.plan.chunk:
            spec.options = replace(spec.options, prefill_chunk=chunk)
            ledger = spec.ledger()
        model, routers = _open(spec, ledger, caller_owns_cache, throttle)
        leader.lead(ring, spec, model, routers)
        return model


def _prepare(spec: ModelSpec) -> Ledger:
    ledger = spec.ledger()
    ledger.require_fit()
    plan, backend = ledger.plan, spec.system.backend
    unused = ledger.room(plan.conversation(plan.context)) - plan.catalog.expert_bytes
    if plan.budget is not None and unused < backend.compiler_bytes:
        backend.compile_first(plan.shape.products, plan.budget, spec.system.footprint())
    spec.prepare()
    return ledger


def _open(
    spec: ModelSpec, ledger: Ledger, caller_owns_cache: bool, throttle: Throttle | None
) -> tuple[nn.Module, list[nn.Module | None]]:
    """The model, and each MoE layer's router."""
    if not spec.follows:
        _warn_of_changes(spec)
    if caller_owns_cache:
        ledger.hold_kv(ledger.plan.kv(ledger.plan.context))
    store, catalog = spec.store(throttle), spec.catalog
    try:
        model, config = _read_model(spec, store, ledger)
        _mask_absent(model, config, spec.whole_catalog)
        bias = RouterBias(
            model, catalog, spec.options.router_bias_strength, ledger.plan.shape.top_k
        )
        modules = [module_at(model, layer.path) for layer in catalog.layers]
        routers = find_routers(model, catalog)
        # Each layer that is built splits MLX's random key lazily, and the key keeps that graph.
        mx.eval(mx.random.state)
        spec.system.return_freed_memory()
        runtime = Runtime(ledger, spec.system, store, spec.profiles(), modules, routers, bias)
    except BaseException:
        store.close()
        raise
    close_with(model, runtime.close)
    for index, (layer, module) in enumerate(zip(catalog.layers, modules)):
        block = module_at(model, layer.path.rpartition(".")[0])
        replace_module(model, layer.path, runtime.paged_module(module, index, block))
    attach(model, runtime)
    model._mep_adapters = Adapters(model, runtime, spec.adapters)
    _start_background(runtime, store, spec.options)
    return model, routers


def _warn_of_changes(spec: ModelSpec) -> None:
    if spec.catalog.lossy:
        report.warn(f"This build is lossy: {'; '.join(spec.catalog.lossy)}.")
    if changed := spec.original.changed_companions():
        report.warn(f"Changed or removed since the model was sharded: {', '.join(changed)}.")
    if spec.options.kv_bits:
        report.warn(f"The KV cache is quantised to {spec.options.kv_bits} bits, which is lossy.")
    if spec.options.router_bias_strength:
        report.warn("The router prefers experts that are in memory, which is lossy.")


def _read_model(spec: ModelSpec, store: Store, ledger: Ledger) -> tuple[nn.Module, dict[str, Any]]:
    catalog, table = spec.catalog, spec.paged_embedding
    store.check_disk_budget()
    if spec.follows:
        return spec.checkpoint.build()  # Of placeholders, which it never computes with.
    if needed := store.missing(catalog.trunk_blocks):
        report.warn(f"Downloading the trunk of {store.name}: {report.size(needed)}.")
        with saving("What is fetched"):  # If it can't be, the trunk is fetched as it is read.
            pull(store, catalog.trunk_blocks, "Downloading the trunk", trunk=True)
    if table and store.missing(catalog.trunk_blocks):
        ledger.charge("trunk", ledger.statement()["trunk"] + table.nbytes)
        table = None
    weights = read_trunk(catalog, store.read_block, table.tensors.values() if table else ())
    model, config = spec.checkpoint.build(weights)
    store.start_counting()
    # What is paged has placeholders for weights, which take no memory as long as they stay lazy.
    experts = [module for _, module in mlxlm.expert_modules(model)]
    paged = [part for module in experts for part in mlxlm.projections(module).values()]
    if table:
        paged.append(embedding := module_at(model, table.path))
        replace_module(model, table.path, PagedEmbedding(embedding, table, store))
    mlxlm.evaluate(model, but=paged)
    return model, config


def _mask_absent(model: nn.Module, config: dict[str, Any], catalog: Catalog) -> None:
    for layer in catalog.layers:
        if not all(layer.layouts):
            path = require_maskable(model, config, layer)
            masked = MaskedScorer(module_at(model, path), [bool(x) for x in layer.layouts])
            replace_module(model, path, masked)


def _start_background(runtime: Runtime, store: Store, options: Options) -> None:
    counts, paging = runtime.learner.profile, runtime.stats().resident_fraction < 1
    if paging and options.policy != "lru" and options.learn and not counts.tokens:
        report.inform(
            "This model is new here. It gets faster as it learns which experts you use, and "
            "`mep calibrate` gives it a head start."
        )
    runtime.expect(options.task)
    if not store.remote or options.on_demand or options.disk_budget or constants.HF_HUB_OFFLINE:
        return
    popularity = counts.popularity(options.task if options.task in counts.tokens else None)
    experts = by_popularity(store, popularity)
    if remaining := store.missing(experts):
        try:
            store.require_disk(remaining)
        except ShardError as error:
            return report.warn(f"Experts will be fetched on demand only. {error}")
        report.warn(
            f"The other {report.size(remaining)} of experts will arrive in the background. "
            "--on-demand fetches only those that are used."
        )
        runtime.download_in_background(Downloader(store, experts))
