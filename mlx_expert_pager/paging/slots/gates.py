"""The gates of a decode step: nodes of its graph at which the native core fills slots."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ... import native
from ...backends import Backend
from ...errors import GateGaveUp
from ...placement.policy import Lru
from .native import NativeCore

FIRST_REST, LONGEST_REST = 4, 1024  # Passes that wait in Python after a gate has given up.


class Gates:
    """Owns the gates that may still be running. Until `settle`, the core's tables and the policy's
    `score` are theirs. Used by the thread that has the Pager."""

    def __init__(self, core: NativeCore, policy: Lru, backend: Backend):
        self._core, self._gate, self._policy = core.bound, core.gate, policy
        self._blob_of = core.blob_of if backend.gates_rows else {}
        self._stream = backend.gate_stream
        # Set before a gate is built, since Ctrl-C may land before its output is kept.
        self.running = False
        self._outputs: list[mx.array] = []  # The next gate depends on these.
        self._top_ks: list[int] = []  # Of each gate.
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
        self._top_ks.append(top_k)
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
        """Wait for them and their experts, and tell the policy what was chosen."""
        if not self.running:
            return
        try:
            mx.eval(self._outputs)
        except Exception:  # MLX has stopped its streams, and would only raise this again.
            self._finish()
            raise
        for keys, top_k in self._finish():
            self._policy.record(np.array(keys).reshape(-1, top_k))

    def check(self) -> None:
        """Raises GateGaveUp if one of this pass's gates did. Call `settle` first."""
        if self._failure is not self._failures.NONE:
            raise GateGaveUp(slow=self._failure is self._failures.SLOW)

    def end_pass(self) -> None:
        self.settle()
        failure, self._failure = self._failure, self._failures.NONE
        if failure is not self._failures.NONE:
            self._resting, self._rest = self._rest, min(2 * self._rest, LONGEST_REST)
        if failure is self._failures.UNREADABLE:
            self._blob_of = {}  # If a table's file has changed, only the Store can check it again.

    def _finish(self) -> list[tuple[list[int], int]]:
        """The keys that each gate was asked for, and its top_k. Nothing if one gave up."""
        failure, asked = self._core.finish()
        if failure is not self._failures.NONE:
            self._failure = failure
        top_ks, self._top_ks, self._outputs, self.running = self._top_ks, [], [], False
        return list(zip(asked, top_ks)) if self._failure is self._failures.NONE else []
