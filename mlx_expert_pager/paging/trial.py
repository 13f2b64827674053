"""Deciding by measurement whether an optimisation pays on this machine, right now."""


class Trial:
    """Alternates on and off until one leads, then keeps that, for longer each time it wins.

    Each step is compared with the one before, and only who won counts. So neither a page fault nor
    a drifting speed decides it, and on a busy machine the trial takes longer instead of guessing.

    It owns the score, and belongs to the thread that runs the model.
    """

    def __init__(self, mode: str, lead: int, rest: int):
        self.on = mode != "off"
        self._automatic = mode == "auto"
        self._lead, self._first_rest, self._rest = lead, rest, rest
        self._score = 0  # The wins of on, less those of off.
        self._last_cost: float | None = None
        self._resting = 0
        self._winner: bool | None = None

    def record(self, cost: float) -> None:
        """What a step cost under the present value of `on`."""
        if not self._automatic:
            return
        if self._resting:
            self._resting -= 1
            return
        if self._last_cost is not None:
            self._score += 1 if (cost < self._last_cost) == self.on else -1
        self.on, self._last_cost = not self.on, cost
        if abs(self._score) >= self._lead:
            self.on = self._score > 0
            again = self.on == self._winner
            self._rest = min(2 * self._rest, 16 * self._first_rest) if again else self._first_rest
            self._winner, self._resting = self.on, self._rest
            self._score, self._last_cost = 0, None
