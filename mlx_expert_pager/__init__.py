"""Run mixture-of-experts models within a memory budget, by paging their experts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import AnswerError, BudgetError, Cancelled, ContextError, PagerError, ToolError

if TYPE_CHECKING:
    from .api.load import load, stats
    from .api.mcp import mcp_tools
    from .api.session import Conversation, Session
    from .api.stream import Stream
    from .chat.replies import Chunk, Reply, Score, TokenLogprob, ToolCall

__version__ = "0.1.0"
__all__ = [
    "AnswerError",
    "BudgetError",
    "Cancelled",
    "Chunk",
    "ContextError",
    "Conversation",
    "PagerError",
    "Reply",
    "Score",
    "Session",
    "Stream",
    "TokenLogprob",
    "ToolCall",
    "ToolError",
    "load",
    "mcp_tools",
    "stats",
]

_HOMES = {
    **dict.fromkeys(("load", "stats"), "api.load"),
    **dict.fromkeys(("Session", "Conversation"), "api.session"),
    **dict.fromkeys(("Chunk", "Reply", "Score", "TokenLogprob", "ToolCall"), "chat.replies"),
    "Stream": "api.stream",
    "mcp_tools": "api.mcp",
}


if not TYPE_CHECKING:  # So that a user's type checker catches a misspelled name.

    def __getattr__(name: str) -> Any:
        # Imported on first use, so that `mep --help` doesn't wait for MLX.
        if name in _HOMES:
            return getattr(import_module(f".{_HOMES[name]}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
