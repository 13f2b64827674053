"""In what order a layer's experts get slots and are computed, when they don't all at once."""

from collections.abc import Callable, Iterator
from itertools import filterfalse
from typing import NamedTuple

import mlx.core as mx

from ...backends import Backend
from ...memory.costs import WAVE
from .core import DEMAND
from .pool import Pool

# On the CPU, hits are computed while the misses load, if a read takes longer than the extra wave
# costs. Reads from the page cache don't.
SLOW_READ_SECONDS = 0.002


class Released(NamedTuple):
    """A wave whose slots are free once its output is computed."""

    pool: Pool
    slots: list[int]
    output: mx.array


class Waves:
    """Owns the waves that were released, but may not be computed yet. Used by the thread that has
    the Pager."""

    def __init__(self, backend: Backend):
        self._backend = backend
        self.running: list[Released] = []

    def split(
        self,
        pool: Pool,
        uses: list[int],
        top_k: int,
        at_once: bool,
        read_ahead: Callable[[], None],
        join: bool,
    ) -> Iterator[tuple[list[int], bool]]:
        """The keys of each wave, which have slots by then, and whether it is the last. With
        `at_once` there is only one, if the slots and the reads' speed allow. `read_ahead` is called
        once every miss is being read. Waves may `join` if computing them copies no expert."""
        table, keys = pool.table, list(dict.fromkeys(uses))
        misses = table.find_misses(keys, len(uses))
        fits = len(keys) <= min(pool.slots, max(top_k, 2 * WAVE))
        if not (at_once and fits) or (self._overlaps(pool) and (misses or table.reading)):
            joined = self._backend.joined_waves if join else 1
            yield from self._as_they_arrive(pool, keys, misses, read_ahead, joined)
            return
        if misses:
            if len(keys) + table.reading > pool.slots:
                table.make_room()
            table.demand(misses, DEMAND)
        read_ahead()
        yield keys, True

    def finish(self, *more: mx.array | None, spared: int = 0) -> None:
        """Free the slots of all but the newest `spared`, and compute `more` in the same wait."""
        done = self.running[: len(self.running) - spared]
        mx.eval(more, [wave.output for wave in done])
        for wave in done:
            wave.pool.table.unpin(wave.slots)
        del self.running[: len(done)]

    def submit(self) -> None:
        """MLX crashes if two threads wait for one array at once, and the pass's caller is about to
        wait for the outputs. So whoever frees their slots gets arrays of its own to wait for."""
        if outputs := [wave.output for wave in self.running]:
            mx.async_eval(stand_ins := mx.depends(outputs, outputs))
            self.running = [wave._replace(output=y) for wave, y in zip(self.running, stand_ins)]

    def forget(self) -> list[mx.array]:
        """Their outputs. The tables must then be rebuilt, which unpins their slots."""
        running, self.running = self.running, []
        return [wave.output for wave in running]

    def _as_they_arrive(
        self,
        pool: Pool,
        keys: list[int],
        misses: list[int],
        read_ahead: Callable[[], None],
        joined: int,
    ) -> Iterator[tuple[list[int], bool]]:
        """Hits first, then the misses. Each is read once, however few the slots."""
        table, all_asked = pool.table, False
        claimed = list(filter(table.holds, keys))
        while claimed or misses:
            loading = sum(bool(table.arrival(key)) for key in claimed)
            wanted = misses[: max(0, 2 * WAVE - loading)]
            count = table.demand(wanted, DEMAND) if wanted else 0
            if not count and not claimed:
                self.finish()
                table.make_room()
                count = table.demand(wanted, DEMAND)
            claimed, misses = claimed + misses[:count], misses[count:]
            if not (misses or all_asked):
                read_ahead()
                all_asked = True
            arrivals = {key: table.arrival(key) for key in claimed}
            wave = next_wave(arrivals, self._overlaps(pool), joined)
            claimed = list(filterfalse(set(wave).__contains__, claimed))
            yield wave, not (claimed or misses)
            # The newest wave keeps the device busy while the slots of the others are refilled.
            if misses or len(self.running) > 2:
                self.finish(spared=1)

    def _overlaps(self, pool: Pool) -> bool:
        slow = pool.table.mean_read_seconds >= SLOW_READ_SECONDS
        return slow and self._backend.computes_while_reading


def next_wave(arrivals: dict[int, float], one_by_one: bool, joined: int = 1) -> list[int]:
    """The experts that are here. If they are too few for a wave, also those that come next."""
    here = [key for key, began in arrivals.items() if not began]
    coming = sorted((key for key, began in arrivals.items() if began), key=arrivals.__getitem__)
    return here[: joined * WAVE] + coming[: max(0, (1 if one_by_one else WAVE) - len(here))]
