"""Timing a reply as a Session computes it, and as resident mlx-lm does where that fits."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.formats.arrays import filled
from shard_tools.sources.checkpoint import Checkpoint, stacked
from shard_tools.sources.trunk import read_trunk

from ..chat.formats.base import State
from ..chat.prompt import Prompt
from ..chat.request import Request
from ..engine.engine import Engine
from ..engine.sequence import Sequence
from ..errors import UsageError
from ..model.spec import ModelSpec, Name
from ..options import Options
from ..placement import curve
from ..placement.classifier import GENERAL, examples
from ..placement.simulation import Trace
from ..storage.fetched import FetchedStore
from ..storage.store import Store, Throttle
from . import disk
from .replay import STAND_IN, LookaheadStandIn, Replay
from .shapes import built_in

WARMING = 600  # Tokens of the prompt, on which kernels are compiled.
TURN = 16  # Tokens between two pauses.
SETTLING = 2  # Tokens after a pause that are not timed: the loop runs a step ahead, for free there.


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 128
    tokens: int = 64
    warm_up: int = 32
    trace: Trace | None = None
    read_rate: float | None = None
    read_latency: float = 0.0
    pause: Callable[[], object] | None = None  # Lets others take their turn, off the clock.

    @property
    def generated(self) -> int:
        """One is not timed at the end, where no further step is built ahead."""
        return 1 + self.warm_up + self.tokens + 1

    @property
    def length(self) -> int:
        return self.prompt_tokens + max(self.generated, 6) + 2


@dataclass(frozen=True)
class Timing:
    first_token: float  # Seconds from the start of the prompt.
    token: float  # The mean, after the warm-up.


class Stopwatch:
    """Times a reply from now on. `mark` is called with the name of each stage as it ends."""

    def __init__(self, work: Workload, mark: Callable[[str], object] = str):
        self._work, self._mark, self._steps = work, mark, list[float]()
        self._stages = {0: ["prefill"]}
        self._stages.setdefault(work.warm_up, []).append("warm-up")
        self._stages[work.warm_up + work.tokens] = ["end"]
        self._last = time.perf_counter()

    def token(self) -> None:
        work, number = self._work, len(self._steps)
        self._steps.append(time.perf_counter() - self._last)
        for stage in self._stages.get(number, ()):
            self._mark(stage)
        timed = number - work.warm_up
        if work.pause and 0 <= timed <= work.tokens and timed % TURN == 0:
            work.pause()
        self._last = time.perf_counter()

    def timing(self) -> Timing:
        work = self._work
        counted = self._steps[1 + work.warm_up :][: work.tokens]
        if work.pause and work.tokens > SETTLING:
            counted = [step for i, step in enumerate(counted) if i % TURN >= SETTLING]
        return Timing(self._steps[0], fmean(counted))


def generate(model: nn.Module, prompt: list[int], work: Workload) -> Timing:
    """Under mlx-lm's own loop."""
    from mlx_lm.generate import generate_step

    watch = Stopwatch(work)
    for _ in generate_step(mx.array(prompt), model, max_tokens=work.generated):
        watch.token()
    return watch.timing()


class _Timed(Sequence):
    """A reply that no end token stops."""

    def __init__(self, prompt: list[int], work: Workload, mark: Callable[[str], object]):
        request = Request(max_tokens=work.generated, cache_salt=secrets.token_hex())
        super().__init__(Prompt(prompt, GENERAL, state=State.PLAIN), request, lambda _: None)
        self.watch = Stopwatch(work, mark)

    def append(self, token: int) -> None:
        self.end_tokens = ()
        super().append(token)
        self.watch.token()


def warm(
    run: Callable[[list[int], Workload], Timing], bench: "Bench", replay: Replay | None
) -> None:
    """A GPU compiles its kernels on first use, which no figure should include."""
    if bench.backend.compiles_kernels:
        run(bench.prompt[:WARMING], Workload(tokens=2, warm_up=2))
    if replay:
        replay.seek(0)


