"""Dividing a budget: the context, the workspace and the pools. Slots get what is left."""

import math
from dataclasses import dataclass, replace

import numpy as np

from shard_tools.formats.catalog import Catalog

from ..errors import UsageError
from ..options import Options
from ..placement import groups as grouping
from ..placement.groups import Group
from ..placement.simulation import slots_per_layer
from .costs import Costs, Shape, request_bytes

MB = 10**6
MIN_CHUNK = 16
SHORT_TURN = 96  # Tokens that are read in one pass, with no loan from the slots.
MAX_ROWS = 32767  # One gather may not have more on the M5.
MAX_ARRAY = 2 * 2**30  # Half of the smallest Mac's largest buffer.
CONTEXTS = (1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072)


@dataclass(frozen=True)
class Plan:
    budget: int | None  # None with a fixed resident fraction.
    context: int
    chunk: int  # The most tokens in a pass.
    workspace: int  # What a pass may hold without a loan. It is never given to slots.
    min_budget: int  # With this context, the smallest chunks and one step's slots.
    groups: tuple[Group, ...]
    catalog: Catalog
    costs: Costs
    options: Options

    @property
    def shape(self) -> Shape:
        return self.costs.shape

    @property
    def fits(self) -> bool:
        return self.budget is None or self.min_budget <= self.budget

    @property
    def pages(self) -> bool:
        """Whether every byte that is held for something else may cost experts their slots."""
        return self.budget is not None and self.budget - self.min_budget < self.catalog.expert_bytes

    def kv(self, tokens: int) -> int:
        return self.costs.kv(tokens, self.chunk)

    def conversation(self, tokens: int) -> int:
        tokens = min(max(tokens, self.costs.backend.opening_tokens), self.context)
        return self.costs.conversation(tokens, self.chunk)

    def replies(self, lengths: list[int]) -> int:
        """The KV caches' share, for replies of so many tokens that run together."""
        further = sum(map(self.costs.further_reply, sorted(lengths)[1:]))
        return sum(map(self.conversation, lengths)) + further

    def next_chunk(self, position: int, remaining: int, batch: int = 1) -> int:
        """How many tokens the next forward pass may take."""
        tokens = min(remaining, self.chunk)
        while tokens > 1 and batch * self.costs.work(tokens, position + tokens) > self.workspace:
            tokens = 1 << (tokens - 1).bit_length() - 1  # The next lower power of two.
        return tokens

    def chunks(self, position: int, tokens: int) -> list[int]:
        """The tokens of each pass that so many take."""
        counts, end = [], position + tokens
        while position < end:
            counts.append(self.next_chunk(position, end - position))
            position += counts[-1]
        return counts

    @property
    def longest_chunk(self) -> int:
        """With a loan. A sliding window holds a chunk, and has room only for the usual one."""
        windows = any((layer.window or 0) > 1 for layer in self.shape.cache)
        return self.chunk if windows else _max_chunk(self)

    def share(self, room: int) -> list[int]:
        """Each pool's slots, out of so many bytes or else by the resident fraction."""
        costs, total = self.slot_costs, room
        if self.options.resident is not None:
            costs, total = [1] * len(self.groups), _asked_slots(self.catalog, self.options)
        return grouping.share(self.groups, costs, total, self.paged_share)

    @property
    def paged_share(self) -> float:
        return self.options.paged_share or self.costs.backend.paged_share

    @property
    def slot_costs(self) -> list[int]:
        return [self.costs.layouts[group.kind].nbytes for group in self.groups]

    def slot_bytes(self, slots: list[int]) -> int:
        return sum(n * cost for n, cost in zip(slots, self.slot_costs))

    def fraction(self, slots: list[int]) -> float:
        return sum(slots) / sum(len(group.members) for group in self.groups)


def make_plan(
    catalog: Catalog, costs: Costs, options: Options, budget: int | None, fixed: int
) -> Plan:
    """`fixed` is all that the budget must hold but for slots, the KV cache and the workspace."""
    groups = _arrange(catalog, costs, options, whole_layers=0)
    context = options.context or min(CONTEXTS[0], costs.shape.max_context)
    plan = _narrowest(Plan(budget, context, 0, 0, 0, groups, catalog, costs, options), fixed)
    if plan.fits and not options.context:
        # A smaller budget would get a shorter context, so the least is that of the shortest.
        plan = replace(_widen_chunks(_longest_context(plan, fixed)), min_budget=plan.min_budget)
    else:
        plan = _widen_chunks(plan)
    room = (budget or 0) - fixed - plan.workspace - plan.conversation(0)
    fraction = plan.fraction(plan.share(int(room * options.setting("pool_scale"))))
    whole = grouping.whole_layers(len(catalog.layers), fraction, plan.paged_share)
    return replace(plan, groups=_arrange(catalog, costs, options, whole)) if whole else plan


