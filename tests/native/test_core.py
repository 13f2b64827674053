"""The native core's parts, on files of a few bytes: the read queue, the checksum and the cache."""

import ctypes
import math
import mmap
import os
import signal
import sys

import mlx.core as mx
import numpy as np
import pytest
from sanitized import MODULE
from waiting import wait_until

from mlx_expert_pager.paging.slots.core import AHEAD, BACKGROUND, DEMAND
from shard_tools import files
from shard_tools.sources import local_files

KEYS = 8
SLOW = 0.3  # Seconds: long enough for a test to act while a read runs.


class Rig:
    """A core whose experts are one byte each, and equal to their keys."""

    def __init__(self, folder, readers, contents=(-1,) * KEYS, scores=None):
        (file := folder / "experts").write_bytes(bytes(range(KEYS)))
        self.core = MODULE.Core(False, readers, *scores or (np.zeros(KEYS + 1), KEYS))
        number = self.core.add_file(bytes(file), None, "")
        for key in range(KEYS):
            self.core.add_blob(key, [(number, key, 1)], "", False)
        self.slots = np.zeros(len(contents), np.uint8)
        stacks = [(self.slots.ctypes.data, 1)]
        self.table = self.core.add_table(list(range(KEYS)), stacks, list(contents), print)

    def occupy(self, key, seconds=SLOW):
        self.core.throttle(math.inf, seconds)
        self.table.demand([key], DEMAND)
        wait_until(lambda: self.started(key))

    def started(self, key):
        return self.table.arrival(key) < math.inf


def test_demand_goes_first_and_the_background_last(tmp_path):
    rig = Rig(tmp_path, readers=1)
    rig.occupy(0)
    rig.table.prefetch([1], BACKGROUND)
    rig.table.prefetch([2], AHEAD)
    rig.table.demand([3], DEMAND)
    for now, later in ((3, [1, 2]), (2, [1])):
        wait_until(lambda now=now: rig.started(now))
        assert not any(map(rig.started, later))
    rig.core.close()


def test_one_guess_follows_the_last_demand_and_a_demand_waits_for_none(tmp_path):
    rig = Rig(tmp_path, readers=4)
    rig.occupy(0, seconds=1)
    rig.table.prefetch([1, 2], AHEAD)
    wait_until(lambda: rig.started(1))
    rig.table.demand([3], DEMAND)
    wait_until(lambda: rig.started(3))
    assert rig.table.arrival(0) > 0 and not rig.started(2)  # An arrival is zero once it is read.
    rig.core.throttle(math.inf, 0)
    rig.core.close()


def test_the_next_guess_follows_one_that_proved_right_without_a_gap(tmp_path):
    rig = Rig(tmp_path, readers=2)
    rig.core.throttle(math.inf, 1)
    rig.table.prefetch([0], AHEAD)
    wait_until(lambda: rig.started(0))
    rig.table.find_misses([0], 1)
    rig.table.prefetch([1], AHEAD)
    wait_until(lambda: rig.started(1))
    assert rig.table.arrival(0) > 0
    rig.core.close()


def test_a_guess_that_is_called_off_costs_no_expert_its_slot(tmp_path):
    rig = Rig(tmp_path, readers=1, contents=[0, 1, 2, 3, 4, 5])
    rig.occupy(6)
    assert rig.table.prefetch([7], AHEAD) == 1 and not rig.table.holds(1)
    rig.table.find_misses([6], 1)
    rig.table.wait([0])
    assert rig.table.key_in().tolist() == [6, 1, 2, 3, 4, 5] and rig.table.consistent()
    assert (rig.core.bytes_read, rig.core.counters[3]) == (1, 0)


def test_a_stalled_read_shows_while_it_runs(tmp_path):
    rig = Rig(tmp_path, readers=2)
    rig.occupy(0, seconds=1)
    wait_until(lambda: rig.core.longest_read_seconds > 0.05)
    rig.table.wait([0])
    assert rig.core.longest_read_seconds == 0


