"""A loaded model's parts, and the one way in to them."""

import threading
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..counters import Stats
from ..errors import PagerError, translated
from ..memory.governor import Governor
from ..memory.ledger import Ledger
from ..memory.limits import MlxLimits
from ..memory.plan import Plan
from ..memory.system import System
from ..paging import mode
from ..paging.bias import RouterBias
from ..paging.experts import Adapt
from ..paging.layer import PagedExperts, PagedLayers, Phase
from ..paging.lookahead import Lookahead
from ..paging.observer import Observer
from ..paging.pager import Pager, Place
from ..paging.shared import SharedExpert
from ..paging.trial import Trial, Trials
from ..placement.policy import new_policy
from ..storage.download import Downloader
from ..storage.profiles import Profiles
from ..storage.store import Store
from .housekeeper import Housekeeper
from .layerwise import Lender
from .learner import Learner
from .runner import Runner
from .tracer import Tracer

LARGE_EXPERT = 256 * 1024  # For smaller experts, submitting early costs more than it overlaps.
TINY_EXPERT = 96 * 1024  # Reading one is over sooner than a guess at it.
STALL_SECONDS = 10  # Of one read.


class Runtime:
    """Owns the lock that gives the Pager to one thread at a time, and the parts' lifetimes.

    Any thread may call it. It never refers to the model, so that dropping the model can close it.
    """

    def __init__(
        self,
        ledger: Ledger,
        system: System,
        store: Store,
        profiles: Profiles,
        modules: list[nn.Module],
        routers: list[Any],
        bias: RouterBias,
    ):
        self._ledger, self._system, self._store, self._bias = ledger, system, store, bias
        plan, self.backend = ledger.plan, system.backend
        self._lock = threading.RLock()
        self._policy = new_policy(plan.options.policy, *plan.catalog.shape, plan.shape.top_k)
        self.learner = Learner(self._policy, profiles, self._lock, plan.options.learn)
        self._limits = MlxLimits(ledger)
        self.paging = mode.choose(plan.options, self.backend)
        native = self.paging is not mode.Mode.PYTHON
        self._pager = Pager(plan, ledger.slots(), modules, store, self._policy, native)
        self._governor = Governor(ledger, self._pager, system)
        self.trials = trials = Trials()
        self._lookahead = Lookahead(self._pager, routers, _lookahead_mode(plan, store), trials)
        gating = Trial(
            trials, _gating_mode(plan, self.paging), lead=3, rest=512, steps=4, untimed=2
        )
        early = self.backend.submits_early and plan.costs.largest_expert >= LARGE_EXPERT
        self._layers = layers = PagedLayers(
            self._pager, self._lookahead, gating, self.backend, self._lock, early
        )
        self.runner = Runner(layers, self.learner, bias, plan.costs, self._lock, self._prepare)
        self.lender = Lender(ledger, self._pager, layers)
        self._closed = False
        self._downloader: Downloader | None = None
        self._tracer: Tracer | None = None
        if plan.options.trace:
            self._tracer = Tracer(Path(plan.options.trace).expanduser(), *plan.catalog.shape)
            self._layers.add_observer(self._tracer)
        self._housekeeper = Housekeeper(self._lock, self._idle_work, self.runner)
        self.apply_budget()

    def paged_module(self, original: nn.Module, layer: int, block: nn.Module) -> nn.Module:
        """In place of the `original` experts in an MoE `block`."""
        if self.backend.computes_during_gates and (shared := SharedExpert.of(block)):
            self._layers.shared[layer] = shared
        return PagedExperts(original, self._layers, layer)

    def download_in_background(self, downloader: Downloader) -> None:
        self._downloader = downloader

    # Forward passes, which `runner` runs.

    def _prepare(self, phase: Phase) -> None:
        if self._closed:
            raise PagerError("This model has been closed. Load it again.")
        self._governor.wake()
        self.apply_budget()
        self._limits.before_pass(prefill=phase is Phase.PREFILL)

    def rows(self, ids: mx.array, sizes: dict[str, int]) -> list[mx.array] | None:
        """The lazy bytes of an embedding's rows, if the pass that is running has gates."""
        return self._layers.rows(ids, sizes)

    @property
    def builds_ahead(self) -> bool:
        """Whether a decode step can be built before its token is known."""
        return self._layers.builds_ahead

    @property
    def phase(self) -> Phase | None:
        """Of the pass that is running."""
        return self._layers.phase

    def adapt_experts(self, layers: dict[int, Adapt]) -> None:
        """Until the next call, these change the output of each projection of their MoE layers."""
        self._layers.adapt(layers)

    def observe(self, observer: Observer) -> None:
        self._layers.add_observer(observer)

    def stop_observing(self, observer: Observer) -> None:
        self._layers.remove_observer(observer)

    def interrupt(self) -> None:
        """End a pass's wait for the hub, without taking the lock. Call `quiesce` afterwards."""
        self._store.cancel_fetches()

    def quiesce(self) -> None:
        with self._lock:
            self._pager.quiesce()

    # The budget.

    @property
    def plan(self) -> Plan:
        return self._ledger.plan

    @property
    def ledger(self) -> Ledger:
        """What is charged there takes effect at the next pass or `apply_budget`."""
        return self._ledger

    def charge(self, name: str, nbytes: int) -> None:
        """Slots have made room when this returns. Raises BudgetError if they can't."""
        self._ledger.charge(name, nbytes)
        self.apply_budget()

    def set_budget(self, budget: str | int) -> None:
        """It returns at once, and takes effect at the next pass or `apply_budget`."""
        self._ledger.set_budget(budget)

    def apply_budget(self) -> None:
        with self._lock:
            if self._governor.check():
                self._housekeeper.wake()
            self._limits.follow(self._pager.slots)

    def rest(self) -> None:
        """Give the slots back to the system, until the next pass or `expect`."""
        with self._lock, translated():
            if not self._closed:
                self._governor.rest()
                self.apply_budget()
                self.return_freed_memory()

    def return_freed_memory(self) -> None:
        self._system.return_freed_memory()

    # Prefetching.

    def expect(self, task: str | None) -> None:
        """What comes next is of this task: learn under its name, and prefetch its experts."""
        with self._lock:
            if self._governor.wake():
                self.apply_budget()
            self.learner.expect(task)
            self._housekeeper.wake()

    def finish_prefetching(self) -> None:
        """Return when the slots hold what the policy wants."""
        with self._lock:
            while self._pager.prefetch():
                time.sleep(0.001)

    # What can be read.

    def stats(self) -> Stats:
        counters = self._pager.counters
        return Stats(
            hits=counters.hits + self._layers.timings.whole_hits,
            misses=counters.misses,
            prefetched=counters.prefetched,
            foreseen=counters.foreseen,
            bytes_read=self._pager.bytes_read,
            bytes_fetched=self._store.bytes_fetched,
            resident_fraction=self.plan.fraction(self._pager.slots),
            peak_memory_bytes=self._system.peak_footprint(),
            biased_choices=self._bias.choices,
            changed_choices=self._bias.changed_choices,
        )

    def seconds(self) -> dict[str, float]:
        """Spent in paged layers since the load: in all, and waiting for routers and for reads."""
        timings = self._layers.timings
        reads = self._pager.counters.read_seconds
        return {"layers": timings.layer_seconds, "routers": timings.router_seconds, "reads": reads}

    @property
    def bias_would_help(self) -> bool:
        """Whether decoding has waited for the disk a third of the time, and nobody has said whether
        to use `router_bias`."""
        timings = self._layers.timings
        slow = (
            timings.decoded_tokens >= 16
            and 3 * timings.decode_read_seconds > timings.decode_seconds
        )
        return slow and self._bias.possible and self.plan.options.router_bias is None

    def trouble(self) -> str | None:
        """Why no step can end just now, if so. It takes no lock."""
        if not self._closed and (seconds := self._pager.longest_read_seconds) > STALL_SECONDS:
            return f"A read of the model's files has not ended for {seconds:.0f} s. Check its disk."
        return self.runner.lost

    def statement(self) -> dict[str, int]:
        """Where the budget goes now."""
        return self._ledger.statement()

    @property
    def slots(self) -> list[int]:
        """Of each pool."""
        return self._pager.slots

    @property
    def all_resident(self) -> bool:
        return self._pager.all_resident

    def is_resident(self, layer: int, expert: int) -> bool:
        with self._lock:
            return self._pager.place(layer, expert) is Place.RESIDENT

    def expert_map(self) -> np.ndarray:
        """Each expert's `Place`, or 0 if it is resident and its task uses it more than most."""
        shape = self.plan.catalog.shape
        with self._lock:
            places = np.array([self._pager.place(*at) for at in np.ndindex(shape)]).reshape(shape)
            return np.where((places == Place.RESIDENT) & self.learner.favourites(), 0, places)

    def check(self) -> None:
        """Raises AssertionError unless every slot is accounted for."""
        with self._lock:
            self._pager.check()

    def start_cold(self) -> None:
        """For benchmarks: empty the paged layers' slots, and forget what lookahead measured."""
        with self._lock:
            self._pager.empty()
            self._lookahead.reset()

    # The end.

    def close(self) -> None:
        """Frees the slots, the threads and the files, and saves the profile and the trace."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._housekeeper.close()
        if self._downloader:
            self._downloader.close()
        self._pager.close()
        self._layers.shared.clear()
        self._store.close()
        self._limits.release()
        self.learner.save()
        if self._tracer:
            self._tracer.close()

    def _idle_work(self, prefetching: bool) -> bool:
        resized_from = self._pager.slots
        self.apply_budget()
        wanted = prefetching or self._pager.slots != resized_from
        return (wanted and self._pager.prefetch()) or self.learner.work_while_idle()


def _gating_mode(plan: Plan, paging: mode.Mode) -> str:
    if paging is not mode.Mode.GATED:
        return "off"
    return "on" if plan.options.one_graph == "on" or plan.costs.backend.gates_pay else "auto"


def _lookahead_mode(plan: Plan, store: Store) -> str:
    options = plan.options
    if options.policy == "lru" and not options.lookahead:
        return "off"  # Plain LRU is the baseline, so it guesses only when asked to.
    pointless = plan.costs.largest_expert <= TINY_EXPERT and not store.throttle
    setting = options.setting("lookahead")
    return "off" if setting == "auto" and pointless else setting
