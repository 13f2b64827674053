"""Holding every engine of this process still, as Ctrl-Z must. It imports no MLX."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .engine import Engine

engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@contextmanager
def all_between_steps() -> Iterator[None]:
    with ExitStack() as stack:
        for engine in list(engines):
            stack.enter_context(engine.between_steps())
        yield
