"""Rank 0's side: it runs the model, and asks the followers for their experts' outputs."""

import weakref
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools import mlxlm
from shard_tools.routers import module_at, replace_module

from ...errors import PagerError
from ...paging.layer import Phase
from ..adapters import adapters_of
from ..forward import runtime_of
from ..spec import ModelSpec
from .ring import Message, Ring
from .share import contents, owners

PROTOCOL = 2  # Of the messages, and of how experts are dealt out.


def greeting(spec: ModelSpec) -> dict[str, Any]:
    """What every rank must have in common."""
    return {
        "version of mep": PROTOCOL,
        "model": contents(spec.checkpoint),
        "set of adapters": {adapter.name: adapter.identity for adapter in spec.adapters},
    }


def greet(ring: Ring, spec: ModelSpec) -> int:
    """Returns the most tokens that every follower has room for in one pass."""
    ring.send(greeting(spec))
    return min(reply.head["chunk"] for reply in _replies(ring))


def lead(ring: Ring, spec: ModelSpec, model: nn.Module, routers: list[Any]) -> None:
    """Have the followers take part in each of the model's passes, until it is dropped."""
    weakref.finalize(model, ring.end)
    # With the routers and the profile, a follower can read ahead as this rank does.
    for router in routers:
        ring.send({}, mlxlm.parameters(router) if router else {})
    ring.send({}, {task: mx.array(rate) for task, rate in spec.profiles().rates().items()})
    leader = _Leader(ring, model, owners(spec.whole_catalog, ring.size))
    for index, layer in enumerate(spec.catalog.layers):
        paged = module_at(model, layer.path)
        replace_module(model, layer.path, _SharedExperts(paged, leader, index))


class _Leader:
    """Used by the thread that runs the model."""

    def __init__(self, ring: Ring, model: nn.Module, owners: np.ndarray):
        self._ring, self._owners = ring, owners
        self._runtime, self._adapters = runtime_of(model), adapters_of(model)

    def compute(self, layer: int, paged: nn.Module, x: mx.array, indices: mx.array) -> mx.array:
        mx.eval(x, indices)
        phase = self._runtime.phase or Phase.PREFILL
        head = {"layer": layer, "phase": phase.value, "adapter": self._adapters.active}
        self._ring.send(head, {"x": x, "ids": indices})
        try:
            ours = paged(x, indices)
            mx.async_eval(ours)
        finally:
            # Even after a failure: unread replies would be taken for the next layer's.
            replies = _replies(self._ring)
        # There is a row for each token and chosen expert. `ours` has them all, but only those of
        # this rank's experts are right. A reply has just the rows of its rank's experts.
        owner = self._owners[layer, np.asarray(indices).ravel()]
        parts, place = [ours.reshape(len(owner), -1)], np.arange(len(owner), dtype=np.uint32)
        for head, arrays in replies:
            if "error" in head:
                raise PagerError(f"Rank {head['rank']} failed. {head['error']}")
            if arrays:
                place[owner == head["rank"]] = sum(map(len, parts)) + np.arange(len(arrays["y"]))
                parts.append(arrays["y"])
        return mx.concatenate(parts)[mx.array(place)].reshape(*indices.shape, -1)


def _replies(ring: Ring) -> list[Message]:
    return [ring.receive() for _ in range(ring.size - 1)]


class _SharedExperts(nn.Module):
    def __init__(self, paged: nn.Module, leader: _Leader, layer: int):
        super().__init__()
        dict.update(self, paged)
        self.paged, self.leader, self.layer = paged.__call__, leader, layer

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        return self.leader.compute(self.layer, self.paged, x, indices)
