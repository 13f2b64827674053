"""MLX's limits, which are the whole process's although each model has a plan of its own."""

import threading
from dataclasses import dataclass

import mlx.core as mx

from ..backends import Backend


@dataclass(frozen=True)
class Limits:
    arrays: int  # Past this, MLX finishes queued work before it allocates for more.
    cache: int
    wired: int


# Reentrant, because the garbage collector may close a model while this thread is in here.
_lock = threading.RLock()
_wanted: dict[object, Limits] = {}  # By each live model, oldest first.
_HOST = object()  # Stands for the limits that the program had before any model.


def hold(owner: object, limits: Limits, backend: Backend) -> None:
    """The newest model's limits apply: its plan counted the older ones as memory in use."""
    with _lock:
        _wanted[owner] = limits
        _wanted.setdefault(_HOST, _apply(backend))


def release(owner: object, backend: Backend) -> None:
    with _lock:
        if _wanted.pop(owner, None):
            _apply(backend)
            if len(_wanted) == 1:
                _wanted.clear()


def _apply(backend: Backend) -> Limits:
    """Returns the limits that held until now."""
    models = [limits for owner, limits in list(_wanted.items()) if owner is not _HOST]
    limits = models[-1] if models else _wanted[_HOST]
    wired = sum(model.wired for model in models) if models else limits.wired
    return Limits(
        mx.set_memory_limit(limits.arrays), mx.set_cache_limit(limits.cache), backend.wire(wired)
    )
