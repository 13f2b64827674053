"""`mep tune`: try each setting against the best so far, and keep only clear gains."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from shard_tools import report

from ..api.session import Session
from ..backends import Backend, FastCpuBackend
from ..backends.fast_cpu import default_threads, usable_cores
from ..model.spec import Name
from ..options import TUNABLE, Options
from ..placement.classifier import examples

# Those that most often matter come first, in case time runs out.
CANDIDATES = (
    ("lookahead", "off"),
    ("readers", 4),
    ("bypass_cache", True),
    ("pool_scale", 0.85),
    ("prefill_chunk", 256),
    ("speculation", "off"),
    ("readers", 16),
    ("paged_share", 0.5),
    ("paged_share", 0.8),
    ("lookahead", "on"),
    ("speculation", "on"),
)
PAIRS = 4
STUDENT = 3.18  # Two-sided 95%, for so many pairs.
LEAST_GAIN = 0.02
Settings = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    name: str
    value: Any
    gain: float  # The share of time saved.
    noise: float
    kept: bool


def candidates(options: Options, backend: Backend) -> list[tuple[str, Any]]:
    """The settings and values to try, leaving alone what `options` asks for."""
    counts: list[int] = []
    if isinstance(backend, FastCpuBackend):
        cores = usable_cores()
        # One less than all leaves a core to Python and the readers.
        counts = sorted({cores, cores - 1, cores // 2, cores // 4} - {0, default_threads()})
    asked = {name for name in TUNABLE if getattr(options, name) is not None}
    asked |= {"pool_scale"} if options.resident else set()
    every = [*(("threads", count) for count in reversed(counts)), *CANDIDATES]
    usual = _defaults(backend)
    return [(name, value) for name, value in every if name not in asked and value != usual[name]]


def _defaults(backend: Backend) -> Settings:
    threads = default_threads() if isinstance(backend, FastCpuBackend) else None
    return TUNABLE | {"paged_share": backend.paged_share, "threads": threads}


def search(
    measure: Callable[[Settings], float | None], trials: Sequence[tuple[str, Any]]
) -> tuple[Settings, list[Finding]]:
    """`measure` gives seconds, or None once the time is up."""
    best, findings = dict(TUNABLE), list[Finding]()
    for name, value in trials:
        trial, gains = best | {name: value}, []
        for pair in range(PAIRS):
            # The order alternates, so that drift favours neither.
            times = [measure(s) for s in ((best, trial) if pair % 2 else (trial, best))]
            if not (times[0] and times[1]):
                return best, findings
            gains.append(math.log(times[0] / times[1]) * (1 if pair % 2 else -1))
            if len(gains) == 2 and max(gains) < 0:
                break
        gain, noise = fmean(gains), STUDENT * stdev(gains) / math.sqrt(len(gains))
        kept = len(gains) == PAIRS and gain > max(noise, LEAST_GAIN)
        findings.append(Finding(name, value, 1 - math.exp(-gain), noise, kept))
        best = trial if kept else best
    return best, findings


def stopwatch(
    model: Name, options: Settings, seconds: float, tokens: int, backend: Backend
) -> Callable[[Settings], float | None]:
    """Times a fresh load's answer to one fixed prompt."""
    began = time.monotonic()
    prompt = "\n".join(examples("knowledge")[: 1 + tokens // 8])

    def measure(settings: Settings) -> float | None:
        report.progress("Tuning", min(time.monotonic() - began, seconds), seconds, "s")
        if time.monotonic() - began >= seconds:
            return None
        # Every setting is spelled out, or an earlier search's would fill in.
        settings = _defaults(backend) | {k: v for k, v in settings.items() if v is not None}
        with Session(
            model, **{**settings, **options, "learn": False, "sampling": "greedy"}
        ) as session:
            alarm = threading.Timer(max(0, began + seconds - time.monotonic()), session.cancel)
            alarm.daemon = True
            alarm.start()
            start = time.perf_counter()
            reply = session.complete(prompt[: session.context // 2], max_tokens=tokens).result()
            alarm.cancel()
            return None if reply.finish_reason == "cancelled" else time.perf_counter() - start

    return measure
