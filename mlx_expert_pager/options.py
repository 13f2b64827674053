"""Everything that can be asked of a load, checked in one place."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from .checks import check_npz_output, checked, must_be, whole
from .errors import UsageError
from .placement.classifier import check_task
from .sizes import parse_size

MAX_PARALLEL = 16
# In standard deviations of a router's scores. docs/router-bias.md has what each value costs.
AUTO_ROUTER_BIAS, MAX_ROUTER_BIAS = 0.75, 2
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

Location = str | InstanceOf[os.PathLike]
Size = Annotated[str | int | float | None, must_be("a size such as 8GB, or a number of bytes")]
Share = Annotated[float | None, must_be("above 0 and at most 1", gt=0, le=1)]
Mode = Annotated[
    Literal["auto", "on", "off", None],
    BeforeValidator(lambda mode: ("on" if mode else "off") if isinstance(mode, bool) else mode),
    must_be("auto, on or off"),
]


def _number_or_word(value: Any) -> Any:
    """As it was typed, or as True or False."""
    if isinstance(value, bool):
        return "auto" if value else "off"
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


@checked
class Options:
    """docs/python.md describes each."""

    budget: Size = None
    resident: Share = None
    context: Annotated[int | None, whole(2, 2**24)] = None
    bits: int | None = None
    kv_bits: Literal[3, 4, 8] | None = None
    task: Annotated[str | None, AfterValidator(check_task)] = None
    policy: Literal["task", "lru"] = "task"
    revision: str | None = None
    disk_budget: Size = None
    on_demand: bool = False
    trust_remote_code: bool = False
    trace: Annotated[Location | None, must_be("the path of a file")] = None
    learn: bool = True
    draft_model: Annotated[Location | None, must_be("a model's name or path")] = None
    readers: Annotated[int | None, whole(1, 64)] = None
    bypass_cache: bool | None = None
    lookahead: Mode = None
    prefill_chunk: Annotated[int | None, whole(1, 8192)] = None
    pool_scale: Share = None
    paged_share: Share = None
    speculation: Mode = None
    kernels: Literal["fast", "mlx"] | None = None
    threads: Annotated[int | None, whole(1, 256)] = None
    one_graph: Mode = None
    prompt_cache: Annotated[str | bool | int | float | None, must_be("a size, or off")] = None
    parallel: Annotated[int | None, whole(1, MAX_PARALLEL)] = None
    sampling: Literal["model", "greedy"] | None = None
    adapters: Annotated[
        Mapping[str, Location] | None, must_be('names with paths, as in {"code": "adapters/code"}')
    ] = None
    distributed: bool = False
    router_bias: Annotated[
        Literal["off", "auto"] | Annotated[float, Field(ge=0, le=MAX_ROUTER_BIAS)] | None,
        BeforeValidator(_number_or_word),
        must_be(f"off, auto or a number from 0 to {MAX_ROUTER_BIAS}"),
    ] = None

    @classmethod
    def of(cls, **given: Any) -> "Options":
        """None stands for the default."""
        known = cls.__dataclass_fields__
        return cls(**{k: v for k, v in given.items() if v is not None or k not in known})

    def __post_init__(self) -> None:
        """The checks that a field's type can't make."""
        if self.budget_bytes is not None and self.resident is not None:
            raise UsageError("Give a budget or a resident fraction, not both.")
        if self.threads and self.kernels == "mlx":
            raise UsageError(
                "threads is for the fast kernels, and MLX's use one core. Drop it, or choose "
                "the fast kernels."
            )
        if self.trace:
            check_npz_output(Path(self.trace).expanduser(), "trace", "experts")
            if not os.access(Path(self.trace).expanduser().absolute().parent, os.W_OK):
                raise UsageError(
                    f"The trace {self.trace} can't be written. Check that its folder exists."
                )
        if self.distributed and self.one_graph == "on":
            raise UsageError("Ranks exchange rows at every layer, so one_graph can't be on.")
        if self.distributed and self.router_bias_strength:
            raise UsageError("router_bias doesn't work across several machines. Leave it out.")
        for name, path in (self.adapters or {}).items():
            if not name.strip() or name == NO_ADAPTER:
                raise UsageError(f"{name!r} can't name an adapter. Choose another name.")
            if not os.fspath(path):
                raise UsageError(f"The adapter {name!r} needs the path of its folder.")
        _ = self.disk_budget_bytes, self.prompt_cache_bytes

    @property
    def budget_bytes(self) -> int | None:
        automatic = self.budget is None or str(self.budget).strip().lower() == "auto"
        return None if automatic or self.budget is None else parse_size(self.budget)

    @property
    def router_bias_strength(self) -> float:
        """Zero if it is off."""
        if isinstance(self.router_bias, float):
            return self.router_bias
        return AUTO_ROUTER_BIAS if self.router_bias == "auto" else 0.0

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
