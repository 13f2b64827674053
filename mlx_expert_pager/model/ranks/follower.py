"""The other ranks' side: each computes with its own experts whatever rank 0 sends."""

import sys
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten

from shard_tools import report
from shard_tools.routers import module_at

from ...errors import PagerError
from ...paging.layer import Phase
from ..adapters import adapters_of
from ..forward import runtime_of
from ..spec import ModelSpec
from ..step import Step
from .leader import greeting
from .ring import FINISHED, Ended, Message, Ring
from .share import owners

LAYER_TIMEOUT = 1.0  # Seconds without the next layer, after which a pass has been abandoned.


def answer_greeting(ring: Ring, spec: ModelSpec, chunk: int) -> None:
    try:
        theirs = _from_leader(ring).head
    except Ended as error:
        if ring.reason != FINISHED:
            raise
        raise Ended("Rank 0 stopped before it had a model. Its own messages say why.") from error
    for what, ours in greeting(spec).items():
        if theirs.get(what) != ours:
            raise PagerError(
                f"Rank {ring.rank} has a different {what} from rank 0. Give every rank the same "
                "repository and options, or a copy of the same folder."
            )
    ring.send({"rank": ring.rank, "chunk": chunk})


def _from_leader(ring: Ring) -> Message:
    while not (message := _pass_on(ring)):
        pass
    return message


def _pass_on(ring: Ring) -> Message | None:
    """Receive a message and forward it. Returns it if it is the leader's, and None for a reply."""
    message = ring.receive()
    is_reply = "rank" in message.head
    if is_reply or ring.rank + 1 < ring.size:
        ring.send(*message)
    return None if is_reply else message


class Follower:
    """Owns the request that is not yet answered. It runs on the thread that loaded the model."""

    def __init__(self, ring: Ring, spec: ModelSpec, model: nn.Module, routers: list[Any]):
        self._ring, self._runtime, self._adapters = ring, runtime_of(model), adapters_of(model)
        self._layers = [module_at(model, layer.path) for layer in spec.catalog.layers]
        self._ours = owners(spec.whole_catalog, ring.size) == ring.rank
        self._routers, self._widest = routers, self._runtime.plan.chunk
        self._request: Message | None = None

    def serve(self) -> NoReturn:
        """Until rank 0 finishes. The process then exits, so one program serves for every rank."""
        try:
            self._take_routers_and_profile()
            while True:
                self._serve_pass()
        except Ended:
            if self._ring.reason != FINISHED:
                raise
            stats = self._runtime.stats()
        finally:
            self._runtime.close()
        report.inform(
            f"Rank {self._ring.rank}: read {report.size(stats.bytes_read)} · "
            f"fetched {report.size(stats.bytes_fetched)} · {stats.hit_rate:.0%} hits · "
            f"peak {report.size(stats.peak_memory_bytes)}"
        )
        sys.exit(0)

    def _take_routers_and_profile(self) -> None:
        for router in self._routers:
            if weights := _from_leader(self._ring).arrays:
                router.update(tree_unflatten(list(weights.items())))
                mx.eval(weights)
        rates = _from_leader(self._ring).arrays
        self._runtime.learner.use_rates({task: np.array(rate) for task, rate in rates.items()})

    def _serve_pass(self) -> None:
        head, arrays = self._request = self._request or _from_leader(self._ring)
        tokens, plan = arrays["ids"].size // arrays["ids"].shape[-1], self._runtime.plan
        try:
            if tokens > self._widest:  # A wide batch.
                self._runtime.charge("batch", plan.costs.work(tokens, plan.context))
                self._widest = tokens
            phase, ids = Phase(head["phase"]), mx.zeros((1, tokens), mx.int32)
            step = Step(phase, ids, [], adapter=head["adapter"], forward=self._serve_layers)
            self._runtime.runner.run(step)
        except Ended:
            raise
        except PagerError as error:  # The leader fails one request, and the ranks carry on.
            if not self._request:
                raise
            self._reply({"error": str(error)}, {})

    def _serve_layers(self) -> mx.array:
        while True:
            assert self._request
            layer, arrays = self._request.head["layer"], self._request.arrays
            y = self._layers[layer](arrays["x"], arrays["ids"])
            rows = np.flatnonzero(self._ours[layer, np.asarray(arrays["ids"]).ravel()])
            y = y.reshape(-1, y.shape[-1])[mx.array(rows)]
            mx.eval(y)
            self._reply({}, {"y": y} if rows.size else {})
            while (
                not self._request
                and layer + 1 < len(self._layers)
                and self._ring.wait(LAYER_TIMEOUT)
            ):
                self._request = _pass_on(self._ring)
            if not self._request or self._request.head["layer"] != layer + 1:
                return y

    def _reply(self, head: dict[str, Any], arrays: dict[str, mx.array]) -> None:
        self._request = None
        self._ring.send({"rank": self._ring.rank, **head}, arrays)
