"""A Step that knows which sequences it is for."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from ..model.step import Step
from ..paging.layer import Phase
from .prompt_cache import Snapshot
from .sequence import Sequence


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceStep(Step):
    sequences: list[Sequence]  # One for each row.
    draft: list[int] = field(default_factory=list)  # Its last tokens, if they are only guesses.
    before_draft: Snapshot = field(default_factory=dict)  # Of the cache.


def step_for(sequences: list[Sequence], phase: Phase, ids: mx.array, **more: Any) -> SequenceStep:
    """They all have the same adapter."""
    fields: dict[str, Any] = {
        "caches": [sequence.cache.layers for sequence in sequences],
        "adapter": sequences[0].adapter,
        "learns": len({s.prompt.task for s in sequences}) == 1
        and all(sequence.request.store for sequence in sequences),
        "biased": phase is Phase.DECODE
        and all(s.generated or s.next_token is not None for s in sequences),
        "cancelled": lambda: all(sequence.cancelled.is_set() for sequence in sequences),
    }
    return SequenceStep(phase, ids, sequences=sequences, **fields | more)
