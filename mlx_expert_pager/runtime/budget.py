"""Dividing the budget. Slots get whatever nothing else can come to need."""

import math
from dataclasses import dataclass

import numpy as np

from shard_tools import report
from shard_tools.catalog import Catalog, Layout

from ..errors import BudgetError, UsageError
from ..placement import groups as grouping
from ..placement.simulation import slots_per_layer
from ..sizes import spell_up
from . import kernels, machine
from .kernel import needs_float32
from .layer import WAVE
from .options import Options
from .shape import Shape

MB = 10**6
SLACK = 70 * MB  # Threads, templates, the classifier, read buffers and the heap's own waste.
CUDA_HOST = 1500 * MB  # Its libraries and compiler load when the first kernels run.
MIN_CHUNK = 16
MAX_ROWS = 32767  # One gather may not have more on the M5.
MAX_ARRAY = 2 * 2**30  # Half of the smallest Mac's largest buffer.
OPENING = 384  # Tokens reserved from the start, so that a short chat resizes nothing.
CONTEXTS = (1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072)


def checkpoints(tokens: int) -> int:
    """Earlier positions kept of a cache that can't be rewound. A short one is cheap to redo."""
    return 2 if tokens <= OPENING else 4


@dataclass(frozen=True)
class Extra:
    """What else must fit: a draft model, and the splitter if it runs first."""

    weights: int = 0
    per_token: int = 0
    split_peak: int = 0


