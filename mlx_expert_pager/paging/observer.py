"""How measuring, calibration and tracing take part in forward passes."""

import mlx.core as mx
import numpy as np


class Observer:
    """Override what you need, and give it to `Runtime.observe`. Calls come from the thread that
    runs the model, and `layer` counts MoE layers."""

    # Whole layers and gates never read the router's ids back, unless an observer asks for them.
    needs_routing = False

    def choose(self, layer: int, indices: mx.array) -> mx.array:
        """The experts to run. Only benchmarks replace the router's, to replay a trace."""
        return indices

    def guess(self, layer: int) -> list[int] | None:
        """The experts of `layer` to read ahead, in place of those that lookahead names."""
        return None

    def routed(self, layer: int, ids: np.ndarray) -> None:
        """A layer's experts, `[tokens, top_k]`. Copy the array to keep it. Behind gates
        they are known only when the pass ends."""

    def computed(self, layer: int, indices: mx.array, output: mx.array) -> None:
        """Each chosen expert's output, which may still be lazy."""

    def pass_ended(self) -> None:
        """Not called for a pass that broke off."""


class RoutingRecorder(Observer):
    """Keeps each layer's choices, pass by pass. Read them while no pass is running."""

    needs_routing = True

    def __init__(self, layers: int):
        self.passes: list[list[np.ndarray]] = [[] for _ in range(layers)]
        self._pending: dict[int, np.ndarray] = {}

    def routed(self, layer: int, ids: np.ndarray) -> None:
        self._pending[layer] = ids.astype(np.int16)

    def pass_ended(self) -> None:
        pending, self._pending = self._pending, {}
        for layer, ids in pending.items():
            self.passes[layer].append(ids)

    def routing(self) -> np.ndarray | None:
        """`[layers, tokens, top_k]`, or None if no pass has ended."""
        return np.stack([np.concatenate(x) for x in self.passes]) if all(self.passes) else None
