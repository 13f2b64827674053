"""Run mixture-of-experts models within a memory budget, by paging their experts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BudgetError, Cancelled, ContextError, PagerError

if TYPE_CHECKING:
    from .api.load import load, stats
    from .api.session import Conversation, Session
    from .chat.replies import Chunk, Reply, ToolCall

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
    **dict.fromkeys(("load", "stats"), "api.load"),
    **dict.fromkeys(("Session", "Conversation"), "api.session"),
    **dict.fromkeys(("Chunk", "Reply", "ToolCall"), "chat.replies"),
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `mep --help` doesn't wait for MLX.
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
