"""KV caches that can go back to an earlier token, whatever kind of layers they have."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..chat.prompt import shared_length
from ..memory.costs import checkpoints
from ..model import kvcache

Snapshot = dict[int, Any]  # The state of each layer that can't be rewound.


class PromptCache:
    """Attention layers rewind by their offset. Windows and recurrent state need checkpoints.

    It owns its layers and knows which tokens they hold. Only the engine's thread uses it.
    """

    def __init__(self, layers: list[Any]):
        self.layers, self.tokens = layers, list[int]()
        self._leaves = list(kvcache.leaves(layers))
        self.rewinds = all(map(kvcache.rewindable, self._leaves))
        self._checkpoints: dict[int, Snapshot] = {0: self.snapshot()}

    def extend(self, tokens: list[int]) -> None:
        """The model has just put these in the layers."""
        self.tokens += tokens

    def snapshot(self) -> Snapshot:
        """Copies of arrays share their memory until one of them is written."""
        pairs = enumerate(self._leaves)
        return {
            i: copy.deepcopy(kvcache.state_of(c)) for i, c in pairs if not kvcache.rewindable(c)
        }

    def restore(self, snapshot: Snapshot, length: int) -> None:
        for i, layer in enumerate(self._leaves):
            if i in snapshot:
                kvcache.set_state(layer, copy.deepcopy(snapshot[i]))
            else:
                layer.trim(max(0, layer.offset - length))
        del self.tokens[length:]
        self._checkpoints = {n: s for n, s in self._checkpoints.items() if n <= length}

    def checkpoint(self, marks: Sequence[int] = ()) -> None:
        """The oldest makes way, unless it is the nearest before one of `marks`."""
        if self.rewinds or not self.tokens:
            return
        self._checkpoints[len(self.tokens)] = snapshot = self.snapshot()
        mx.eval(kvcache.arrays_in(snapshot))
        while len(self._checkpoints) > checkpoints(len(self.tokens)) + 1:
            kept = {max(n for n in self._checkpoints if n <= mark) for mark in marks}
            older = sorted(self._checkpoints)[1:-1]
            del self._checkpoints[min(older, key=lambda n: (n in kept, n))]

    def reusable(self, prompt: list[int]) -> int:
        """The last token always runs again, for its logits."""
        shared = min(shared_length(self.tokens, prompt), len(prompt) - 1)
        if self.rewinds or shared == len(self.tokens):
            return shared
        return max(n for n in self._checkpoints if n <= shared)

    def rewind(self, length: int) -> None:
        """To a length that `reusable` gave."""
        if length < len(self.tokens):
            self.restore(self._checkpoints.get(length, {}), length)

    def recover(self) -> None:
        """After a forward pass that broke off, and left some layers a step ahead of the rest."""
        length = len(self.tokens) if self.rewinds else max(self._checkpoints)
        self.restore(self._checkpoints.get(length, {}), length)
        self.shrink()

    def shrink(self) -> None:
        """Drop what rewinding left unused, so that the cache weighs what its length says."""
        for layer in filter(kvcache.rewindable, self._leaves):
            kvcache.cut_to_offset(layer)

    def fork(self, length: int) -> "PromptCache":
        twin = copy.deepcopy(self)
        twin.rewind(length)
        twin.shrink()
        return twin

    @property
    def nbytes(self) -> int:
        kept = kvcache.arrays_in(list(self._checkpoints.values()))
        return kvcache.nbytes(self.layers) + sum(array.nbytes for array in kept)

    def export(self) -> dict[str, Any]:
        """Plain containers, scalars and arrays."""
        self.shrink()
        points = [[n, list(s.items())] for n, s in self._checkpoints.items() if n]
        layers = [kvcache.state_of(layer) for layer in self._leaves]
        return {"tokens": self.tokens, "layers": layers, "checkpoints": points}

    def adopt(self, state: dict[str, Any]) -> None:
        """What `export` gave, now or in an earlier version."""
        for layer, saved in zip(self._leaves, state["layers"], strict=True):
            kvcache.set_state(layer, kvcache.migrated(layer, saved))
        self.tokens = list(state["tokens"])
        for length, pairs in state["checkpoints"]:
            self._checkpoints[length] = {i: kvcache.migrated(self._leaves[i], s) for i, s in pairs}
