"""Making any model route as a trace did, so that random weights page like real ones."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools.routers import module_at, replace_module

from ..errors import UsageError
from ..placement.simulation import Trace
from ..runtime.lookahead import Lookahead
from ..runtime.runtime import Runtime

# What the next layer's router gives on real Granite at 50% residency.
NAMED, WASTED = 0.8, 0.2
STAND_IN = f"a stand-in: {NAMED:.0%} of misses named a layer early, {WASTED} wasted reads a miss"


class Replay:
    """The router still runs and is still waited for; only its choices are replaced."""

    def __init__(self, model: nn.Module, paths: list[str], trace: Trace, shape: tuple[int, int]):
        if len(trace.experts) < len(paths) or (trace.num_experts, trace.experts.shape[2]) != shape:
            raise UsageError(
                f"The trace has {len(trace.experts)} layers that choose {trace.experts.shape[2]} "
                f"of {trace.num_experts} experts; the model has {len(paths)} that choose "
                f"{shape[1]} of {shape[0]}. Record one from this model with --trace."
            )
        self.trace, self.cursors = trace, [0] * len(paths)
        self.ids = [mx.array(layer.astype(np.uint32)) + 0 for layer in trace.experts[: len(paths)]]
        mx.eval(self.ids)
        for index, path in enumerate(paths):
            replace_module(model, path, _Replayed(module_at(model, path), self, index))

    def seek(self, token: int) -> None:
        self.cursors[:] = [token] * len(self.cursors)

    def stand_in_for_lookahead(self, runtime: Runtime) -> None:
        """The real guess has nothing to predict here. It is still computed, and paid for."""
        lookahead: Any = runtime.lookahead
        random, pager = np.random.default_rng(0), runtime.pager
        dice = random.random((4096, 2 * self.trace.experts.shape[2])).tolist()
        decoys = random.integers(self.trace.num_experts, size=65536).tolist()

        def act(layer: int, guessed: np.ndarray | None, top_k: int) -> None:
            if guessed is None:
                return
            start, end = self.cursors[layer + 1], self.cursors[layer]
            coming = self.trace.experts[layer + 1, start:end].ravel().tolist()
            first = (layer + 1) * pager.experts
            resident = pager.pool_of[first].table.slot_of
            rolls, named = dice[(start * 61 + layer) % len(dice)], []
            for i, expert in enumerate(dict.fromkeys(coming)):
                if rolls[i % top_k] < NAMED:
                    named.append(expert)
                if first + expert not in resident and rolls[top_k + i % top_k] < WASTED:
                    at = (start * 977 + layer * 31 + i * 7) % (len(decoys) - 16)
                    wrong = (e for e in decoys[at : at + 16] if first + e not in resident)
                    named += [e for e in wrong if e not in coming and e not in named][:1]
            Lookahead.read_ahead(lookahead, layer + 1, named)

        lookahead.act = act


class _Replayed(nn.Module):
    def __init__(self, experts: nn.Module, replay: Replay, index: int):
        super().__init__()
        dict.update(self, experts)
        self.inner, self.replay, self.index = experts.__call__, replay, index

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        cursors, start = self.replay.cursors, self.replay.cursors[self.index]
        cursors[self.index] = end = start + indices.size // indices.shape[-1]
        ids = self.replay.ids[self.index][start:end].reshape(indices.shape)
        return self.inner(x, mx.depends(ids, indices))
