"""Closing what a model or a Session leaves behind when it is dropped."""

import threading
import weakref
from collections.abc import Callable


def close_with(owner: object, close: Callable[[], None]) -> weakref.finalize:
    return weakref.finalize(owner, _close_anywhere, close)


def _close_anywhere(close: Callable[[], None]) -> None:
    """The garbage collector may run this on a thread that closing has to wait for."""
    if threading.current_thread().name.startswith("mep-"):
        threading.Thread(target=close, daemon=False).start()
    else:
        close()
