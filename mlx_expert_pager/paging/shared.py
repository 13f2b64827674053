"""Computing a layer's shared expert while its gate waits for the routed ones.

Where the gate is on another stream, as on Metal, the GPU stops at the first kernel that needs the
slots. A model calls its shared expert after that, so it is called ahead of its turn here.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

NAMES = "shared_expert", "shared_experts", "shared_mlp"  # In mlx-lm's MoE blocks.


class SharedExpert:
    """Owns the output from when it is built until the model asks for it. Used by the thread that
    runs the model."""

    def __init__(self, module: nn.Module):
        self._early: tuple[mx.array, mx.array] | None = None  # Its input and its output.
        self._module, self._original = module, type(module).__call__
        self._last_input: int | None = None  # Its `id`, for the routed experts' last input.
        self._follows = False  # The model has called it after them, with that same input.
        members = {"__call__": lambda module, *args, **kwargs: self._call(*args, **kwargs)}
        kind = type(type(module).__name__, (type(module),), members)
        object.__setattr__(module, "__class__", kind)

    @classmethod
    def of(cls, block: nn.Module) -> "SharedExpert | None":
        return next((cls(block[name]) for name in NAMES if name in block), None)

    def meanwhile(self, x: mx.array, slots: mx.array) -> mx.array:
        """Submits the gate that gives `slots`. Returns `x`, to be used after the shared expert."""
        self._last_input = id(x)
        if not self._follows:
            return x
        mx.async_eval(slots)
        self._early = x, self._original(self._module, x)
        return mx.depends(x, self._early[1])

    def _call(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        early, self._early = self._early, None
        self._follows = id(x) == self._last_input and not (args or kwargs)
        self._last_input = None
        if early and early[0] is x and self._follows:
            return early[1]
        return self._original(self._module, x, *args, **kwargs)
