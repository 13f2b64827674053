"""Run mixture-of-experts models within a memory budget, by paging their experts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BudgetError, Cancelled, ContextError, PagerError

if TYPE_CHECKING:
    from .agent.replies import Chunk, Reply, ToolCall
    from .agent.session import Conversation, Session
    from .runtime.loading import load, stats

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "Cancelled",
    "Chunk",
    "ContextError",
    "Conversation",
    "PagerError",
    "Reply",
    "Session",
    "ToolCall",
    "load",
    "stats",
]

_HOMES = {
    **dict.fromkeys(("load", "stats"), "runtime.loading"),
    **dict.fromkeys(("Session", "Conversation"), "agent.session"),
    **dict.fromkeys(("Chunk", "Reply", "ToolCall"), "agent.replies"),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `mep --help` doesn't wait for MLX.
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