def test_a_gate_updates_the_scores_and_is_heard_while_it_waits(tmp_path):
    dice, score = np.random.default_rng(0), np.ones(KEYS + 1)
    prior, affinity = dice.random((1, KEYS), np.float32), dice.random((1, KEYS, KEYS), np.float32)
    rig, heard = Rig(tmp_path, 2, scores=(score, KEYS, prior, affinity)), []
    rig.core.throttle(math.inf, 1)
    ids, fine = mx.array([5, 2]), MODULE.Failure.NONE
    mx.async_eval(
        slots := rig.core.gate(mx.new_stream(mx.cpu), 0, (0.75, [2, 3]), ids, None, None, [])
    )
    wait_until(lambda: heard.append(rig.core.collect()) or heard[-1][1])
    assert heard[-1] == (fine, [[5, 2]]) and not rig.core.bytes_read
    assert slots.tolist() == [5, 2] and rig.core.finish() == (fine, [])
    wanted = 0.75 + 0.25 * prior[0] + 2 * affinity[0, 5] + 3 * affinity[0, 2]
    assert score[:-1] == pytest.approx(wanted)


def test_traffic_tells_a_disk_that_gains_from_overlap_and_follows_a_change():
    traffic = MODULE.Traffic()

    def burst(reads, seconds, failed=False):
        for _ in range(reads):
            traffic.enter(100, 0)
        for _ in range(reads):
            traffic.leave(failed, seconds)

    for three_at_once, parallel in ((1.2, True), (2.9, False), (1.2, True)):
        for _ in range(10):
            burst(1, 1)
            burst(3, three_at_once)
        burst(1, 60)  # One stall decides nothing.
        for _ in range(20):
            burst(1, 0.001, failed=True)  # Nor do files that are not there.
        assert traffic.parallel is parallel


def test_the_checksum_is_that_of_the_shards():
    dice = np.random.default_rng(0)
    for size in [*range(241, 400), *range(1000, 1100), 2047, 2048, 2049, 70_001]:
        data = dice.integers(256, size=size, dtype=np.uint8)
        parts = np.split(data, np.sort(dice.integers(size, size=dice.integers(6))))
        assert MODULE.checksum(parts) == files.checksum([data.data]), size


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("closes", [False, True])
def test_a_forked_child_does_not_wait_for_its_parents_threads(closes, tmp_path):
    rig = Rig(tmp_path, readers=2)
    rig.occupy(0, seconds=0)
    rig.table.wait([0])
    if not (child := os.fork()):
        signal.alarm(20)
        if closes:
            rig.core.close()
        del rig
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    rig.table.demand([5], DEMAND)
    rig.table.wait([5])
    assert rig.slots[5] == 5


def cached_pages(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = np.zeros(len(mapped) // mmap.PAGESIZE, np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages.ctypes)
    return np.count_nonzero(pages & 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can empty its cache of a file")
@pytest.mark.parametrize("reader", ["native", "python"])
def test_misaligned_reads_that_bypass_the_cache_leave_nothing_in_it(reader, tmp_path):
    """As a stock checkpoint's are. Reads in a row would also have the system read ahead."""
    (path := tmp_path / "weights").write_bytes(data := os.urandom(2**20))
    slots, size = np.zeros((4, 50_001), np.uint8), 50_001
    with path.open("rb") as file:
        os.fsync(fd := file.fileno())
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_pages(path):
            pytest.skip("this file system lives in memory")
        core = MODULE.Core(True, 1, np.zeros(5), 4)
        number = core.add_file(bytes(path), None, "")
        table = core.add_table(list(range(4)), [(slots.ctypes.data, size)], [-1] * 4, print)
        for key in range(4):
            core.add_blob(key, [(number, 7 + key * size, size)], "", False)
        local_files.no_cache(fd)
        for key in range(4):
            if reader == "native":
                table.demand([key], DEMAND)
                table.wait([key])
            else:
                local_files.read_fully(fd, [slots[key].data], 7 + key * size, size)
                local_files.drop_from_cache(fd, 7 + key * size, size)
    assert slots.tobytes() == data[7 : 7 + 4 * size] and cached_pages(path) == 0