def replan(plan: Plan, budget: int | None, fixed: int) -> Plan:
    """For a model that is loaded, and so keeps its context and its pools."""
    return _widen_chunks(_narrowest(replace(plan, budget=budget), fixed))


def _max_chunk(plan: Plan) -> int:
    return min(plan.options.setting("prefill_chunk"), MAX_ROWS // plan.shape.top_k)


def _narrowest(plan: Plan, fixed: int) -> Plan:
    """With the smallest chunks, and the budget that they need once the context is full."""
    chunk = min(MIN_CHUNK, _max_chunk(plan))
    plan = replace(plan, chunk=chunk, workspace=plan.costs.decoding(chunk, plan.context))
    slots = plan.slot_bytes([group.least for group in plan.groups])
    growing = plan.conversation(plan.context) + request_bytes(plan.context)
    return replace(plan, min_budget=fixed + slots + growing + plan.workspace)


def _longest_context(shortest: Plan, fixed: int) -> Plan:
    """The longest context whose cache takes at most a quarter of what the budget has to spare,
    or with which every expert still has a slot."""
    budget, chosen = shortest.budget, shortest
    for context in CONTEXTS:
        plan = _narrowest(
            replace(shortest, context=min(context, shortest.shape.max_context)), fixed
        )
        cost = plan.conversation(plan.context) - shortest.conversation(shortest.context)
        modest = context <= 32768 and (budget is None or cost <= (budget - shortest.min_budget) / 4)
        free = (budget or 0) - plan.min_budget >= 1.1 * plan.catalog.expert_bytes
        if (modest or free) and plan.fits:
            chosen = plan
    return chosen


def _widen_chunks(narrowest: Plan) -> Plan:
    """Larger chunks read each expert less often, but every byte for them is taken from slots.

    So a chunk may take a twentieth of what is spare, or whatever is left once every expert has a
    slot. While experts are paged, the workspace holds only a short turn, and longer prompts borrow.
    """
    work, context, most = narrowest.costs.work, narrowest.context, _max_chunk(narrowest)
    if narrowest.budget is None:
        return replace(narrowest, chunk=most, workspace=work(most, context))
    spare = max(0, narrowest.budget - narrowest.min_budget)
    allowance = max(spare // 20, spare - narrowest.catalog.expert_bytes)
    plan = replace(narrowest, workspace=narrowest.workspace + allowance)
    while plan.chunk < most:
        wider = replace(plan, chunk=min(2 * plan.chunk, most))
        # Sliding windows hold a chunk on top of their window, so they share the allowance.
        left = allowance - wider.conversation(context) + narrowest.conversation(context)
        if left < 0 or work(wider.chunk, wider.chunk) > narrowest.workspace + left:
            break
        plan = replace(wider, workspace=narrowest.workspace + left)
    most = work(plan.chunk, context)
    if not plan.options.distributed:  # Several ranks can't borrow.
        idle = narrowest.workspace + spare - plan.catalog.expert_bytes
        most = min(most, max(work(SHORT_TURN, min(CONTEXTS[0], context)), idle))
    return replace(plan, workspace=max(narrowest.workspace, min(plan.workspace, most)))


def _asked_slots(catalog: Catalog, options: Options) -> int:
    present = (sum(map(bool, layer.layouts)) for layer in catalog.layers)
    return sum(slots_per_layer(options.resident or 1, count) for count in present)


def _arrange(
    catalog: Catalog, costs: Costs, options: Options, whole_layers: int
) -> tuple[Group, ...]:
    """Pools of as many layers as an array may hold, or of more if the slots are very few."""
    layers, experts = catalog.shape
    kinds = np.full((layers, experts), -1)
    number = {layout: index for index, layout in enumerate(costs.layouts)}
    for index, layer in enumerate(catalog.layers):
        kinds[index, : layer.num_experts] = [number[x] if x else -1 for x in layer.layouts]
    tensor = max(layout.tensors[0].nbytes for layout in costs.layouts)
    most, asked = max(1, MAX_ARRAY // (tensor * experts)), _asked_slots(catalog, options)
    first = 1 if options.policy == "lru" else min(grouping.LAYERS_PER_POOL, most)
    for per_pool in range(first, max(layers, first) + 1):
        groups = grouping.arrange(kinds, costs.shape.top_k, per_pool, whole_layers)
        least = sum(group.least for group in groups)
        if options.resident is None or least <= asked:
            break
    else:
        present = max(np.count_nonzero(kinds >= 0, axis=1))
        enough = math.ceil(1000 * math.ceil(least / layers) / present) / 1000
        raise UsageError(
            f"--resident {options.resident:g} gives {asked} slots, and one step needs {least}. "
            f"Use at least {enough:g}."
        )

    def weighed(group: Group) -> Group:
        """Where a layer has two layouts, the smaller holds the experts that are rarely used."""
        largest = catalog.layers[int(group.members[0]) // experts].layout
        return group if costs.layouts[group.kind] == largest else replace(group, demand=0.5)

    return tuple(map(weighed, groups))
