"""A loaded model's moving parts, and what happens around each forward pass."""

import functools
import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import report

from ..errors import ContextError, PagerError
from ..storage.download import Downloader
from ..storage.profiles import Profiles
from ..storage.traces import save_trace
from . import kvcache, machine
from .budget import Plan
from .governor import Governor
from .layer import PagedLayer
from .lookahead import Lookahead
from .pager import Pager
from .prefetcher import Prefetcher

SAVE_TOKENS = 2048


@dataclass(frozen=True)
class Stats:
    """Counters since the load. Hits and misses count the router's demands only."""

    hits: int
    misses: int
    prefetched: int
    foreseen: int
    bytes_read: int
    bytes_fetched: int
    resident_fraction: float
    peak_memory_bytes: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Runtime:
    """It never refers to the model, so that dropping the model can close it."""

    def __init__(
        self,
        plan: Plan,
        pager: Pager,
        layers: list[PagedLayer],
        lookahead: Lookahead,
        profiles: Profiles,
        governor: Governor,
    ):
        self.plan, self.pager, self.layers, self.lookahead = plan, pager, layers, lookahead
        self.profiles, self.governor = profiles, governor
        self.downloader: Downloader | None = None
        self.limits: machine.Limits | None = None
        self.task, self.learning = "general", plan.options.learn
        self.closed = False
        self.next_plan: Plan | None = None
        self.routing: list[list[np.ndarray]] | None = None
        self._pending: dict[int, np.ndarray] = {}
        self.prefetcher = Prefetcher(pager, governor)
        pager.policy.set_profiles(profiles.rates())
        if plan.options.trace:
            self.record_routing()

    def stats(self) -> Stats:
        c, store = self.pager.counters, self.pager.store
        return Stats(
            *(c.hits, c.misses, c.prefetched, c.foreseen, store.bytes_read, store.bytes_fetched),
            self.plan.fraction(self.governor.slots),
            machine.peak_footprint(),
        )

    def expect(self, task: str | None, fixed: bool = False) -> None:
        """What comes next is of this task: learn under its name, and prefetch its experts."""
        with self.pager.lock:
            self.task = task or "general"
            self.pager.policy.expect(task, fixed)
        if self.pager.policy.task:
            self.prefetcher.wake()

    def set_aside(self, nbytes: int) -> None:
        """Keep so much from the slots, for the KV cache and whatever else the caller holds."""
        with self.pager.lock:
            self.governor.reserve(nbytes)

    def adopt_plan(self) -> None:
        """Move to `next_plan`, which any thread may set."""
        with self.pager.lock:
            plan, self.next_plan = self.next_plan, None
            if plan:
                self.plan = self.governor.plan = plan
                self.governor.check(now=True)
                self.hold_to_plan()

    def hold_to_plan(self) -> None:
        if self.limits:
            self.limits.restore()
        if (budget := self.plan.budget) is not None:
            plan = self.plan
            own = plan.trunk + plan.slot_bytes(self.governor.slots)
            arrays = budget - plan.base - plan.buffers - plan.workspace // 2
            self.limits = machine.Limits(arrays - own, plan.mlx_cache)

    def whereabouts(self) -> np.ndarray:
        """For each layer and expert: 0 hot, 1 resident, 2 on disk, 3 remote, 4 left out.

        Hot experts are the resident ones that the task at hand uses more than most.
        """
        pager, shape = self.pager, self.plan.catalog.shape
        with pager.lock:
            rates = self.profiles.rates().get(pager.policy.task or "", np.zeros(shape))
            hot, states = (rates > rates.mean()).ravel(), np.full(rates.size, 4)
            for key, pool in pager.pool_of.items():
                resident = key in pool.table.slot_of
                states[key] = 1 - hot[key] if resident else 3 - pager.is_local(key)
        return states.reshape(shape)

    def record_routing(self) -> None:
        self.routing, self.pager.observed = [[] for _ in self.layers], True
        for layer in self.layers:
            layer.watch = self._pending.__setitem__

    def save_profile(self) -> None:
        self.profiles.save()
        with self.pager.lock:
            self.pager.policy.set_profiles(self.profiles.rates())

    def forward(
        self,
        call: Callable[[slice], mx.array],
        shape: tuple[int, ...],
        cache: Any,
        divisible: bool,
    ) -> mx.array:
        """Run `call` over the tokens, in as many chunks as the workspace needs."""
        if self.closed:
            raise PagerError("This model has been closed. Load it again.")
        if self.next_plan:
            self.adopt_plan()
        plan, (batch, tokens) = self.plan, shape[:2]
        position = kvcache.position(cache) if cache else 0
        if plan.budget is not None and batch * (position + tokens) > plan.context:
            raise ContextError(
                f"{batch * (position + tokens)} tokens don't fit the context of {plan.context} "
                "that the budget reserves. Load with a larger `context`, or send less."
            )
        if not divisible and plan.budget and plan.next_chunk(position, tokens, batch) < tokens:
            raise ContextError(
                f"{tokens} tokens with a mask of their own can't be cut into chunks, and don't "
                "fit the budget at once. Pass fewer at a time."
            )
        if tokens == 1 or not divisible:
            return self._pass(call, slice(0, tokens), batch)
        logits, done = [], 0
        while done < tokens:
            if done:
                mx.eval(kvcache.arrays(cache))
            count = plan.next_chunk(position + done, tokens - done, batch)
            logits.append(self._pass(call, slice(done, done + count), batch))
            kvcache.compact(cache or [])
            done += count
        return logits[0] if len(logits) == 1 else mx.concatenate(logits, axis=1)

    def _pass(self, call: Callable[[slice], mx.array], span: slice, batch: int) -> mx.array:
        pager, tokens = self.pager, batch * (span.stop - span.start)
        with pager.lock:
            self.governor.check()
            counters, began = pager.counters, time.perf_counter()
            waited, misses = counters.read_seconds, counters.misses
            try:
                pager.lazy = True
                logits = self.plan.kernels.run(call, span)
            except BaseException:
                pager.policy.tick(0)
                raise
            finally:
                pager.lazy = False
                mx.async_eval(pager.outputs)
            if tokens == 1:
                waited, misses = counters.read_seconds - waited, counters.misses - misses
                self.lookahead.record(time.perf_counter() - began, waited, misses)
            if self.routing is not None:
                for layer, ids in self._pending.items():
                    self.routing[layer].append(ids)
            if (uses := pager.policy.tick(tokens)) is not None and self.learning:
                self.profiles.learn(self.task, uses, tokens)
                if self.profiles.unsaved_tokens >= SAVE_TOKENS:
                    self.save_profile()
            self.prefetcher.after_pass()
        return logits

    def close_soon(self) -> None:
        """For the garbage collector, which may run on a thread that closing has to wait for."""
        if threading.current_thread().name.startswith("mep-"):
            threading.Thread(target=self.close).start()
        else:
            self.close()

    def close(self) -> None:
        """Frees the slots, the threads and the files, and saves the profile and the trace."""
        with self.pager.lock:
            if self.closed:
                return
            self.closed = True
        self.prefetcher.close()
        if self.downloader:
            self.downloader.close()
        self.pager.close()
        self.pager.store.close()
        if self.limits:
            self.limits.restore()
        self.profiles.save()
        if (path := self.plan.options.trace) and self.routing and all(self.routing):
            experts = np.stack([np.concatenate(layer) for layer in self.routing])
            save_trace(Path(path).expanduser(), experts, self.pager.experts)
            report.inform(f"Wrote the routing of {experts.shape[1]} tokens to {path}.")


