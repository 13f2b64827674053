"""What pictures take of the budget, and the smallest one that has room for them."""

from shard_tools import report

from ...errors import BudgetError
from ...memory.ledger import Ledger
from ...memory.plan import Plan
from ...sizes import spell_up
from .tower import Tower

PHOTO_PIXELS = 24 * 10**6  # A phone's.
UPLOAD_BYTES = 64 * 10**6  # What the server holds of a request with a picture of a few megabytes.
TEXT_TOKENS = 512  # For a question about a picture, and its answer.


def features_bytes(plan: Plan, tokens: int) -> int:
    return tokens * plan.shape.hidden * plan.shape.itemsize


def reading_bytes(plan: Plan, tokens: int, end: int, scored: bool = False) -> int:
    """For a step over a whole picture, which may be larger than the plan's chunks. It may have a
    token on either side, and sliding windows hold all of them."""
    costs, s, tokens = plan.costs, plan.shape, tokens + 2
    windows = costs.snapshot(end, tokens) - costs.snapshot(end, 0)
    return (
        costs.work(tokens, end + 1) + 2 * windows + scored * 4 * tokens * s.vocabulary * s.itemsize
    )


def smallest_budget(ledger: Ledger, tower: Tower, need: int = 0) -> int:
    """From which on a load can take a picture of the most tokens, or else `need` bytes."""
    tokens = tower.family.most_tokens
    encoding, besides = (
        tower.encoding_bytes(tokens, PHOTO_PIXELS),
        tower.library_bytes() + UPLOAD_BYTES,
    )

    def charge(plan: Plan) -> int:
        step = reading_bytes(plan, tokens, plan.context) if tower.family.two_way else 0
        return max(need, features_bytes(plan, tokens) + step + encoding) + besides

    return ledger.smallest_budget_with(charge, tokens + TEXT_TOKENS)


def too_small(ledger: Ledger, tower: Tower, need: int) -> BudgetError:
    least = smallest_budget(ledger, tower, need)
    return BudgetError(
        f"A budget of {report.size(ledger.plan.budget or 0)} is too small for this model to look "
        f"at these pictures. Use --budget {spell_up(least)} or more.",
        least,
    )
