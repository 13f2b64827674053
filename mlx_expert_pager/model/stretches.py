"""Whether a model reads long prompts layer by layer, and how such a stretch begins and ends."""

import threading
from collections.abc import Callable
from types import SimpleNamespace

from shard_tools import report

from ..backends import stand_ins
from ..errors import translated
from ..memory.ledger import Ledger
from ..memory.lending import Chunk, Loan
from ..paging.layer import PagedLayers
from ..paging.pager import Pager
from ..paging.stretch import Evaluate, Stretch
from .learner import Learner


class Stretches:
    """Owns the decision. It uses the Pager under `lock`, which is the Runtime's."""

    def __init__(
        self,
        ledger: Ledger,
        pager: Pager,
        layers: PagedLayers,
        learner: Learner,
        lock: "threading.RLock",
    ):
        self._ledger, self._pager, self._layers = ledger, pager, layers
        self._learner, self._lock, plan = learner, lock, ledger.plan
        # A stretch's outputs are written in place. Other ranks need each layer's input at once.
        self._allowed = plan.costs.backend.slot_memory().in_place and not plan.options.distributed

    def lend(self, position: int, chunks: list[Chunk], ahead: int = 0) -> Loan | None:
        """Memory to read the first of these layer by layer, in place of the last loan. None if
        they are to be read one by one. Slots make room, or take it back, at the next step."""
        layers = range(len(self._ledger.plan.catalog.layers))
        pays = self._allowed and any(map(self._pager.is_paged, layers))
        return self._ledger.lend(position, chunks if pays else [], ahead)

    @property
    def lent_from_context(self) -> int:
        """Of the plan's room for KV caches, until the loan is given back."""
        return self._ledger.lent_from_context

    def refuse(self, reason: str) -> None:
        self._allowed = False
        report.inform(f"This model reads long prompts chunk by chunk, which is slower: {reason}.")

    def begin(self, watch: Callable[[], Evaluate]) -> Stretch:
        return self._layers.new_stretch(watch)

    def build(self, stretch: Stretch, feed: Callable[[], object]) -> None:
        """Within a step. `feed` runs the model on the next chunk, which is only built."""
        costs = self._ledger.plan.costs
        with self._layers.deferring(stretch):
            if costs.shape.gated_delta and not costs.backend.fuses_gated_delta:
                stand_ins.run(SimpleNamespace(gated_delta=stretch.defer_scan), feed)
            else:
                feed()
        stretch.end_chunk()

    def end(self, stretch: Stretch) -> None:
        """The policy, the profile and observers hear of its chunks as of so many passes."""
        with self._lock, translated():
            for routing in stretch.routing:
                heard = {n: ids for n, ids in routing.items() if self._layers.is_heard(n)}
                for layer, ids in heard.items():
                    self._pager.note(layer, ids)
                self._layers.pass_ended(heard)
                self._learner.pass_ended(len(next(iter(routing.values()))))
