"""The counters that programs and commands read."""

from dataclasses import dataclass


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

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)
