"""What one pass of the model computes. The scheduler or `load` makes it, and the Runner runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import mlx.core as mx

from ..paging.layer import Phase

if TYPE_CHECKING:
    from .layerwise import LayerwisePrefill
    from .vision.family import Shown

Cache = list[Any]  # mlx-lm's: an object for each layer.


@dataclass(frozen=True, eq=False)
class Step:
    phase: Phase
    ids: mx.array  # `[rows, tokens]`. They may be lazy: the last step may still be choosing them.
    caches: list[Cache]  # One for each row, one for all the rows, or none.
    embeddings: mx.array | None = None  # `[rows, tokens, hidden]`, in place of those of `ids`.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # Others for the model, as a mask.
    pictures: "Shown | None" = None  # Of all the rows' tokens so far, if they have any.
    adapter: str | None = None
    learns: bool = True  # Whether its routing counts in the saved profile.
    biased: bool = False  # Whether `router_bias` applies. It never does to a token of a prompt.
    cancelled: Callable[[], bool] = bool  # Asked at each layer.
    # A provisional step may still be running when the Runner returns, and may yet be undone. Its
    # logits count only once `Runner.confirm` says so.
    provisional: bool = False
    layerwise: "LayerwisePrefill | None" = None  # If given, the step is the next part of this.
    forward: Callable[[], mx.array] | None = None  # In place of the model, on a following rank.

    @property
    def shape(self) -> tuple[int, int]:
        """Rows, and tokens in each."""
        return (self.ids if self.embeddings is None else self.embeddings).shape[:2]

    def part(self, start: int, count: int, **changes: Any) -> Self:
        """The step of so many of its tokens."""
        span = slice(start, start + count)
        ids, embeddings = (x if x is None else x[:, span] for x in (self.ids, self.embeddings))
        return replace(self, ids=ids, embeddings=embeddings, **changes)
