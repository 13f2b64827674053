"""LoRA's arithmetic, in mlx-lm's order so that it rounds the same."""

import mlx.core as mx
import mlx.nn as nn


class Lora:
    """A module's two matrices, shaped as mlx-lm saves them. Each method takes the module's input
    and its output, and gives the adapted output."""

    def __init__(self, a: mx.array, b: mx.array, scale: float, by_rows: bool):
        """`by_rows` keeps a linear layer's matrices with a row for each output, as its weights
        are. The fast kernels take no other form."""
        self._scale, self._by_rows = scale, by_rows
        self._a, self._b = (mx.contiguous(m.T) if by_rows else m for m in (a, b))
        mx.eval(self._a, self._b)

    def linear(self, x: mx.array, y: mx.array) -> mx.array:
        a, b = (self._a.T, self._b.T) if self._by_rows else (self._a, self._b)
        return y + (self._scale * (x @ a @ b)).astype(x.dtype)

    def switch(self, x: mx.array, y: mx.array, ids: mx.array, sorted_indices: bool) -> mx.array:
        z = x
        for m in (self._a, self._b):
            z = mx.gather_mm(z, m.swapaxes(-1, -2), rhs_indices=ids, sorted_indices=sorted_indices)
        return y + (self._scale * z).astype(x.dtype)

    def embedding(self, ids: mx.array, y: mx.array) -> mx.array:
        return y + (self._scale * (self._a[ids] @ self._b)).astype(y.dtype)

    def tied_head(self, x: mx.array, y: mx.array) -> mx.array:
        return y + (self._scale * (x @ self._b.T @ self._a.T)).astype(x.dtype)


class Adapted(nn.Module):
    """Stands in for a module of the trunk."""

    def __init__(self, base: nn.Module, lora: Lora):
        super().__init__()
        self.base, self.lora = base, lora


class Linear(Adapted):
    def __call__(self, x: mx.array) -> mx.array:
        return self.lora.linear(x, self.base(x))


class Switch(Adapted):
    """Some families use the experts' kind of projection in attention."""

    def __call__(self, x: mx.array, ids: mx.array, sorted_indices: bool = False) -> mx.array:
        return self.lora.switch(x, self.base(x, ids, sorted_indices), ids, sorted_indices)


class Lookup(Adapted):
    """An embedding as PEFT adapts it: where it is also the output head, that stays as it was."""

    def __call__(self, ids: mx.array) -> mx.array:
        return self.lora.embedding(ids, self.base(ids))

    def as_linear(self, x: mx.array) -> mx.array:
        return self.base.as_linear(x)


class Embedding(Lookup):
    def as_linear(self, x: mx.array) -> mx.array:
        return self.lora.tied_head(x, self.base.as_linear(x))


class Projections(dict[str, Lora]):
    """What the Pager applies to one layer's experts, by the projection's name."""

    def __call__(
        self, name: str, x: mx.array, y: mx.array, ids: mx.array, sorted_indices: bool
    ) -> mx.array:
        return self[name].switch(x, y, ids, sorted_indices) if name in self else y
