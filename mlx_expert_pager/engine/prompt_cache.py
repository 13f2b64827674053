"""KV caches that can go back to an earlier token, whatever kind of layers they have."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..chat.prompt import shared_length
from ..memory.costs import SPACING as SPACING
from ..model import kvcache
from ..model.kvcache import slices

SHORT = 32  # Tokens that cost less to read again than a pass or a file of their own does.
Snapshot = dict[int, Any]  # The state of each layer that can't be rewound.


class PromptCache:
    """Attention layers rewind by their offset. Windows and recurrent state need checkpoints.

    It owns its layers and knows which tokens they hold. Only the engine's thread uses it.
    """

    def __init__(self, layers: list[Any], adapter: str | None = None, salt: str | None = None):
        """Only requests with the same `adapter` (its identity) and `salt` may reuse it."""
        self.layers, self.tokens, self.adapter, self.salt = layers, list[int](), adapter, salt
        self.prompt_length = 0  # Of the last request that used it.
        self.store = True  # That request lets its tokens be written to disk.
        self.settled = 0  # Tokens that no step will take back, so that others may copy them.
        self.stored = 0  # Tokens that were handed to the disk.
        self.resumed = False  # From a saved conversation, which other kernels may have computed.
        self._leaves = list(kvcache.leaves(layers))
        self.rewinds = all(map(kvcache.rewindable, self._leaves))
        self._checkpoints: dict[int, Snapshot] = {0: self.snapshot()}

    @property
    def goes_to_disk(self) -> bool:
        return self.store and not self.resumed

    @property
    def rewindable_layers(self) -> list[Any]:
        return list(filter(kvcache.rewindable, self._leaves))

    def extend(self, tokens: list[int]) -> None:
        """The model has just put these in the layers."""
        self.tokens += tokens

    def append(self, tokens: list[int], segments: list[list[Any]], snapshot: Snapshot) -> None:
        """Tokens that were computed earlier. Each segment has a span for each rewindable layer, and
        is emptied layer by layer, so that only one layer is ever held twice."""
        for layer in reversed(self.rewindable_layers):
            slices.append(layer, [segment.pop() for segment in segments], len(tokens))
        self.extend(tokens)
        self.restore(snapshot, len(self.tokens))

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
        self.settled, self.stored = min(self.settled, length), min(self.stored, length)
        self._checkpoints = {n: s for n, s in self._checkpoints.items() if n <= length}

    def checkpoint(self, marks: Sequence[int] = (), most: int = 2) -> None:
        """Settle all the tokens, and make this a place that it can go back to."""
        self.settled = len(self.tokens)
        if self.rewinds or not self.tokens:
            return
        kvcache.compact(self.layers)
        for layer in self._leaves:
            slices.trim_window(layer)
        self._checkpoints[len(self.tokens)] = snapshot = self.snapshot()
        mx.eval(kvcache.arrays_in(snapshot))
        self.thin(marks, most)

    def thin(self, marks: Sequence[int], most: int) -> None:
        """Keep at most so many checkpoints.

        It drops those whose loss would cost the fewest tokens, which spreads the rest out. The next
        prompt is taken to be as likely to part at each of `marks` as everywhere else together.
        The newest always stays, except that a lone checkpoint is the one for the last mark.
        """
        if most == 1 and len(self._checkpoints) > 2:
            kept = max(n for n in self._checkpoints if n <= max(marks, default=0))
            self._checkpoints = {
                n: self._checkpoints[n] for n in (0, kept or max(self._checkpoints))
            }
        while len(self._checkpoints) > 1 + most:
            at, costs = sorted(self._checkpoints), {}
            for before, this, after in zip(at, at[1:], at[2:]):
                chance = (after - this) / at[-1] + sum(this <= mark < after for mark in marks)
                costs[this] = (this - before) * chance
            del self._checkpoints[min(costs, key=costs.__getitem__)]

    def reusable(self, prompt: list[int]) -> int:
        """The last token always runs again, for its logits."""
        shared = min(shared_length(self.tokens, prompt), len(prompt) - 1)
        if self.rewinds or shared == len(self.tokens):
            return shared
        return max(n for n in self._checkpoints if n <= shared)

    def rewind(self, length: int) -> None:
        """To a length that `reusable` gave."""
        if length < len(self.tokens):
            self._go_back(length)

    def recover(self) -> None:
        """After a forward pass that broke off, and left some layers a step ahead of the rest."""
        self._go_back(len(self.tokens) if self.rewinds else max(self._checkpoints))
        self.shrink()

    def _go_back(self, length: int) -> None:
        self.restore({} if self.rewinds else self._checkpoints[length], length)

    def shrink(self) -> None:
        """Drop what rewinding left unused, so that the cache weighs what its length says."""
        for layer in self.rewindable_layers:
            kvcache.cut_to_offset(layer)

    def fork(self, length: int) -> "PromptCache":
        """It takes no memory of its own until it is shrunk or written."""
        twin = copy.deepcopy(self)
        twin.rewind(length)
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
        state = {"tokens": self.tokens, "layers": layers, "checkpoints": points}
        return state | {"adapter": self.adapter, "salt": self.salt}

    def adopt(self, state: dict[str, Any]) -> None:
        """What `export` gave, now or in an earlier version."""
        for layer, saved in zip(self._leaves, state["layers"], strict=True):
            kvcache.set_state(layer, kvcache.migrated(layer, saved))
        self.tokens, self.adapter, self.resumed = list(state["tokens"]), state.get("adapter"), True
        self.salt, self.prompt_length = state.get("salt"), len(self.tokens)
        for length, pairs in state["checkpoints"]:
            self._checkpoints[length] = {i: kvcache.migrated(self._leaves[i], s) for i, s in pairs}
