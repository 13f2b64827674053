"""Seeded properties of the slot table and of how slots are shared out."""

import mmap
import random

import mlx.core as mx
import numpy as np
import psutil
import pytest

from mlx_expert_pager.backends import slot_memory
from mlx_expert_pager.backends.slot_memory import SlotMemory
from mlx_expert_pager.placement.groups import arrange, share, whole_layers
from mlx_expert_pager.placement.policy import Lru
from mlx_expert_pager.placement.slots import EMPTY, SlotTable
from shard_tools.formats.catalog import Layout
from shard_tools.formats.tensorfile import Spec


@pytest.mark.parametrize("seed", range(25))
def test_no_sequence_of_calls_takes_a_protected_slot(seed):
    dice = random.Random(seed)
    members = np.array(sorted(dice.sample(range(60), 20)))
    table = SlotTable(members, dice.randint(1, 20), 60)
    for _ in range(300):
        score = np.array([dice.random() for _ in range(60)] + [-1])
        absent = [key for key in members.tolist() if key not in table.slot_of]
        keys = dice.sample(absent, dice.randint(0, min(5, len(absent))))
        keep = [slot for slot in table.slot_of.values() if dice.random() < 0.3]
        protected, before = table.loading | set(keep), table.key_in.copy()
        slots = table.claim(keys, score, keep)
        assert len(set(slots)) == min(len(keys), table.slots - len(protected))
        assert not protected & set(slots)
        assert [table.slot_of[key] for key in keys[: len(slots)]] == slots
        spared = set(range(table.slots)) - protected - set(slots)
        if slots and spared and not table.whole:
            assert score[before[slots]].max() <= score[before[list(spared)]].min()
        for slot in list(table.loading):
            if (fate := dice.random()) < 0.6:
                table.loading.discard(slot)
            elif fate < 0.8:
                table.release(slot)
                assert table.key_in[slot] == EMPTY
        if dice.random() < 0.05:
            table.restore([key if dice.random() < 0.8 else EMPTY for key in table.key_in.tolist()])
        table.check()


@pytest.mark.parametrize(("idle", "evicted"), [(False, 4), (True, 8)])
def test_of_like_experts_that_which_must_wait_longest_goes(idle, evicted):
    table, score = SlotTable(np.arange(12), 3, 4), np.zeros(13)
    table.restore([0, 4, 8])
    score[8] = -0.1
    table.claim([5], score, idle=idle)
    assert set(table.slot_of) == {0, 4, 8, 5} - {evicted}


@pytest.mark.parametrize("seed", range(5))
def test_lru_is_the_textbooks(seed):
    dice, table, policy, recent = random.Random(seed), SlotTable(np.arange(12), 5, 4), Lru(3, 4), []
    for _ in range(300):
        key = dice.randrange(12)
        policy.used(np.array([[key]]))
        if key not in table.slot_of:
            table.claim([key], policy.score)
            table.loading.clear()
        recent = [*(other for other in recent if other != key), key][-5:]
        assert set(table.slot_of) == set(recent)


@pytest.mark.parametrize("seed", range(25))
def test_shares_use_the_total_and_never_pass_it(seed):
    dice = np.random.default_rng(seed)
    kinds = dice.integers(-1, 2, (dice.integers(1, 30), 32))
    groups = arrange(kinds, 4, whole_layers=dice.integers(3))
    assert sorted(np.concatenate([g.members for g in groups])) == list(np.flatnonzero(kinds >= 0))
    costs = [3 + 2 * group.kind for group in groups]
    least = sum(group.least * cost for group, cost in zip(groups, costs))
    total = least + dice.integers(kinds.size * 4)
    slots = share(groups, costs, total, 0.8)
    left = total - np.dot(slots, costs)
    assert left >= 0
    for group, count, cost in zip(groups, slots, costs):
        assert group.least <= count <= len(group.members)
        assert count == len(group.members) or cost > left


def test_whole_layers_leave_the_rest_their_share():
    assert [whole_layers(40, f, 0.8) for f in (0.5, 0.8, 0.91, 1.0)] == [0, 0, 22, 0]


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU's driver places its arrays")
def test_slots_start_on_a_page_also_after_a_resize():
    layout = Layout((Spec("weight", "U32", (64, 8)), Spec("scales", "BF16", (64, 1))), ())
    memory = SlotMemory(layout, 3)
    memory.write(2, lambda views: [np.frombuffer(view, np.uint8).fill(7) for view in views])
    stacks = memory.stacks()
    memory.carry(layout, 5, [(2, 4)], unused=True)
    assert [address % mmap.PAGESIZE for address, _ in stacks + memory.stacks()] == [0] * 4
    assert mx.all(memory.arrays["weight"][4] == 0x07070707)


@pytest.mark.skipif(
    mx.default_device() != mx.cpu or not slot_memory.FREES_AS_IT_COPIES, reason="Linux's way"
)
def test_a_pool_is_freed_as_it_is_copied(monkeypatch):
    layout = Layout((Spec("weight", "U32", (2**18,)),), ())
    memory, move, held = SlotMemory(layout, 96), slot_memory._move_slots, []
    for slot in range(96):
        memory.write(slot, lambda views, n=slot: np.frombuffer(views[0], np.uint32).fill(n))
    rss = psutil.Process().memory_info
    monkeypatch.setattr(slot_memory, "_move_slots", lambda *a: held.append((move(*a), rss().rss)))
    before = rss().rss
    memory.carry(layout, 90, [(slot + 6, slot) for slot in range(90)], unused=True)
    assert held[0][1] - before < 24 * 2**20
    assert memory.arrays["weight"].min(axis=1).tolist() == list(range(6, 96))
