"""One request for a reply, checked before it is queued."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..errors import UsageError, unknown_option
from ..placement.classifier import check_task
from .tools import Tool, has_flag, schema_of

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MAX_STOPS = 32
_RANGES = {
    "max_tokens": (1, math.inf),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, math.inf),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 2**64),
    "max_tool_rounds": (0, 1000),
    "reasoning_budget": (0, math.inf),
}
_WHOLE = ("max_tokens", "top_k", "seed", "max_tool_rounds", "reasoning_budget")


@dataclass
class Request:
    """docs/python.md describes each option."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    task: str | None = None
    thinking: bool | None = None
    tools: Sequence[Tool] = ()
    tool_choice: str = "auto"
    max_tool_rounds: int = 8
    schema: dict[str, Any] | None = None
    continue_last: bool = False
    adapter: str | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    strict: bool = False
    prefill_only: bool = False
    break_loops: bool = False
    store: bool = True
    cache_salt: str | None = None
    coarse_reuse: bool = False

    @classmethod
    def of(cls, **given: Any) -> "Request":
        """None stands for the default."""
        if "temp" in given:  # mlx-lm's and the command line's name.
            given["temperature"] = given.pop("temp")
        if unknown := given.keys() - {field.name for field in fields(cls)}:
            raise unknown_option(min(unknown), [field.name for field in fields(cls)])
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value, kinds = getattr(self, name), (int,) if name in _WHOLE else (int, float)
            if value is not None and not (type(value) in kinds and least <= value <= most):
                span = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                kind = "whole number" if name in _WHOLE else "number"
                raise UsageError(f"{name} is {value!r}; it must be a {kind} {span}.")
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(self.stop, Sequence) or not all(isinstance(s, str) for s in self.stop):
            raise UsageError("stop must be a string or a list of strings.")
        if len(self.stop) > MAX_STOPS or any(len(stop) > 1000 for stop in self.stop):
            raise UsageError(f"Give at most {MAX_STOPS} stop strings of 1000 characters each.")
        if self.schema is not None and not isinstance(self.schema, dict):
            raise UsageError("schema must be a JSON schema, as a dict.")
        if not isinstance(self.tools, (list, tuple)):
            raise UsageError("tools must be a list of functions or JSON schemas.")
        if not isinstance(self.store, bool):
            raise UsageError("store must be true or false.")
        if not isinstance(self.cache_salt, (str, type(None))):
            raise UsageError("cache_salt must be a string.")
        self.task = check_task(self.task)
        self.schemas = [schema_of(tool) for tool in self.tools]
        self.names = [schema["function"]["name"] for schema in self.schemas]
        allowed = ["auto", "none", *(["required", *self.names] if self.names else [])]
        if self.tool_choice not in allowed:
            raise UsageError(f"tool_choice is {self.tool_choice!r}; choose {', '.join(allowed)}.")
        if self.reasoning_effort not in (None, "none", *EFFORTS):
            choices = ", ".join(("none", *EFFORTS))
            raise UsageError(f"reasoning_effort is {self.reasoning_effort!r}; choose {choices}.")
        if not isinstance(self.chat_template_kwargs, (dict, type(None))):
            raise UsageError("chat_template_kwargs must be a dict.")
        self.parameters = {s["function"]["name"]: s["function"]["parameters"] for s in self.schemas}
        self.strict_tools = {n for n, t in zip(self.names, self.tools) if has_flag(t, "strict")}

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        if self.thinking is None and self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.thinking

    @property
    def listed(self) -> list[dict[str, Any]]:
        """The tools that the prompt lists."""
        shown = (s for s, t in zip(self.schemas, self.tools) if not has_flag(t, "defer_loading"))
        return [] if self.tool_choice == "none" else list(shown)

    @property
    def callable(self) -> list[str]:
        """The names of the tools that the reply may call."""
        return [name for name in self.parameters if self.tool_choice in ("auto", "required", name)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def shaped(self) -> bool:
        """Whether the answer must be JSON or a call, and so can't be free text."""
        return self.must_call or self.schema is not None

    def holds(self, tool: str) -> bool:
        """Whether a call's arguments are held to their schema."""
        return self.must_call or tool in self.strict_tools
