"""Everything that can be asked of a load, checked in one place."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from .errors import UsageError, unknown_option
from .placement.classifier import check_task
from .sizes import parse_size

MODES = ("auto", "on", "off")
MAX_PARALLEL = 16
NO_ADAPTER = "none"  # What a request names to get the bare model, whatever its task.
# What `mep tune` searches, and the values that hold until it has.
TUNABLE: dict[str, Any] = {
    "readers": 8,
    "bypass_cache": False,
    "lookahead": "auto",
    "prefill_chunk": 2048,
    "pool_scale": 1.0,
    "paged_share": None,  # The backend's.
    "speculation": "auto",
    "threads": None,  # As many as suit the machine.
}


@dataclass(frozen=True)
class Options:
    """docs/python.md describes each."""

    budget: str | int | None = None
    resident: float | None = None
    context: int | None = None
    bits: int | None = None
    kv_bits: int | None = None
    task: str | None = None
    policy: str = "task"
    revision: str | None = None
    disk_budget: str | int | None = None
    on_demand: bool = False
    trust_remote_code: bool = False
    trace: str | os.PathLike[str] | None = None
    learn: bool = True
    draft_model: str | os.PathLike[str] | None = None
    readers: int | None = None
    bypass_cache: bool | None = None
    lookahead: str | bool | None = None
    prefill_chunk: int | None = None
    pool_scale: float | None = None
    paged_share: float | None = None
    speculation: str | bool | None = None
    kernels: str | None = None
    threads: int | None = None
    one_graph: str | bool | None = None
    prompt_cache: str | int | None = None
    parallel: int | None = None
    sampling: str | None = None
    adapters: Mapping[str, str | os.PathLike[str]] | None = None
    distributed: bool = False

    @classmethod
    def of(cls, **given: Any) -> "Options":
        if unknown := given.keys() - {field.name for field in fields(cls)}:
            raise unknown_option(min(unknown), [field.name for field in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        if self.budget_bytes is not None and self.resident is not None:
            raise UsageError("Give a budget or a resident fraction, not both.")
        for name in ("resident", "pool_scale", "paged_share"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, (int, float)) and 0 < value <= 1):
                raise UsageError(f"{name} is {value!r}; it must be above 0 and at most 1.")
        for name, least, most in (
            ("context", 2, 2**24),
            ("readers", 1, 64),
            ("threads", 1, 256),
            ("prefill_chunk", 1, 8192),
            ("parallel", 1, MAX_PARALLEL),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise UsageError(f"{name} is {value!r}; it must be from {least} to {most}.")
        for name in ("lookahead", "speculation", "one_graph"):
            if isinstance(value := getattr(self, name), bool):
                object.__setattr__(self, name, "on" if value else "off")
        choices = {
            "kv_bits": (3, 4, 8),
            "policy": ("task", "lru"),
            "kernels": ("fast", "mlx"),
            "lookahead": MODES,
            "speculation": MODES,
            "one_graph": MODES,
            "sampling": ("model", "greedy"),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) is not None and value not in allowed:
                raise UsageError(f"{name} is {value!r}; choose {' or '.join(map(str, allowed))}.")
        if self.threads and self.kernels == "mlx":
            raise UsageError(
                "threads is for the fast kernels, and MLX's use one core. Drop it, or choose "
                "the fast kernels."
            )
        object.__setattr__(self, "task", check_task(self.task))
        if self.trace and not os.access(Path(self.trace).expanduser().absolute().parent, os.W_OK):
            raise UsageError(
                f"The trace {self.trace} can't be written. Check that its folder exists."
            )
        if self.trace and Path(self.trace).expanduser().is_dir():
            raise UsageError(f"The trace {self.trace} is a folder. Name a file in it.")
        if self.distributed and self.one_graph == "on":
            raise UsageError("Ranks exchange rows at every layer, so one_graph can't be on.")
        self._check_adapters()
        _ = self.disk_budget_bytes, self.prompt_cache_bytes

    def _check_adapters(self) -> None:
        if not isinstance(self.adapters, Mapping | None):
            raise UsageError('adapters gives each name a path, as in {"code": "adapters/code"}.')
        for name, path in (self.adapters or {}).items():
            if not (isinstance(name, str) and name.strip()) or name == NO_ADAPTER:
                raise UsageError(f"{name!r} can't name an adapter. Choose another name.")
            if not (isinstance(path, str | os.PathLike) and os.fspath(path)):
                raise UsageError(f"The adapter {name!r} needs the path of its folder.")

    @property
    def budget_bytes(self) -> int | None:
        automatic = self.budget is None or str(self.budget).strip().lower() == "auto"
        return None if automatic or self.budget is None else parse_size(self.budget)

    @property
    def disk_budget_bytes(self) -> int | None:
        return None if self.disk_budget is None else parse_size(self.disk_budget)

    @property
    def prompt_cache_bytes(self) -> int:
        """Zero if it is off."""
        given, word = self.prompt_cache, str(self.prompt_cache).strip().lower()
        if word in ("on", "true"):
            raise UsageError("The prompt cache needs a size, such as 10GB, or off.")
        return 0 if not given or word in ("off", "0") else parse_size(given)

    def setting(self, name: str) -> Any:
        value = getattr(self, name)
        return TUNABLE[name] if value is None else value

    def tuned(self, saved: Any) -> "Options":
        """With the settings that `mep tune` saved, wherever nothing was asked."""
        try:
            usable = {k: v for k, v in saved.items() if k in TUNABLE and getattr(self, k) is None}
            if self.kernels == "mlx":
                usable.pop("threads", None)
            if self.draft_model:  # What was timed is drafting without one.
                usable.pop("speculation", None)
            return replace(self, **usable)
        except (UsageError, AttributeError):
            return self
