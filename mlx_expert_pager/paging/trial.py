"""Deciding by measurement whether something that is there for speed pays on this machine, now."""

from dataclasses import dataclass

LAPSE = 256  # Steps that others wait for a trial which has stopped getting any.


class Trials:
    """Lets one of a model's trials compare at a time, since each would disturb the others' times.
    They all belong to the thread that runs the model."""

    def __init__(self) -> None:
        self._comparing: Trial | None = None
        self._refused = 0

    def may_compare(self, trial: "Trial") -> bool:
        if self._comparing in (None, trial) or self._refused >= LAPSE:
            self._comparing, self._refused = trial, 0
        else:
            self._refused += 1
        return self._comparing is trial

    def decided(self) -> None:
        self._comparing = None


@dataclass
class _Sample:
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Trial:
    """Alternates on and off until one leads, then keeps that, for longer each time it wins.

    Each sample's time for a token is compared with the other way's last, and only who won counts.
    So neither a page fault nor a drifting speed decides it, and on a busy machine the trial takes
    longer instead of guessing.
    """

    def __init__(
        self,
        trials: Trials,
        mode: str,
        lead: int,
        rest: int,
        steps: int = 1,
        tokens: int = 1,
        untimed: int = 0,
    ):
        """`mode` is on, off or auto. A way wins with a `lead` of so many samples, and is then kept
        for at least `rest` tokens. A sample has at least so many `steps` and `tokens`, and follows
        `untimed` steps, whose time may still be the other way's."""
        self.on = mode != "off"
        self._trials, self._automatic = trials, mode == "auto"
        self._lead, self._first_rest, self._rest = lead, rest, rest
        self._steps, self._tokens, self._untimed = steps, tokens, untimed
        self._winner: bool | None = None
        self._resting = 0
        self._start()

    def record(self, seconds: float, tokens: int = 1, on: bool | None = None) -> None:
        """One step. Give `on` for a step that had no choice: its time still shows that way's."""
        on = self.on if on is None else on
        if not self._automatic or self._resting > 0:
            self._resting -= tokens
            return
        if on == self.on and not self._trials.may_compare(self):
            return
        sample = self._samples[on]
        sample.steps += 1
        if sample.steps > self._untimed:
            sample.tokens, sample.seconds = sample.tokens + tokens, sample.seconds + seconds
        if sample.steps >= self._untimed + self._steps and sample.tokens >= self._tokens:
            self._costs[on], self._samples[on] = sample.seconds / sample.tokens, _Sample()
            if on == self.on:
                self._compare()

    def keep(self, on: bool) -> None:
        """As if that way had won."""
        again, first = on == self._winner, self._first_rest
        self._rest = min(2 * self._rest, 16 * first) if again else first
        self.on, self._winner, self._resting = on, on, self._rest
        self._start()

    def _compare(self) -> None:
        if len(self._costs) == 2:
            self._score += 1 if self._costs[True] < self._costs[False] else -1
        self.on = not self.on
        if abs(self._score) >= self._lead:
            self.keep(self._score > 0)
            self._trials.decided()

    def _start(self) -> None:
        self._score = 0  # The wins of on, less those of off.
        self._costs: dict[bool, float] = {}  # Seconds a token, in each way's last sample.
        self._samples = {True: _Sample(), False: _Sample()}
