"""How much of a prompt can be read layer by layer, with memory that the slots lend it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .plan import MIN_CHUNK, Plan

# The most of the slots that a prompt may borrow. A larger loan saves reading every absent expert
# once more for the rest of the prompt. What is not lent leaves room for other requests to join.
LENT_SHARE = 0.55
# Each chunk costs two submissions a layer. In that time, a Mac's disk reads about this much.
CHUNK_LAYER_BYTES = 2 * 10**6
LATER_LOANS = 0.75  # Their length against the first's. Attention takes more, deeper in a prompt.
WITHOUT_BUDGET = 2 * 10**9  # With a fixed resident fraction, slots lend nothing: this is extra.


class Chunk(NamedTuple):
    tokens: int
    stops: bool = False  # The cache is wanted as it is at the end of this one.
    has_logits: bool = False  # They are kept lazy, with the last layer's outputs that they need.
    scored: bool = False  # They are computed too, and the workspace has room for no more of them.


@dataclass(frozen=True)
class Loan:
    chunks: list[Chunk]
    nbytes: int  # The workspace included.
    most_growth: float  # The most that arrays may grow by meanwhile, with the KV cache.
    budget: int | None  # The loan ends if the budget changes.
    unfilled: int = 0  # Of `nbytes`: room that the prompt's own cache has for its later tokens.
    from_context: int = 0  # Of `nbytes`: room that the plan has for KV caches, and none has taken.

    @property
    def tokens(self) -> int:
        return sum(chunk.tokens for chunk in self.chunks)


def lend(
    plan: Plan, room: int, kv: int, position: int, chunks: list[Chunk], ahead: int = 0
) -> Loan | None:
    """A loan for as many of `chunks` as the slots can spare memory for, maybe joined into longer
    ones. None if that is too few to save reads.

    `room` is what the slots have while KV caches hold `kv`. `ahead` is the part of `kv` that is
    reserved for these chunks' keys and values, and not yet allocated.
    """
    if plan.budget is None:
        limit, ahead = WITHOUT_BUDGET, 0
    else:
        spare, untaken = plan.budget - plan.min_budget, max(0, plan.conversation(plan.context) - kv)
        least = plan.slot_bytes([group.least for group in plan.groups])
        limit = min(int(LENT_SHARE * min(room, spare + untaken)), max(0, room - least))
    cuts = [(_longest(plan, position, cut, ahead, limit), cut) for cut in _cuts(plan, chunks)]
    best, _ = min(cuts, key=lambda pair: _price(plan, room, *pair))
    later = max(0, best.tokens - chunks[0].tokens)  # Beyond what one pass takes with no loan.
    # A few tokens more read few experts, and are not worth a resize.
    worthwhile = later * plan.shape.top_k >= plan.catalog.shape[1] or best.nbytes <= plan.workspace
    if not (later and worthwhile):
        return None
    if plan.budget is None:
        return best
    # Beyond its share of the spare room, the loan uses what was planned for KV caches.
    beyond = best.nbytes - best.unfilled - plan.workspace - int(LENT_SHARE * spare)
    return replace(best, from_context=min(max(0, beyond), untaken))


def _price(plan: Plan, room: int, first: Loan, cut: list[Chunk]) -> float:
    """An estimate for the whole prompt, in bytes read. Each loan reads the experts that have no
    slot. Longer chunks save submissions, but they evict more experts and may need more loans."""
    if not first.chunks:
        return math.inf
    left = sum(chunk.tokens for chunk in cut) - first.tokens
    loans = 1 + math.ceil(left / (LATER_LOANS * first.tokens))
    absent = plan.catalog.expert_bytes - plan.slot_bytes(plan.share(room)) + first.nbytes
    return loans * absent + CHUNK_LAYER_BYTES * len(cut) * len(plan.catalog.layers)


def _cuts(plan: Plan, chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """As they are, and then joined in ever larger ones. Deep in a prompt the workspace allows only
    small chunks, and their many graphs can take more than a larger workspace would."""
    yield chunks
    if not plan.costs.backend.parallel_rows:
        return  # The CPU's rounding may not depend on what else holds memory.
    size = MIN_CHUNK
    while (size := 2 * size) <= plan.longest_chunk:
        joined = chunks[:1]
        for chunk in chunks[1:]:
            last = joined[-1]
            may_join = last.has_logits == chunk.has_logits and not (last.stops or last.scored)
            if may_join and last.tokens + chunk.tokens <= size:
                joined[-1] = chunk._replace(tokens=last.tokens + chunk.tokens)
            else:
                joined.append(chunk)
        if len(joined) < len(chunks):
            yield joined


def _longest(plan: Plan, position: int, chunks: list[Chunk], ahead: int, limit: int) -> Loan:
    costs, s, end, layers = plan.costs, plan.shape, position, len(plan.catalog.layers)
    loan = Loan([], 0, 0, plan.budget)
    waiting = work = 0
    for count, chunk in enumerate(chunks, 1):
        end += chunk.tokens
        state = costs.snapshot(end, chunk.tokens)
        waiting += costs.waiting(chunk.tokens, end, layers) + chunk.stops * state
        waiting += chunk.has_logits * chunk.tokens * s.top_k * s.hidden * s.itemsize
        work = max(work, costs.work(chunk.tokens, end))
        # Two more states: the one to go back to, and the one that passes between two chunks.
        nbytes = costs.layer(end - position, work) + waiting + 2 * state
        unfilled = min(max(0, ahead - (end - position) * s.token_bytes), nbytes)
        if nbytes - unfilled > plan.workspace + limit:
            break
        gained = s.cache_bytes(end) - position * s.token_bytes
        growth = math.inf if plan.budget is None else nbytes + gained
        loan = Loan(chunks[:count], nbytes, growth, plan.budget, unfilled)
    return loan
