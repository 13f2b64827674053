"""Notes and progress, as records on the `mep` logger. The command line draws them."""

import logging

log = logging.getLogger("mep")


def warn(text: str) -> None:
    """Something the user should know, also when mep is used as a library."""
    log.warning(text)


def inform(text: str) -> None:
    """Something worth a line on the command line only."""
    log.info(text)


def progress(label: str, done: float, total: float, unit: str = "") -> None:
    """Advance the bar called `label`; it goes away when `done` reaches `total`."""
    log.debug("%s: %s of %s", label, done, total, extra={"progress": (label, done, total, unit)})


def size(count: float) -> str:
    """Bytes in decimal units, as disks and budgets are quoted."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            value = count / scale
            return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
    return f"{count:.0f} B"
