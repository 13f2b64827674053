"""MLX's limits, which are the whole process's although each model has a plan of its own."""

import threading
from dataclasses import dataclass

import mlx.core as mx

from shard_tools.formats.arrays import set_cache_limit

from ..backends import Backend


@dataclass(frozen=True)
class Limits:
    arrays: int  # Past this, MLX finishes queued work before it allocates for more.
    cache: int
    wired: int


_lock = threading.Lock()
_wanted: dict[object, Limits] = {}  # By each live model, oldest first.
_released: list[object] = []
_HOST = object()  # Stands for the limits that the program had before any model.


def hold(owner: object, limits: Limits, backend: Backend) -> None:
    """The newest model's limits apply: its plan counted the older ones as memory in use."""
    with _lock:
        _wanted[owner] = limits
        _wanted.setdefault(_HOST, _apply(backend))
    _forget_released(backend)


def release(owner: object, backend: Backend) -> None:
    """It never waits: the garbage collector may close a model from inside `hold`."""
    _released.append(owner)
    _forget_released(backend)


def _forget_released(backend: Backend) -> None:
    while _released and _lock.acquire(blocking=False):
        try:
            if _released and (owner := _released.pop()) in _wanted:
                del _wanted[owner]
                _apply(backend)
                if len(_wanted) == 1:
                    _wanted.clear()
        finally:
            _lock.release()


def _apply(backend: Backend) -> Limits:
    """Returns the limits that held until now."""
    models = [limits for owner, limits in list(_wanted.items()) if owner is not _HOST]
    limits = models[-1] if models else _wanted[_HOST]
    wired = sum(model.wired for model in models) if models else limits.wired
    return Limits(
        mx.set_memory_limit(limits.arrays), set_cache_limit(limits.cache), backend.wire(wired)
    )
