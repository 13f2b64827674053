"""The counters that programs and commands read."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stats:
    """Counters since the load. Hits and misses count the router's demands only."""

    hits: int
    misses: int
    prefetched: int
    foreseen: int
    bytes_read: int
    bytes_fetched: int
    resident_fraction: float
    peak_memory_bytes: int
    # Of experts, in the steps that `router_bias` applied to: all, and those that it changed.
    biased_choices: int = field(default=0, kw_only=True)
    changed_choices: int = field(default=0, kw_only=True)

    @property
    def changed_fraction(self) -> float:
        return self.changed_choices / max(1, self.biased_choices)

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)
