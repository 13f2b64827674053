"""Everything that can be asked of a load, checked in one place."""

import os
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from shard_tools.files import data_home, read_state, write_json

from ..errors import UsageError
from ..sizes import parse_size
from . import machine

MODES = ("auto", "on", "off")
# What `mep tune` searches, and the values that hold until it has.
TUNABLE: dict[str, Any] = {
    "readers": 8,
    "bypass_cache": False,
    "lookahead": "auto",
    "prefill_chunk": 2048,
    "pool_scale": 1.0,
    # A GPU idles while a paged layer waits for its router, so whole layers pay sooner there.
    "paged_share": 0.8 if machine.backend() == "cpu" else 0.5,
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

    @classmethod
    def of(cls, **given: Any) -> "Options":
        if unknown := given.keys() - {field.name for field in fields(cls)}:
            raise UsageError(f"There is no option called {min(unknown)!r}. See docs/python.md.")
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
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise UsageError(f"{name} is {value!r}; it must be from {least} to {most}.")
        for name in ("lookahead", "speculation"):
            if isinstance(value := getattr(self, name), bool):
                object.__setattr__(self, name, "on" if value else "off")
        choices = {
            "kv_bits": (4, 8),
            "policy": ("task", "lru"),
            "kernels": ("fast", "mlx"),
            "lookahead": MODES,
            "speculation": MODES,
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
        _ = self.disk_budget_bytes

    @property
    def budget_bytes(self) -> int | None:
        automatic = self.budget is None or str(self.budget).strip().lower() == "auto"
        return None if automatic or self.budget is None else parse_size(self.budget)

    @property
    def disk_budget_bytes(self) -> int | None:
        return None if self.disk_budget is None else parse_size(self.disk_budget)

    def setting(self, name: str) -> Any:
        value = getattr(self, name)
        return TUNABLE[name] if value is None else value

    def tuned(self, key: str) -> "Options":
        """With what `mep tune` saved for this model and machine, wherever nothing was asked."""
        saved = (read_state(_tuning_path(key)) or {}).get("settings", {})
        try:
            usable = {k: v for k, v in saved.items() if k in TUNABLE and getattr(self, k) is None}
            if self.kernels == "mlx":
                usable.pop("threads", None)
            return replace(self, **usable)
        except (UsageError, AttributeError):
            return self


def check_task(task: str | None) -> str | None:
    if task is None or str(task).lower() == "auto":
        return None
    if not isinstance(task, str) or not re.fullmatch(r"\w[\w-]{0,39}", task):
        raise UsageError(f"{task!r} can't name a task. Use up to 40 letters, digits, - and _.")
    return task.lower()


def save_tuning(key: str, settings: dict[str, Any]) -> None:
    """Settings that it leaves out keep what an earlier search found."""
    settings = (read_state(_tuning_path(key)) or {}).get("settings", {}) | settings
    write_json(_tuning_path(key), {"version": 1, "settings": settings})


def _tuning_path(key: str) -> Path:
    return data_home() / "tuned" / f"{key}.json"
