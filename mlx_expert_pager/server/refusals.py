"""Errors as HTTP statuses, with what the client is told and what the log may hold."""

import re
import traceback

from starlette.requests import ClientDisconnect

from shard_tools import report

from ..chat.prompt import PromptTooLong
from ..errors import BudgetError, ContextError, GpuLost, PagerError, TowerNotHere, UsageError

# A message about a bad request may quote it, but not in its first three words.
_OPENING = re.compile(r"(?:[\w`.]+(?: |$)){0,3}")


class Refusal(Exception):
    """An HTTP error. If the message quotes the request, give a `for_log` that doesn't."""

    def __init__(
        self, status: int, message: str, code: str | None = None, for_log: str | None = None
    ):
        super().__init__(message)
        self.status, self.code, self.for_log = status, code, for_log or message
        self.too_long: PromptTooLong | None = None


def refusal_for(error: Exception, alone: bool = True) -> Refusal:
    """`alone` says that no other request is under way."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ClientDisconnect):
        return Refusal(400, "The client went away.")
    if isinstance(error, ContextError):
        refusal = Refusal(400, str(error), "context_length_exceeded")
        refusal.too_long = error if isinstance(error, PromptTooLong) else None
        return refusal
    if isinstance(error, TowerNotHere):
        return Refusal(400, str(error), "tower_not_here")
    if isinstance(error, UsageError):
        opening = (_OPENING.match(message := str(error)) or [""])[0]
        return Refusal(400, message, for_log=opening if opening == message else f"{opening}…")
    # A BudgetError that names no budget means that the machine is out of memory, which is a 500.
    if isinstance(error, BudgetError) and error.min_budget_bytes:
        if alone:
            return Refusal(413, f"This request needs more memory than the server has. {error}")
        return Refusal(
            429, "Other requests hold the memory that this one needs. Try again shortly."
        )
    if isinstance(error, PagerError):
        return Refusal(503 if isinstance(error, GpuLost) else 500, str(error))
    # Without the error's own message, which may quote the request.
    frames = "".join(traceback.format_tb(error.__traceback__))
    report.log.error("A request failed with %s. Traceback:\n%s", type(error).__name__, frames)
    return Refusal(500, "The server failed. Its log says where.")
