"""Errors whose message is fit to show a user."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager

from shard_tools.errors import ShardError, explain

CLOSED = "This session is closed. Open a new one."
# How MLX's allocators and the GPUs' drivers word it. All of them raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|insufficient memory|unable to allocate|\[metal::malloc\]", re.IGNORECASE
)
_GPU_TIMEOUT = re.compile(r"GPU ?Timeout|Impacting ?Interactivity|ErrorTimeout", re.IGNORECASE)
_GPU_LOST = re.compile(r"Submissions ?Ignored", re.IGNORECASE)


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


class TowerNotHere(UsageError):
    """A picture needs the vision tower, and this process may not download it."""


class AnswerError(PagerError, ValueError):
    """A reply has no whole answer that follows its schema."""


class ToolError(PagerError):
    """Raised by a tool or by `approve`, it gives the model its message as the call's result."""


class Cancelled(PagerError):
    """Unwinds a cancelled reply. A Session catches it, and gives the finish reason "cancelled"."""


class GateGaveUp(PagerError):
    """A decode step did not get its experts in time, or at all. The Runner takes it again with
    synchronous routing, which waits for as long as it must and knows why a read fails."""


class GpuTimeout(PagerError):
    """macOS ended GPU work that took too long. The Runner takes the step again."""


class GpuLost(PagerError):
    """macOS no longer runs this process's GPU work."""


def unknown_option(name: str, known: list[str]) -> UsageError:
    likely = difflib.get_close_matches(name, known, 1)
    way_out = f"Did you mean {likely[0]!r}?" if likely else f"There are {', '.join(known)}."
    return UsageError(f"There is no option called {name!r}. {way_out}")


@contextmanager
def translated() -> Iterator[None]:
    """Callers catch one type, whichever layer failed."""
    try:
        yield
    except ShardError as error:
        raise PagerError(str(error)) from error
    except OSError as error:
        raise PagerError(explain(error)) from error
    except (RuntimeError, MemoryError) as error:
        if _GPU_LOST.search(str(error)):
            raise GpuLost(
                "macOS ignores this process's GPU work, after earlier GPU errors. Restart mep."
            ) from error
        if _GPU_TIMEOUT.search(str(error)):
            raise GpuTimeout(
                "macOS stopped the GPU's work because it took too long. Try again with a lower "
                "prefill_chunk in the settings file, or with fewer programs that use the GPU."
            ) from error
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise BudgetError(
            "This machine ran out of memory. Close other programs, or use a lower --budget."
        ) from error
