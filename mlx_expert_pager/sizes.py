"""Sizes as people type them."""

import math
import re

import psutil

from .errors import UsageError

_SIZE = re.compile(r"(\d+(?:[.,]\d*)?|[.,]\d+)\s*(?:(%)|([kmgt])(i?)b?|(b))?", re.IGNORECASE)


def parse_size(size: str | float, whole: int | None = None) -> int:
    """Bytes. A number is bytes already; a percentage is of `whole`, by default the RAM."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip())
        if not match:
            raise UsageError(f"{size!r} is not a size. Write it like 8GB, 7.5GiB, 512MB or 50%.")
        number, percent, prefix, binary, plain = match.groups()
        if not (percent or prefix or plain):
            raise UsageError(f"The size {size!r} needs a unit, as in {number}GB or {number}MB.")
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):
            raise UsageError(
                f"The comma in {size!r} could mark thousands or decimals. Drop it, or use a dot."
            )
        value = float(number.replace(",", "."))
        if percent and value > 100:
            raise UsageError(f"{size!r} is more than there is. Use at most 100%.")
        if percent:
            value *= (whole or psutil.virtual_memory().total) / 100
        elif prefix:
            value *= (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    else:
        value = size
    if not isinstance(value, (int, float)) or not math.isfinite(value) or value < 1:
        raise UsageError(f"The size {size!r} must be above zero, like 8GB.")
    return round(value)


def spell_up(count: int) -> str:
    """A size that can be typed back, and is no smaller than `count`."""
    if count > 10**9:
        return f"{math.ceil(count / 1e7) / 100:g}GB"
    return f"{math.ceil(count / 1e6)}MB"