class Plan:
    def __init__(
        self,
        catalog: Catalog,
        shape: Shape,
        options: Options,
        extra: Extra,
        in_use: int,
        groups: list[grouping.Group] | None = None,
    ) -> None:
        """`in_use` is the process without the model. A loaded model keeps its `groups`."""
        self.in_use = in_use
        self.catalog, self.shape, self.options, self.extra = catalog, shape, options, extra
        self.layouts: list[Layout] = list(
            dict.fromkeys(x for layer in catalog.layers for x in layer.layouts if x)
        )
        self._largest = max(layout.nbytes for layout in self.layouts)
        self._backend = machine.backend()
        self.kernels = kernels.choose(options.kernels or "fast", options.threads)
        self.base = in_use + SLACK + (CUDA_HOST if self._backend == "cuda" else 0)
        self.trunk = catalog.trunk_bytes + extra.weights
        self.max_chunk = min(options.setting("prefill_chunk"), MAX_ROWS // shape.top_k)
        self.chunk = min(MIN_CHUNK, self.max_chunk)  # The largest that the workspace ever holds.
        self.groups = groups or self._arrange(0)
        self.budget = self._choose_budget()
        self.mlx_cache = 24 * MB if self._backend == "cpu" else 64 * MB
        # One expert for each thread that reads or downloads through a buffer.
        self.buffers = self.mlx_cache + (options.setting("readers") + 7) * self._largest
        self.context = options.context or min(CONTEXTS[0], shape.max_context)
        self.min_budget = max(self._least(), self.base + extra.split_peak)
        self.fits = self.budget is None or self.min_budget <= self.budget
        self._choose_context()
        self.workspace = self._choose_workspace()
        fraction = self.fraction(self.slots(self.conversation(0)))
        layers = len(catalog.layers)
        whole = grouping.whole_layers(layers, fraction, options.setting("paged_share"))
        if whole and not groups:
            self.groups = self._arrange(whole)

    def refuse_unless_it_fits(self, more: int = 0, reason: str = "") -> None:
        if (
            self.budget is None
            or max(self.min_budget, self._least() + more if more else 0) <= self.budget
        ):
            return
        least = max(self.safe_min_budget, self._least() + more + 12 * MB if more else 0)
        hint = " A smaller --context needs less." if self.context > CONTEXTS[0] else ""
        given = f"A budget of {report.size(self.budget)}"
        if self.options.budget_bytes is None:
            given = f"The {report.size(self.budget)} of memory that is free"
        raise BudgetError(
            f"{given} is too small for this model{reason}. "
            f"The smallest that would do is --budget {spell_up(least)}.{hint}",
            least,
        )

    @property
    def safe_min_budget(self) -> int:
        """The interpreter's size differs a little between runs, and this must do for the next."""
        return math.ceil(self.min_budget / MB + 12) * MB

    def kv(self, tokens: int) -> int:
        """One cache of so many tokens. A layer that grows is held twice for a moment."""
        cache = self.shape.cache
        growing = 2 * cache.largest(tokens) + self.extra.per_token * (tokens + 256)
        return cache.total(tokens, self.chunk) + growing

    def conversation(self, tokens: int) -> int:
        """The same with its checkpoints, and one more for a draft that may be taken back."""
        tokens = min(max(tokens, OPENING), self.context)
        snapshots = (checkpoints(tokens) + 1) * self.shape.cache.snapshot(tokens, self.chunk)
        return self.kv(tokens) + snapshots

    def work(self, tokens: int, position: int) -> int:
        """A bound on what a forward pass of `tokens`, ending at `position`, holds at once."""
        s = self.shape
        # Counted as if attention were never fused, which depends on the backend and head size.
        attention = tokens * position * (3 * s.heads * s.itemsize + 2)
        experts = s.top_k * (4 * s.hidden + 3 * s.expert_width)
        need = attention + tokens * (experts + 24 * s.hidden + 3 * s.dense_width) * s.itemsize
        if state := s.cache.recurrent:
            need += tokens * (48 * s.hidden + 16 * s.heads * min(tokens, 256)) * 4
            # Without Metal's kernel the recurrence is unrolled, with several steps in flight.
            need += state * (4 if self._backend == "metal" else 4 * min(tokens, 16))
        need += self.kernels.scratch_bytes(position)
        widened = (
            self._backend == "cpu"
            and not self.kernels.fast
            and any(map(needs_float32, self.layouts))
        )
        copies = 3 if widened else 1 if self._backend == "metal" else 0.2
        need += int(2 * WAVE * self._largest * copies)
        return need + 64 * s.vocabulary

    def next_chunk(self, position: int, remaining: int, batch: int = 1) -> int:
        """How many tokens the next forward pass may take."""
        tokens = min(remaining, self.chunk)
        while tokens > 1 and batch * self.work(tokens, position + tokens) > self.workspace:
            tokens = 1 << (tokens - 1).bit_length() - 1
        return tokens

    def room(self, kv: int, base: int | None = None) -> int:
        """Bytes for slots beside so much KV cache."""
        assert self.budget is not None
        taken = (base or self.base) + self.trunk + self.buffers + self.workspace + kv
        return int((self.budget - taken) * self.options.setting("pool_scale"))

    def slots(self, kv: int) -> list[int]:
        if self.options.resident is None:
            return self.share(self.room(kv))
        ones = [1] * len(self.groups)
        return grouping.share(self.groups, ones, self._asked(), self.options.setting("paged_share"))

    def share(self, room: int) -> list[int]:
        return grouping.share(self.groups, self.costs, room, self.options.setting("paged_share"))

    @property
    def costs(self) -> list[int]:
        return [self.layouts[group.kind].nbytes for group in self.groups]

    def slot_bytes(self, slots: list[int]) -> int:
        return sum(n * cost for n, cost in zip(slots, self.costs))

    def fraction(self, slots: list[int]) -> float:
        return sum(slots) / sum(len(group.members) for group in self.groups)

    def _asked(self) -> int:
        present = (sum(map(bool, layer.layouts)) for layer in self.catalog.layers)
        return sum(slots_per_layer(self.options.resident or 1, count) for count in present)

    def _arrange(self, whole: int) -> list[grouping.Group]:
        layers, experts = self.catalog.shape
        kinds = np.full((layers, experts), -1)
        number = {layout: index for index, layout in enumerate(self.layouts)}
        for index, layer in enumerate(self.catalog.layers):
            kinds[index, : layer.num_experts] = [number[x] if x else -1 for x in layer.layouts]
        tensor = max(layout.tensors[0].nbytes for layout in self.layouts)
        most = max(1, MAX_ARRAY // (tensor * experts))
        first = 1 if self.options.policy == "lru" else min(grouping.LAYERS_PER_POOL, most)
        for per_pool in range(first, max(layers, first) + 1):
            groups = grouping.arrange(kinds, self.shape.top_k, per_pool, whole)
            least = sum(group.least for group in groups)
            if self.options.resident is None or least <= self._asked():
                break
        else:
            present = max(np.count_nonzero(kinds >= 0, axis=1))
            enough = math.ceil(1000 * math.ceil(least / layers) / present) / 1000
            raise UsageError(
                f"--resident {self.options.resident:g} gives {self._asked()} slots, and one step "
                f"needs {least}. Use at least {enough:g}."
            )
        for group in groups:
            # Where a layer has two layouts, the smaller holds the experts that are rarely used.
            peers = {self.catalog.layers[int(group.members[0]) // experts].layout}
            group.demand = 1.0 if self.layouts[group.kind] in peers else 0.5
        return groups

    def _choose_budget(self) -> int | None:
        if self.options.resident is not None:
            return None
        return self.options.budget_bytes or machine.auto_budget()

    def _least(self) -> int:
        slots = self.slot_bytes([group.least for group in self.groups])
        growing = self.conversation(self.context) + self.work(self.chunk, self.context)
        return self.base + self.trunk + self.buffers + slots + growing

    def _choose_context(self) -> None:
        """The longest whose cache takes a quarter of what is spare, or that costs no slot."""
        if self.options.context or not self.fits:
            return
        spare = (self.budget or 0) - self._least()
        shortest, chosen = self.conversation(self.context), self.context
        for context in CONTEXTS:
            self.context = min(context, self.shape.max_context)
            cost = self.conversation(self.context) - shortest
            modest = context <= 32768 and (self.budget is None or cost <= spare / 4)
            free = (self.budget or 0) - self._least() >= 1.1 * self.catalog.expert_bytes
            if (modest or free) and self._least() <= (self.budget or math.inf):
                chosen = self.context
        self.context = chosen

    def _choose_workspace(self) -> int:
        """Larger chunks read each expert less often, but every byte here is taken from slots."""
        if self.budget is None:
            self.chunk = self.max_chunk
            return self.work(self.chunk, self.context)
        least, held = self.work(self.chunk, self.context), self.conversation(self.context)
        spare = max(0, self.budget - self._least())
        allowance = max(spare // 20, spare - self.catalog.expert_bytes)
        # Sliding windows hold a chunk on top of their window, so they share the allowance.
        while self.chunk < self.max_chunk:
            smaller, self.chunk = self.chunk, min(2 * self.chunk, self.max_chunk)
            windows = self.conversation(self.context) - held
            if (
                self.work(self.chunk, self.chunk) + windows > least + allowance
                or windows > allowance
            ):
                self.chunk = smaller
                break
        allowance -= self.conversation(self.context) - held
        return min(least + allowance, self.work(self.chunk, self.context))
