"""Split a mixture-of-experts checkpoint into a trunk and per-expert shards, and publish them."""

from importlib import import_module
from typing import Any

from .errors import ShardError

__all__ = ["ShardError", "push", "shard"]

_HOMES = {"shard": "split", "push": "publish"}


def __getattr__(name: str) -> Any:
    # Imported on first use: MLX and the hub client take seconds to load.
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
