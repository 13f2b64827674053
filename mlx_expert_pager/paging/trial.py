"""Deciding by measurement whether an optimisation pays on this machine, right now."""

from statistics import fmean


class Trial:
    """Alternates on and off for a while, then keeps the cheaper, for longer each time it wins.

    It owns the timings, and belongs to the thread that runs the model.
    """

    def __init__(self, mode: str, samples: int, rest: int):
        self.on = mode != "off"
        self._automatic = mode == "auto"
        self._samples, self._first_rest, self._rest = samples, rest, rest
        self._costs: tuple[list[float], list[float]] = ([], [])
        self._resting = 0
        self._winner: bool | None = None

    def record(self, cost: float) -> None:
        """What a step cost under the present value of `on`."""
        if not self._automatic:
            return
        if self._resting:
            self._resting -= 1
            return
        self._costs[self.on].append(cost)
        self.on = not self.on
        if min(map(len, self._costs)) >= self._samples:
            # Without the worst of each, which is often a page fault or a kernel being compiled.
            off, on = (fmean(sorted(costs)[:-1]) for costs in self._costs)
            self.on = on < off
            again = self.on == self._winner
            self._rest = min(2 * self._rest, 16 * self._first_rest) if again else self._first_rest
            self._winner, self._resting, self._costs = self.on, self._rest, ([], [])
