"""MLX starts a thread for each CPU stream and never ends it, so streams are used again."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

_spare: list[mx.Stream] = []


@contextmanager
def borrowed_stream() -> Iterator[None]:
    """Around all that a model's thread does. Otherwise MLX would make it a stream of its own."""
    try:
        stream = _spare.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(stream)
    yield
    mx.synchronize(stream)
    mx.clear_streams()
    _spare.append(stream)
