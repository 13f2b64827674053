"""MLX's limits, which are the whole process's although each model has a plan of its own."""

import threading
from dataclasses import dataclass

import mlx.core as mx

from shard_tools.formats.arrays import set_cache_limit

from ..backends import Backend
from .ledger import Ledger
from .plan import Plan


@dataclass(frozen=True)
class _Limits:
    arrays: int  # Past this, MLX finishes queued work before it allocates for more.
    cache: int
    wired: int


_lock = threading.Lock()
_wanted: dict[object, _Limits] = {}  # By each live model, oldest first.
_released: list[object] = []
_HOST = object()  # Stands for the limits that the program had before any model.


class MlxLimits:
    """The limits that one model wants, once its trunk is loaded. The newest model's apply, since
    its plan counted the older ones as memory in use. A model without a budget sets none."""

    def __init__(self, ledger: Ledger):
        self._ledger, self._backend = ledger, ledger.plan.costs.backend
        self._other_arrays = max(0, mx.get_active_memory() - ledger.statement()["trunk"])
        self._plan: Plan | None = None
        self._slots: list[int] = []

    def follow(self, slots: list[int]) -> None:
        """Cheap unless the plan or the pools' slots have changed."""
        plan = self._ledger.plan
        if plan.budget is None or (plan is self._plan and slots == self._slots):
            return
        self._plan, self._slots, parts = plan, slots, self._ledger.statement()
        # MLX starts to hold work back when half of the workspace is in use.
        ours = plan.budget - parts["interpreter"] - parts["buffers"] - plan.workspace // 2
        weights = parts["trunk"] + parts.get("adapters", 0) + plan.slot_bytes(slots)
        with _lock:
            _wanted[self] = _Limits(self._other_arrays + ours, plan.costs.freed_arrays, weights)
            _wanted.setdefault(_HOST, _apply(self._backend))
        _forget_released(self._backend)

    def before_pass(self, prefill: bool) -> None:
        # mlx-lm's generation loops wire all that they can when they start.
        mx.set_wired_limit(_wired(self._backend))
        if prefill and self._plan:  # A chunk's arrays have other sizes than those that MLX kept.
            self._backend.refresh_cache(self._plan.costs.freed_arrays)

    def release(self) -> None:
        """It never waits: the garbage collector may close a model from inside `follow`."""
        _released.append(self)
        _forget_released(self._backend)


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


def _apply(backend: Backend) -> _Limits:
    """Returns the limits that held until now."""
    models = [limits for owner, limits in list(_wanted.items()) if owner is not _HOST]
    limits = models[-1] if models else _wanted[_HOST]
    wired = _wired(backend) if models else limits.wired
    return _Limits(
        mx.set_memory_limit(limits.arrays), set_cache_limit(limits.cache), mx.set_wired_limit(wired)
    )


def _wired(backend: Backend) -> int:
    """The weights of every model that has a budget."""
    weights = sum(limits.wired for owner, limits in list(_wanted.items()) if owner is not _HOST)
    return min(weights, backend.may_wire())
