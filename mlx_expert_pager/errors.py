"""Errors whose message is fit to show a user."""

from collections.abc import Iterator
from contextlib import contextmanager

from shard_tools.errors import ShardError, explain


class PagerError(Exception):
    """The base of everything that mep raises on purpose."""


class UsageError(PagerError, ValueError):
    """An argument or a request makes no sense."""


class BudgetError(PagerError):
    """The budget is too small. `min_budget_bytes` would do."""

    def __init__(self, message: str, min_budget_bytes: int = 0):
        super().__init__(message)
        self.min_budget_bytes = min_budget_bytes


class ContextError(UsageError):
    """There are more tokens than the context holds."""


class Cancelled(PagerError):
    """The work was stopped on request."""


@contextmanager
def translated() -> Iterator[None]:
    """Callers catch one type, whichever layer failed."""
    try:
        yield
    except ShardError as error:
        raise PagerError(str(error)) from error
    except OSError as error:
        raise PagerError(explain(error)) from error
