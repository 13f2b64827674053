"""The gates of a decode step: nodes of its graph at which the native core fills slots."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ... import native
from ...backends import Backend
from ...errors import GateGaveUp
from ...placement.policy import Lru
from .native import NativeCore

FIRST_REST, LONGEST_REST = 4, 1024  # Passes with synchronous routing, after a gate has given up.


class Gates:
    """Owns the gates that may still be running, which may be of several passes. Until `settle`, the
    core's tables are theirs. Used by the thread that has the Pager."""

    def __init__(self, core: NativeCore, policy: Lru, backend: Backend):
        self._core, self._gate, self._policy = core.bound, core.gate, policy
        self._blob_of = core.blob_of if backend.gates_rows else {}
        self._stream = backend.gate_stream
        # Set before a gate is built, since Ctrl-C may land before its output is kept.
        self.running = False
        self._outputs: list[mx.array] = []  # The next gate depends on these.
        self._asked: list[list[int]] = []  # The keys that each gate was asked for, until `report`.
        self._failures = native.module().Failure
        self._failure = self._failures.NONE
        self._resting, self._rest = 0, FIRST_REST

    def take_turn(self) -> bool:
        """Whether the pass that begins may use gates."""
        self._resting = max(-LONGEST_REST, self._resting - 1)
        if self._resting == -LONGEST_REST:
            self._rest = FIRST_REST
        return self._resting < 0

    def experts(
        self,
        layer: int,
        indices: mx.array,
        guess: mx.array | None,
        named: list[int] | None,
        compute: Callable[[mx.array], mx.array],
    ) -> mx.array:
        """What `compute` gives for the slots of the experts `indices`, still lazy.
        Experts that are `named` are read ahead in place of the `guess`."""
        top_k = indices.shape[-1]
        update = self._policy.update(indices.size // top_k, top_k)
        self.running = True
        y = compute(self._gate(layer, update, indices, guess, named, self._outputs))
        self._outputs = [y]
        return y

    def rows(self, ids: mx.array, sizes: dict[str, int]) -> list[mx.array] | None:
        """For each tensor, the bytes of its rows `ids`. None if Python must read them."""
        if not sizes.keys() <= self._blob_of.keys():
            return None
        blobs = [self._blob_of[name] for name in sizes]
        self.running = True
        rows = self._core.rows(self._stream(), ids, blobs, list(sizes.values()))
        self._outputs = self._outputs + rows
        return rows

    def settle(self) -> None:
        """Wait for them and their experts."""
        if not self.running:
            return
        try:
            mx.eval(self._outputs)
        except Exception:  # MLX has stopped its streams, and would only raise this again.
            self._finish()
            raise
        self._finish()

    def check(self) -> None:
        """Raises GateGaveUp if one that has run did."""
        if self.running:
            self._take(*self._core.collect())
        if self._failure is not self._failures.NONE:
            raise GateGaveUp

    def report(self, top_ks: list[int]) -> None:
        """Tell the policy the choices of the oldest gates, which have run. Raises GateGaveUp."""
        self.check()
        asked, self._asked = self._asked[: len(top_ks)], self._asked[len(top_ks) :]
        for keys, top_k in zip(asked, top_ks, strict=True):
            self._policy.record(np.array(keys).reshape(-1, top_k))

    def abandon(self, gave_up: bool) -> None:
        """Their passes have been undone. If one `gave_up`, the next pass does without gates."""
        try:
            self.settle()
        finally:
            failure, self._failure, self._asked = self._failure, self._failures.NONE, []
        if gave_up or failure is not self._failures.NONE:
            self._resting, self._rest = self._rest + gave_up, min(2 * self._rest, LONGEST_REST)
        if failure is self._failures.UNREADABLE:
            self._blob_of = {}  # If a table's file has changed, only the Store can check it again.

    def _finish(self) -> None:
        self._take(*self._core.finish())
        self._outputs, self.running = [], False

    def _take(self, failure: object, asked: list[list[int]]) -> None:
        self._asked += asked
        if failure is not self._failures.NONE:
            self._failure = failure
