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
from ..placement.policy import MAX_PREFETCH
from ..storage.download import Downloader
from ..storage.profiles import Profiles
from ..storage.traces import save_trace
from . import kvcache, machine
from .budget import Plan
from .governor import Governor
from .layer import PagedLayer
from .lookahead import Lookahead
from .pager import Pager

SAVE_TOKENS = 2048
IDLE_SECONDS = 0.05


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
        self._last_pass = 0.0
        self._warm = threading.Event()
        self._thread = threading.Thread(target=self._warm_up, name="mep-prefetch", daemon=True)
        self._thread.start()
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
            self._warm.set()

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

    def forward(self, call: Callable[[slice], mx.array], shape: tuple[int, ...], cache: Any) -> Any:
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
        if tokens == 1 or not cache:
            return self._pass(call, slice(0, tokens), batch)
        logits, done = [], 0
        while done < tokens:
            if done:
                mx.eval(kvcache.arrays(cache))
            count = plan.next_chunk(position + done, tokens - done, batch)
            logits.append(self._pass(call, slice(done, done + count), batch))
            done += count
        return logits[0] if len(logits) == 1 else mx.concatenate(logits, axis=1)

    def _pass(self, call: Callable[[slice], mx.array], span: slice, batch: int) -> mx.array:
        pager, tokens = self.pager, batch * (span.stop - span.start)
        with pager.lock:
            self.governor.check()
            began, waited, misses = (
                time.perf_counter(),
                pager.counters.read_seconds,
                pager.counters.misses,
            )
            try:
                pager.lazy = True
                logits = call(span)
            except BaseException:
                pager.policy.tick(0)
                raise
            finally:
                pager.lazy = False
                mx.async_eval(pager.outputs)
                self._last_pass = time.perf_counter()
            if tokens == 1:
                waited, misses = (
                    pager.counters.read_seconds - waited,
                    pager.counters.misses - misses,
                )
                self.lookahead.record(self._last_pass - began, waited, misses)
            if self.routing is not None:
                for layer, ids in self._pending.items():
                    self.routing[layer].append(ids)
            if (uses := pager.policy.tick(tokens)) is not None and self.learning:
                self.profiles.learn(self.task, uses, tokens)
                if self.profiles.unsaved_tokens >= SAVE_TOKENS:
                    self.save_profile()
            self._prefetch(idle=False)
        return logits

    def _prefetch(self, idle: bool) -> bool:
        """One round; False once there is nothing left to do."""
        pager, lost = self.pager, self.governor.lost
        if not (idle or lost or pager.policy.task):
            return False
        pager.begin(cancellable=False)
        for pool in pager.pools:
            pager.harvest(pool)
        reading = sum(len(pool.reads) for pool in pager.pools)
        room = max(0, MAX_PREFETCH - reading)
        keys, lost[:room] = lost[:room], []
        keys = [key for key in keys if not pager.pool_of[key].table.full]
        if room and not keys:
            keys = pager.policy.wanted([pool.table for pool in pager.pools], room, idle)
        started = pager.prefetch(keys)
        pager.end()
        if lost:
            self._warm.set()
        return bool(started or reading or lost)

    def warm(self) -> None:
        """Prefetch now, and return when the slots hold what the policy wants."""
        with self.pager.lock:
            while self._prefetch(idle=True):
                time.sleep(0.001)

    def _warm_up(self) -> None:
        while self._warm.wait() and not self.closed:
            time.sleep(0.002)
            if time.perf_counter() - self._last_pass < IDLE_SECONDS:
                time.sleep(IDLE_SECONDS)  # Forward passes prefetch for themselves.
            elif self.pager.lock.acquire(timeout=IDLE_SECONDS):
                try:
                    if not self.closed and not self._prefetch(idle=True):
                        self._warm.clear()
                finally:
                    self.pager.lock.release()

    def close(self) -> None:
        """Frees the slots, the threads and the files, and saves the profile and the trace."""
        with self.pager.lock:
            if self.closed:
                return
            self.closed = True
            self._warm.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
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
        others = [value for name, value in kwargs.items() if name != "cache" and value is not None]
        if others or inputs.ndim != 2:  # Masks and embeddings can't be cut into chunks.
            return original.__call__(self, inputs, **kwargs)

        def chunk(span: slice) -> mx.array:
            whole = span.stop - span.start == inputs.shape[1]
            return original.__call__(self, inputs if whole else inputs[:, span], **kwargs)

        return runtime.forward(chunk, inputs.shape, kwargs.get("cache"))

    members: dict[str, Any] = {"__call__": call, "__module__": original.__module__}
    if quantized := runtime.plan.shape.quantized:
        members["make_cache"] = lambda self: kvcache.quantize(
            original.make_cache(self) if hasattr(original, "make_cache") else kvcache.plain(self),
            quantized,
        )
    object.__setattr__(model, "__class__", type(original.__name__, (original,), members))
    model._mep = runtime
