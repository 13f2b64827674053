"""Attention over the caches that are ours: a batch's rows, and rotated ones."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ...backends import stand_ins
from . import rotated, rows

_STAND_INS = SimpleNamespace(attention=rows.attend, quantized_attention=rotated.attend)


def with_our_caches(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a model, whose cache may be one of those. Without this, such a cache is an error."""
    return stand_ins.run(_STAND_INS, functools.partial(model, *args, **kwargs))
