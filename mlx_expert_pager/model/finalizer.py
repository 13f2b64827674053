"""Closing what a model or a Session leaves behind when it is dropped, but not in a forked child,
which has none of the threads that closing or computing would wait for."""

import os
import threading
import weakref
from collections.abc import Callable

from ..errors import PagerError

_loaded_in: int | None = None  # The id of the process that first loaded a model.


def close_with(owner: object, close: Callable[[], None]) -> weakref.finalize:
    global _loaded_in
    _loaded_in = _loaded_in or os.getpid()
    return weakref.finalize(owner, _close_anywhere, close)


def is_forked() -> bool:
    return _loaded_in not in (None, os.getpid())


def refuse_if_forked() -> None:
    if is_forked():
        raise PagerError(
            "This process was forked from one that had loaded a model, and MLX can't run in it. "
            'Start it with multiprocessing\'s "spawn" method.'
        )


def _close_anywhere(close: Callable[[], None]) -> None:
    """The garbage collector may run this on a thread that closing has to wait for."""
    if is_forked():
        return
    if threading.current_thread().name.startswith("mep-"):
        threading.Thread(target=close, daemon=False).start()
    else:
        close()