def attach(model: nn.Module, runtime: Runtime) -> None:
    """Send the model's calls through `runtime.forward`. It stays an instance of its own class."""
    original = type(model)
    parameters = list(inspect.signature(original.__call__).parameters)[2:]

    @functools.wraps(original.__call__)
    def call(self: nn.Module, inputs: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        kwargs.update(zip(parameters, args))
        embeddings, cache = kwargs.get("input_embeddings"), kwargs.get("cache")
        shape = inputs.shape if embeddings is None else embeddings.shape
        others = {name for name, value in kwargs.items() if value is not None}
        divisible = others <= {"cache", "input_embeddings"}
        if (
            cache is None
            and divisible
            and runtime.plan.next_chunk(0, shape[1], shape[0]) < shape[1]
        ):
            cache = kwargs["cache"] = kvcache.make(self)

        def chunk(span: slice) -> mx.array:
            if span.stop - span.start == shape[1]:
                return original.__call__(self, inputs, **kwargs)
            cut = {} if embeddings is None else {"input_embeddings": embeddings[:, span]}
            return original.__call__(
                self, inputs if inputs is None else inputs[:, span], **kwargs | cut
            )

        return runtime.forward(chunk, shape, cache, divisible)

    members: dict[str, Any] = {"__call__": call, "__module__": original.__module__}
    if quantized := runtime.plan.shape.quantized:
        members["make_cache"] = lambda self: kvcache.quantize(
            original.make_cache(self) if hasattr(original, "make_cache") else kvcache.plain(self),
            quantized,
        )
    object.__setattr__(model, "__class__", type(original.__name__, (original,), members))
    model._mep = runtime
