"""Which experts share a pool, and how many slots each pool gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Sharing evens out the layers' needs, and most of that gain has come by this many. Smaller pools
# lose less when one is resized.
LAYERS_PER_POOL = 8


@dataclass(frozen=True)
class Group:
    """Experts of one layout that compete for one pool's slots."""

    kind: int
    members: np.ndarray  # Their keys, ascending.
    least: int  # Room for one step's experts.
    whole: bool = False  # A single layer that is to have a slot for every expert.
    demand: float = 1.0  # Its claim on slots, for each member.


def arrange(
    kinds: np.ndarray, top_k: int, layers_per_pool: int = LAYERS_PER_POOL, whole_layers: int = 0
) -> list[Group]:
    """`kinds[layer, expert]` numbers each expert's layout; -1 marks an absent one.

    Layers are dealt out like cards: neighbours land in different pools, so loading ahead for one
    never waits for the other, and each pool gets a like mix of early and late layers.
    """
    keys = np.arange(kinds.size).reshape(kinds.shape)
    groups = []
    for kind in np.unique(kinds[kinds >= 0]).tolist():
        layers = np.flatnonzero((kinds == kind).any(axis=1))
        # Early layers spread their choices widest, so they gain most from being whole.
        shared = layers[layers >= whole_layers]
        count = math.ceil(len(shared) / layers_per_pool)
        hands = [(layers[i : i + 1], True) for i in range(len(layers) - len(shared))]
        for hand, whole in hands + [(shared[i::count], False) for i in range(count)]:
            members = keys[hand][kinds[hand] == kind]
            groups.append(Group(kind, members, min(top_k, len(members)), whole))
    return groups


def share(
    groups: Sequence[Group], costs: list[int], total: int, paged_share: float = 1
) -> list[int]:
    """Slots for each group, where one of its slots costs `costs[i]` of `total`.

    Each gets at least `least`, whatever the total. All rise together to `paged_share` of their
    members; past that, whole groups are served first.
    """
    slots = [group.least for group in groups]
    left = total - sum(n * cost for n, cost in zip(slots, costs))
    for level, only_whole in ((paged_share, False), (1, True), (1, False)):
        caps = [int(level * len(group.members)) for group in groups]
        rising = [i for i, group in enumerate(groups) if group.whole or not only_whole]
        while rising := [i for i in rising if slots[i] < caps[i] and costs[i] <= left]:
            # Raise the emptiest group; long strides first, so that this takes few rounds.
            i = min(rising, key=lambda i: slots[i] / (len(groups[i].members) * groups[i].demand))
            stride = min(max(1, left // (costs[i] * 4 * len(rising))), caps[i] - slots[i])
            slots[i] += stride
            left -= stride * costs[i]
    return slots


def whole_layers(layers: int, fraction: float, paged_share: float) -> int:
    """How many layers can be whole while the rest keep slots for `paged_share` of their experts."""
    if not paged_share < fraction < 1:
        return 0  # With a slot for everything, shared pools are whole too, and shrink better.
    return math.floor(layers * (fraction - paged_share) / (1 - paged_share))