def load_resident(checkpoint: Checkpoint) -> nn.Module:
    """The model as mlx-lm holds it, from either form."""
    catalog = checkpoint.catalog
    if not checkpoint.manifest or not catalog:
        checkpoint.source.download(checkpoint.files)
        weights = mlxlm.load_weights(checkpoint.source, checkpoint.files)
    else:
        store = Store(checkpoint.source, catalog)
        weights = read_trunk(catalog, store.read_block)
        for index, layer in enumerate(catalog.layers):
            sizes = [spec.nbytes for spec in layer.layout.tensors]
            stacks = [np.empty((layer.num_experts, size), np.uint8) for size in sizes]
            for expert in range(layer.num_experts):
                store.read_expert(index, expert, [stack[expert].data for stack in stacks])
            for spec, stack in zip(stacked([layer]), stacks):
                weights[spec.name] = filled(spec, stack.data.cast("B"))
        store.close()
    model, _ = checkpoint.build(weights)
    mx.eval(model.parameters())
    return model


class Bench:
    def __init__(self, name: Name, options: Options, work: Workload):
        shape = built_in(str(name))
        context = max(options.context or 0, work.length)
        # Drafts would flatter random weights, which repeat themselves.
        drafts = options.speculation or ("auto" if options.draft_model else "off")
        options = replace(options, context=context, learn=False, speculation=drafts)
        self.spec = ModelSpec(shape or name, options)
        self.work = work
        self.routing = "a replayed trace" if work.trace else "the model's own"
        self._synthetic = shape is not None and work.trace is None
        # No limit until the timed run: the warm-up needn't wait.
        self._throttle = Throttle(math.inf) if work.read_rate else None
        self.engine = Engine(self.spec, self._throttle)
        self.runtime = self.engine.runtime
        self.catalog, self.backend = self.spec.catalog, self.runtime.backend
        self.top_k = self.runtime.plan.shape.top_k
        if self._synthetic:
            self.routing = "synthetic, with real routing's LRU miss curve"
            self.work = replace(
                work, trace=curve.synthetic(*self.catalog.shape, self.top_k, work.length)
            )
        if self.work.trace and self.work.trace.tokens < work.length:
            raise UsageError(
                f"The trace has {self.work.trace.tokens} tokens and this run needs {work.length}. "
                "Ask for fewer, or give more traces."
            )
        text = "\n".join(examples("knowledge")[:8])
        ids = self.spec.tokenizer.encode(text)
        self.prompt = (ids * (work.prompt_tokens // len(ids) + 1))[: work.prompt_tokens]
        self.replay = self.new_replay()
        if self.replay:
            self.runtime.observe(LookaheadStandIn(self.replay, self.runtime))
            self.runtime.observe(self.replay)

    def new_replay(self) -> Replay | None:
        shape = (*self.catalog.shape, self.top_k)
        return Replay(self.work.trace, shape) if self.work.trace else None

    def replayed(self, model: nn.Module) -> Replay | None:
        """Make a model that mep doesn't run follow the same trace."""
        if replay := self.new_replay():
            replay.wrap(model, [layer.path for layer in self.catalog.layers])
        return replay

    @property
    def files(self) -> list[Path]:
        """Where this model's experts are read from."""
        fetched = FetchedStore().files() if self.spec.checkpoint.is_remote else []
        return self.spec.checkpoint.local_files() + fetched

    def reply(
        self, prompt: list[int], work: Workload, mark: Callable[[str], object] = str
    ) -> Timing:
        self.engine.add(sequence := _Timed(prompt, work, mark))
        sequence.future.result()
        return sequence.watch.timing()

    def under_mlx_lm(self, model: nn.Module) -> Timing:
        """For a model that mep doesn't run, with the same kernels."""
        run = partial(self.backend.run, generate, model)
        warm(run, self, self.replayed(model))
        return run(self.prompt, self.work)

    def paged(self) -> dict[str, Any]:
        """From empty slots."""
        work, runtime = self.work, self.runtime
        warm(self.reply, self, self.replay)
        if self._throttle and work.read_rate:
            self._throttle.rate, self._throttle.latency = work.read_rate, work.read_latency
        self.engine.run(runtime.start_cold)
        # Reads that bypass the cache are still served by pages that it holds already.
        bypassed = self.spec.options.setting("bypass_cache") and disk.evict(self.files)
        marks = {}

        def mark(stage: str) -> None:
            marks[stage] = vars(runtime.stats()) | runtime.seconds()

        mark("start")
        timing = self.reply(self.prompt, work, mark)
        each = {k: (v - marks["warm-up"][k]) / work.tokens for k, v in marks["end"].items()}
        expert = self.catalog.expert_bytes / sum(1 for _ in self.catalog.experts())
        prefill_read = marks["prefill"]["bytes_read"] - marks["start"]["bytes_read"]
        # Reads behind gates also go on while the next step is built, and nobody waits for those.
        reads = min(each["reads"], each["layers"] - each["routers"])
        return {
            "hardware": self.backend.describe(),
            "kernels": self.backend.kernels,
            "paging": runtime.paging.value,
            "routing": self.routing,
            "lookahead": STAND_IN if self.replay else "the next layer's router",
            "page_cache_bypassed": bypassed,
            "resident_fraction": runtime.stats().resident_fraction,
            "decode_tps": 1 / timing.token,
            "prefill_tps": work.prompt_tokens / timing.first_token,
            "first_token_seconds": timing.first_token,
            "peak_memory_bytes": marks["end"]["peak_memory_bytes"],
            "miss_rate": each["misses"] / max(1, each["hits"] + each["misses"]),
            "misses_per_token": each["misses"],
            "foreseen_per_token": each["foreseen"],
            "bytes_read_per_token": each["bytes_read"],
            "missed_bytes_per_token": each["misses"] * expert,
            "prefill_bytes_read": prefill_read,
            # Each expert once, at most.
            "prefill_missed_bytes": min(prefill_read, self.catalog.expert_bytes),
            "token_seconds": timing.token,
            "prefill_seconds": timing.first_token,
            "breakdown_seconds": {
                "compute": timing.token - each["layers"],
                "router_wait": each["routers"],
                "read_wait": reads,
                "bookkeeping": each["layers"] - each["routers"] - reads,
            },
        }

    def close(self) -> None:
        self.engine.close()

    def resident(self) -> Timing | None:
        """With the same kernels. None if mlx-lm can't run it here. Call after `close`."""
        backend, system, layers = self.backend, self.spec.system, self.catalog.layers
        unusable = any(backend.widens(layer.layout) for layer in layers)
        mixed = any(len(set(layer.layouts)) > 1 for layer in layers)
        size = self.catalog.trunk_bytes + self.catalog.expert_bytes
        if unusable or mixed or 1.15 * size > system.auto_budget() - system.footprint():
            return None
        return self.under_mlx_lm(load_resident(self.spec.checkpoint))


def compare(result: dict[str, Any], resident: Timing | None, rate: float) -> dict[str, Any]:
    """The limit is the larger of the resident time and the missed bytes over the disk's rate."""
    reads = result["missed_bytes_per_token"] / rate, result["prefill_missed_bytes"] / rate
    token, prefill = (resident.token, resident.first_token) if resident else (0.0, 0.0)
    limits = max(token, reads[0]), max(prefill, reads[1])
    return {
        "read_rate": rate,
        "resident_decode_tps": resident and 1 / resident.token,
        "speed_against_resident": resident and resident.token / result["token_seconds"],
        "time_against_limit": result["token_seconds"] / limits[0] if limits[0] else None,
        "prefill_against_limit": result["prefill_seconds"] / limits[1] if limits[1] else None,
    }


def bench(
    name: Name, options: Options, work: Workload, with_resident: bool = True
) -> dict[str, Any]:
    run = Bench(name, options, work)
    try:
        result = run.paged()
    finally:
        run.close()
    rate = work.read_rate or disk.read_rate(run.files)
    return result | compare(result, run.resident() if with_resident else None, rate)
