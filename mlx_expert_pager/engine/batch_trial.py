"""Whether replies are faster in a batch or in turns, on this machine, right now.

A batch uses more experts a step than there may be slots to keep. On real routing with a third of
the experts resident, four unrelated replies miss more than twice as often together as apart.
"""

from dataclasses import dataclass

SAMPLE_TOKENS, SAMPLE_STEPS = 32, 8  # The fewest of each that are timed at once.
DISK_BOUND = 0.2  # The share of a batch's time that it waits for reads, from which turns are tried.
# Where a lone reply waits for so much of its time, a batch can win only by sharing experts, which
# its replies seldom do until they choose this share of a layer's between them.
STARVED, SHARING = 2 / 3, 1 / 2
FIRST_REST, LONGEST_REST = 2048, 32768  # Tokens. Trying the slower way costs about fifty.


@dataclass
class _Sample:
    together: bool
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    waited: float = 0.0


class BatchTrial:
    """Keeps the faster way, and tries the other ever more rarely. It owns the timings, and only the
    engine's thread uses it."""

    def __init__(self, chosen_share: float):
        """`chosen_share` is of a layer's experts, by one token."""
        self._chosen_share = chosen_share
        self._together: bool | None = None  # Until two replies first meet.
        self._costs: dict[bool, float] = {}  # Seconds a token, together and apart.
        self._sample = _Sample(False)
        self._starved = False
        self._resting, self._rest = 0, FIRST_REST

    def prefers_batch(self, width: int) -> bool:
        if self._together is None:
            self._together = not self._starved or width * self._chosen_share >= SHARING
            self._resting = FIRST_REST if self._costs else 0
        return self._together

    def record(self, tokens: int, seconds: float, waited: float, comparable: bool) -> None:
        """One decode step, which is `comparable` if it could have been taken either way. A lone
        reply's steps count too, and so spare the first trial."""
        if self._sample.together != (tokens > 1):
            self._sample = _Sample(tokens > 1)
        sample = self._sample
        sample.steps, sample.tokens = sample.steps + 1, sample.tokens + tokens
        sample.seconds, sample.waited = sample.seconds + seconds, sample.waited + waited
        if sample.tokens < SAMPLE_TOKENS or sample.steps < SAMPLE_STEPS:
            return
        way, cost = sample.together, sample.seconds / sample.tokens
        self._costs[way], self._sample = (self._costs.get(way, cost) + cost) / 2, _Sample(way)
        if comparable:
            self._decide(sample)
        else:
            self._starved = sample.waited > STARVED * sample.seconds

    def _decide(self, sample: _Sample) -> None:
        way = sample.together
        self._resting -= sample.tokens
        if way and sample.waited <= DISK_BOUND * sample.seconds:
            return
        if self._resting > 0:
            self._together = min(self._costs, key=self._costs.__getitem__)
        else:
            self._costs.pop(not way, None)
            self._together, self._resting = not way, self._rest
            self._rest = min(2 * self._rest, LONGEST_REST)
