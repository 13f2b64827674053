"""Prometheus's text format."""

from collections import Counter

from ..chat.replies import Reply
from ..counters import Stats


class Metrics:
    def __init__(self) -> None:
        self.responses: Counter[int] = Counter()
        self._totals: Counter[str] = Counter()

    def count(self, replies: list[Reply]) -> None:
        for reply in replies:
            self._totals["cancelled"] += reply.finish_reason == "cancelled"
            for name in ("prompt_tokens", "cached_tokens", "generated_tokens"):
                self._totals[name] += getattr(reply.stats, name)

    def render(self, stats: Stats | None, active: int) -> str:
        """`stats` are the loaded model's, and start again with each load."""
        series: dict[str, tuple[str, float]] = {
            "prompt_tokens_total": ("Tokens of prompts.", self._totals["prompt_tokens"]),
            "cached_tokens_total": (
                "Prompt tokens that were reused.",
                self._totals["cached_tokens"],
            ),
            "generated_tokens_total": ("Tokens generated.", self._totals["generated_tokens"]),
            "cancelled_total": ("Replies that were cut off.", self._totals["cancelled"]),
            "active_requests": ("Requests running or queued.", active),
        }
        if stats:
            series |= {
                "hits_total": ("Expert uses that needed no read.", stats.hits),
                "misses_total": ("Expert uses that needed a read.", stats.misses),
                "prefetched_total": ("Experts read ahead of need.", stats.prefetched),
                "read_bytes_total": ("Expert bytes from disk.", stats.bytes_read),
                "fetched_bytes_total": ("Expert bytes from the hub.", stats.bytes_fetched),
                "resident_fraction": ("The share of experts with a slot.", stats.resident_fraction),
                "peak_memory_bytes": ("The process's peak memory.", stats.peak_memory_bytes),
            }
        lines = ["# HELP mep_responses_total Responses.", "# TYPE mep_responses_total counter"]
        lines += [f'mep_responses_total{{status="{s}"}} {n}' for s, n in self.responses.items()]
        for name, (meaning, value) in series.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [
                f"# HELP mep_{name} {meaning}",
                f"# TYPE mep_{name} {kind}",
                f"mep_{name} {value}",
            ]
        return "\n".join(lines) + "\n"
