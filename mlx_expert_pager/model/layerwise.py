"""Layer-wise prefill: many chunks of a prompt go through the model a layer at a time."""

import copy
import functools
from collections.abc import Callable, Generator, Iterator
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from shard_tools import report

from ..backends import stand_ins
from ..memory.ledger import Ledger
from ..memory.lending import Chunk, Loan
from ..paging.deferred import Evaluate, Unsuited
from ..paging.layer import PagedLayers
from ..paging.pager import Pager
from . import kvcache
from .step import Cache, Step

Call = Callable[[Step, Cache], mx.array]


class Lender:
    """Decides whether a prompt is read layer by layer, and borrows the memory for it from the
    slots. There is one loan at a time. Slots make room, or take it back, at the next step."""

    def __init__(self, ledger: Ledger, pager: Pager, layers: PagedLayers):
        self.ledger, self.layers, self._pager, plan = ledger, layers, pager, ledger.plan
        # Outputs are written in place. Other ranks need each layer's input at once.
        self._allowed = plan.costs.backend.slot_memory().in_place and not plan.options.distributed

    def lend(self, position: int, chunks: list[Chunk], ahead: int = 0) -> Loan | None:
        """For the first of these chunks, in place of the last loan. None if they are to be read one
        by one. Of the KV caches' share, `ahead` is held for them and not yet allocated."""
        pays = self._allowed and not self._pager.all_whole
        return self.ledger.lend(position, chunks if pays else [], ahead)

    def repay(self) -> None:
        self.ledger.lend(0, [])

    def refuse(self, reason: str) -> None:
        self._allowed = False
        report.inform(f"This model reads long prompts chunk by chunk, which is slower: {reason}.")


class LayerwisePrefill:
    """Owns a twin of the cache, which the chunks are fed to. The cache itself keeps its length
    until `commit`, so this can be dropped at any point.

    Run steps that name it for as long as it is `running`, `commit` it if it is then `done`, and
    `close` it. One thread at a time may use it.
    """

    def __init__(self, lender: Lender, loan: Loan, whole: Step):
        """`whole` has at least the loan's tokens."""
        self._lender, self.loan, self._whole = lender, loan, whole
        self.ids = whole.ids
        self._twin = copy.deepcopy(whole.caches[0])  # Copies of arrays share their memory.
        self._pairs = list(zip(*map(kvcache.leaves, (whole.caches[0], self._twin))))
        self._seen = [_fingerprint(twin) for _, twin in self._pairs]
        self._stops: list[tuple[int, bool, list[dict[str, Any]]]] = []
        self._deferred = lender.layers.new_deferred(self._watch)
        self._parts: Generator[float, None, None] | None = None
        self._grown = 0  # Bytes of arrays that its steps have left behind.
        self._logits: list[tuple[int, mx.array]] = []
        self.progress = 0.0  # As a share of its work.
        self.running = True

    @property
    def done(self) -> bool:
        return self.progress == 1

    def advance(self, call: Call) -> list[dict[int, np.ndarray]]:
        """For the Runner: build one chunk, or compute a part of one layer. The last part gives each
        chunk's routing. It gives up if the budget has changed, or if the model turns out not to
        suit, and then the cache is as it was."""
        self.running = False  # Also if this breaks off.
        if self._lender.ledger.plan.budget != self.loan.budget:
            return []
        self._parts, before = self._parts or self._all_parts(call), mx.get_active_memory()
        try:
            progress = next(self._parts)
            mx.synchronize()
            self._grown += mx.get_active_memory() - before
            if self._grown > self.loan.most_growth:
                raise Unsuited("it keeps more between its layers than the budget allows for")
        except Unsuited as reason:
            self._lender.refuse(str(reason))
            return []
        self.progress, self.running = progress, progress < 1
        return self._deferred.routing if self.done else []

    def take_logits(self) -> Iterator[tuple[int, mx.array]]:
        """Of the chunks that have them, still lazy, each with how many tokens came before it."""
        while self._logits:
            yield self._logits.pop(0)

    def commit(self) -> Iterator[tuple[int, bool]]:
        """Moves the cache to the end of each chunk that `stops`, and of the last, and yields how
        many tokens it has gained by then and whether that chunk stops."""
        while self._stops:
            tokens, stops, states = self._stops.pop(0)
            for (layer, _), state in zip(self._pairs, states):
                vars(layer).update(state)
            yield tokens, stops

    def close(self) -> None:
        if self._parts:
            self._parts.close()
        vars(self).clear()  # Its parts refer to each other, and their memory is being given back.

    def _all_parts(self, call: Call) -> Generator[float, None, None]:
        tokens = 0
        for index, chunk in enumerate(self.loan.chunks):
            self._build(call, tokens, chunk)
            tokens += chunk.tokens
            if chunk.stops or index == len(self.loan.chunks) - 1:
                states = [_at_stop(twin) for _, twin in self._pairs]
                self._stops.append((tokens, chunk.stops, states))
            yield 0.0
        yield from self._deferred.steps()

    def _build(self, call: Call, start: int, chunk: Chunk) -> None:
        step = self._whole.part(start, chunk.tokens)
        costs, deferred = self._lender.ledger.plan.costs, self._deferred
        with self._lender.layers.deferring(deferred):
            if costs.shape.gated_delta and not costs.backend.fuses_gated_delta:
                scans = SimpleNamespace(gated_delta=deferred.defer_scan)
                logits = stand_ins.run(scans, call, step, self._twin)
            else:
                logits = call(step, self._twin)
        deferred.end_chunk()
        if chunk.has_logits:
            self._logits.append((start, logits))

    def _watch(self) -> Evaluate:
        """Left lazy, what a layer has cached would keep its chunk's activations alive."""
        changed = []
        for index, (layer, twin) in enumerate(self._pairs):
            if _fingerprint(twin) != self._seen[index]:
                kvcache.compact([twin])
                self._seen[index] = _fingerprint(twin)
                changed.append((layer, copy.deepcopy(vars(twin))))
        return functools.partial(_evaluate, changed)


def _evaluate(changed: list[tuple[Any, dict[str, Any]]], arrays: list[mx.array]) -> None:
    for layer, state in changed:
        if kvcache.rewindable(layer):
            # The new buffers start with the old ones' tokens. Held twice, they would be copied.
            layer.keys, layer.values = state["keys"], state["values"]
    mx.eval(arrays, kvcache.arrays_in([state for _, state in changed]))


def _at_stop(layer: Any) -> dict[str, Any]:
    return {"offset": layer.offset} if kvcache.rewindable(layer) else copy.deepcopy(vars(layer))


def _fingerprint(layer: Any) -> list[int]:
    """It changes when the layer takes in tokens, and not when a model trims all layers ahead."""
    if isinstance(offset := getattr(layer, "offset", None), int):
        return [offset]
    if isinstance(layer, kvcache.caches.ArraysCache):  # The usual kind, for which this is quicker.
        return list(map(id, layer.cache))
    return [id(array) for array in kvcache.arrays_in(vars(layer))]
