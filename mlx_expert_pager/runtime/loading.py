"""Loading a model: the trunk is read, and the experts never are."""

import os
import weakref
from functools import partial
from typing import Any

import mlx.nn as nn
from huggingface_hub import constants

from shard_tools import mlxlm, report
from shard_tools.catalog import Catalog
from shard_tools.errors import ShardError
from shard_tools.files import require_disk
from shard_tools.recipe import require_maskable
from shard_tools.routers import MaskedScorer, find_router, module_at, replace_module
from shard_tools.trunk import read_trunk

from ..errors import UsageError, translated
from ..placement.policy import Lru, TaskPolicy
from ..storage.download import Downloader, by_popularity, pull
from ..storage.profiles import Profiles
from ..storage.store import Store
from . import machine
from .budget import Plan
from .governor import Governor
from .kernel import FastKernel
from .layer import PagedExperts, PagedLayer
from .lookahead import Lookahead
from .options import Options
from .pager import Pager, Pool
from .planning import Candidate
from .runtime import Runtime, Stats, attach


def load(
    source: str | os.PathLike[str],
    budget: str | int | None = "auto",
    resident: float | None = None,
    **options: Any,
) -> tuple[nn.Module, Any]:
    """A model and tokenizer that mlx-lm's `generate` and `stream_generate` accept.

    The caller owns the KV cache, so one of `context` tokens is reserved from the start, and a
    call that would pass it raises ContextError. Dropping the model frees everything.
    """
    options["kernels"] = options.get("kernels") or "mlx"  # Released as bit for bit with mlx-lm.
    checked = Options.of(budget=budget, resident=resident, **options)
    if checked.draft_model:
        raise UsageError("draft_model needs a Session, which owns the generation loop.")
    with translated():
        candidate = Candidate(source, checked)
        return open_model(candidate, caller_owns_cache=True), candidate.tokenizer


def stats(model: nn.Module) -> Stats:
    return runtime_of(model).stats()


def runtime_of(model: nn.Module) -> Runtime:
    runtime = getattr(model, "_mep", None)
    if not isinstance(runtime, Runtime):
        raise UsageError("This model does not page. Load it with mlx_expert_pager.load.")
    return runtime


def open_model(candidate: Candidate, caller_owns_cache: bool = False) -> nn.Module:
    plan = candidate.plan()
    plan.refuse_unless_it_fits()
    candidate.prepare()
    catalog, options = candidate.catalog, plan.options
    if catalog.lossy:
        report.note(f"This build is lossy: {'; '.join(catalog.lossy)}.")
    manifest, folder = candidate.checkpoint.manifest, candidate.checkpoint.source.folder
    if changed := manifest and manifest.changed_companions(folder):
        report.note(f"Changed or removed since the model was sharded: {', '.join(changed)}.")
    if options.kv_bits:
        report.note(f"The KV cache is quantised to {options.kv_bits} bits, which is lossy.")
    kv = plan.kv(plan.context) if caller_owns_cache else plan.conversation(0)
    store = candidate.store()
    try:
        store.check_disk_budget()
        if needed := store.missing(catalog.trunk_blocks):
            report.note(f"Downloading the trunk of {store.source.name}: {report.size(needed)}.")
            pull(store, catalog.trunk_blocks, "Downloading the trunk", trunk=True)
        model, config = candidate.checkpoint.build(read_trunk(catalog, store.read_block))
        store.start_counting()
        modules = [module for _, module in mlxlm.expert_modules(model)]
        mlxlm.evaluate(model, but=[p for m in modules for p in mlxlm.projections(m).values()])
        runtime = _install(model, config, store, plan, candidate.profiles(), kv)
    except BaseException:
        store.close()
        raise
    weakref.finalize(model, runtime.close_soon)
    machine.return_freed_memory()
    runtime.hold_to_plan()
    _start_background(runtime, options)
    return model


def _install(
    model: nn.Module, config: dict[str, Any], store: Store, plan: Plan, profiles: Profiles, kv: int
) -> Runtime:
    catalog, options = store.catalog, plan.options
    _mask_absent(model, config, catalog)
    paths = [find_router(model, layer.path, layer.num_experts) for layer in catalog.layers]
    pools = [Pool(g, plan.layouts[g.kind], n) for g, n in zip(plan.groups, plan.slots(kv))]
    policy = (Lru if options.policy == "lru" else TaskPolicy)(*catalog.shape)
    pager = Pager(store, pools, policy, options.setting("readers"))
    routers = [path and module_at(model, path) for path in paths]
    # Plain LRU is the baseline, so it guesses only when asked to.
    mode = (
        "off" if options.policy == "lru" and not options.lookahead else options.setting("lookahead")
    )
    lookahead = Lookahead(pager, routers, mode)
    layers = []
    for index, layer in enumerate(catalog.layers):
        original = module_at(model, layer.path)
        layers.append(PagedLayer(index, original, pager, lookahead))
        if plan.kernels.fast:
            layers[-1].kernel_class = partial(FastKernel, plan.kernels)
        replace_module(model, layer.path, PagedExperts(original, layers[-1]))
    runtime = Runtime(plan, pager, layers, lookahead, profiles, Governor(plan, pager, kv))
    attach(model, runtime)
    return runtime


def _mask_absent(model: nn.Module, config: dict[str, Any], catalog: Catalog) -> None:
    for layer in catalog.layers:
        if not all(layer.layouts):
            path = require_maskable(model, config, layer)
            masked = MaskedScorer(module_at(model, path), [bool(x) for x in layer.layouts])
            replace_module(model, path, masked)


def _start_background(runtime: Runtime, options: Options) -> None:
    store, counts = runtime.pager.store, runtime.profiles.counts
    paging = runtime.stats().resident_fraction < 1
    if paging and options.policy != "lru" and options.learn and not counts.tokens:
        report.inform(
            "This model has no profile yet, so it evicts by recent use alone, as plain LRU does, "
            "and learns as you go. `mep calibrate` makes one now."
        )
    runtime.expect(options.task, fixed=bool(options.task))
    if not store.hub or options.on_demand or options.disk_budget or constants.HF_HUB_OFFLINE:
        return
    popularity = counts.popularity(options.task if options.task in counts.tokens else None)
    experts = by_popularity(store, popularity)
    if remaining := store.missing(experts):
        try:
            require_disk(store.fetched.folder, remaining)
        except ShardError as error:
            return report.note(f"Experts will be fetched on demand only. {error}")
        report.note(
            f"The other {report.size(remaining)} of experts will arrive in the background. "
            "--on-demand fetches only those that are used."
        )
        runtime.downloader = Downloader(store, experts)
