"""`--router-bias`: while decoding, routers prefer experts that are in memory. Lossy.

Only the choice is changed. The model's own code still picks the experts and weighs them by their
true scores: those that it must not pick are hidden from it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools.formats.catalog import Catalog, Layer
from shard_tools.routers import find_router, find_scorer, module_at, replace_module

from ..errors import UsageError

ALWAYS_KEPT = 2  # Of the router's first choices.
MAX_LOSS = 0.2  # Of the probability that a router gives its own choices, for each token.
CORRECTION = "e_score_correction_bias"

# Metal pays for each operation. Elsewhere, compiling would stall the first token for seconds.
_fused: Any = mx.compile if mx.metal.is_available() else lambda function: function


def obstacle(model: nn.Module, catalog: Catalog, top_k: int) -> str | None:
    """Why this model's routers can't be biased, if they can't."""
    if top_k == 1:
        return "it picks one expert, and a first choice is always kept"
    if not all(_find(model, layer) for layer in catalog.layers):
        return "mep can't change its choices and leave their weights alone"
    return None


def unwrapped(model: nn.Module, path: str) -> str:
    """The path of the model's own module, for an adapter, which must act before the bias does."""
    return f"{path}.router" if isinstance(module_at(model, path), _Biased) else path


@dataclass
class Choices:
    """Of one biased step. Its arrays are lazy, and those of `chosen` and `changed` are by layer."""

    resident: dict[int, mx.array]  # What the routers of its paged layers go by.
    chosen: dict[int, mx.array] = field(default_factory=dict)
    changed: dict[int, mx.array] = field(default_factory=dict)  # Those that the bias brought in.
    changes: mx.array | None = None  # Their number, once the step is built.


class RouterBias:
    """Owns the choices of the step that is being built, and the count of those that were changed.
    Used by the thread that runs the model, but any may read the counts."""

    def __init__(self, model: nn.Module, catalog: Catalog, strength: float, top_k: int):
        """Wraps the model's routers, unless `strength` is 0. Ask `obstacle` first."""
        self.strength, self._top_k = strength, top_k
        self.possible = not obstacle(model, catalog, top_k)
        self.choices = self.changed_choices = 0
        self._step: Choices | None = None
        self._left_out = np.ones(catalog.shape, bool)
        for index, layer in enumerate(catalog.layers if strength else ()):
            self._left_out[index, : layer.num_experts] = [not each for each in layer.layouts]
            if found := _find(model, layer):
                path, wrapper = found
                replace_module(model, path, wrapper(module_at(model, path), self, index))

    @contextmanager
    def applied(self, resident: np.ndarray, running: Choices | None) -> Iterator[Choices]:
        """Around the building of a step. Its routers run ahead of the host, so all go by what is
        `resident` now. If the step before is still `running`, its choices count as resident too."""
        held = resident | self._left_out
        masks = {n: mx.array(held[n]) for n in np.flatnonzero(~held.all(axis=1)).tolist()}
        for layer, chosen in running.chosen.items() if running else ():
            if layer in masks:
                width = chosen.shape[-1]
                masks[layer] = masks[layer][:width] | chosen.reshape(-1, width).any(axis=0)
        try:
            self._step = step = Choices(masks)
            yield step
        finally:
            self._step = None
        if step.changed:
            step.changes = mx.concatenate(list(step.changed.values()), axis=-1).sum()
            mx.async_eval(step.changes)

    def count(self, step: Choices, tokens: int) -> None:
        """Once its routers have run."""
        self.choices += tokens * len(self._left_out) * self._top_k
        self.changed_choices += 0 if step.changes is None else int(step.changes)

    def applies_to(self, layer: int) -> bool:
        return self._step is not None and layer in self._step.resident

    def choose(self, layer: int, ranking: mx.array, log_mass: mx.array) -> mx.array:
        """Whether each token is to use each expert. The router would take the highest of `ranking`,
        and weigh them by `exp(log_mass)`."""
        step = self._step
        assert step
        resident = step.resident[layer][: ranking.shape[-1]]
        settings = self._top_k, int((~self._left_out[layer]).sum()), self.strength
        # Lookahead may have run this router already. The real call comes later, and replaces it.
        step.chosen[layer], step.changed[layer] = _choose(ranking, log_mass, resident, *settings)
        return step.chosen[layer]


class _Biased(nn.Module):
    def __init__(self, router: nn.Module, bias: RouterBias, layer: int):
        super().__init__()
        self.router, self._bias, self._layer = router, bias, layer


class _BiasedScorer(_Biased):
    """Around the linear map of a router that takes its highest outputs."""

    def __call__(self, x: mx.array) -> mx.array:
        logits = self.router(x)
        if not self._bias.applies_to(self._layer):
            return logits
        return _hide_others(logits, self._bias.choose(self._layer, logits, logits))


class _BiasedGate(_Biased):
    """Around a router that ranks experts by a sigmoid plus a correction, and weighs them by the
    sigmoid alone, as Nemotron's does."""

    def __init__(self, router: nn.Module, bias: RouterBias, layer: int):
        super().__init__(router, bias, layer)
        x = mx.random.normal((1, 8, router.weight.shape[1]), key=mx.random.key(0))
        ranking, _ = self._scores(x := x.astype(router.weight.dtype))
        ids = next(each for each in router(x) if mx.issubdtype(each.dtype, mx.integer))
        theirs, ours = mx.take_along_axis(ranking, ids, axis=-1), mx.topk(ranking, ids.shape[-1])
        if not mx.allclose(mx.sort(theirs), mx.sort(ours), atol=0.01):
            raise UsageError(
                f"The router {type(router).__module__}.{type(router).__name__} can't be biased: "
                "it ranks experts in a way that mep doesn't know. Leave out --router-bias."
            )

    def _scores(self, x: mx.array) -> tuple[mx.array, mx.array]:
        mass = mx.sigmoid((x @ self.router.weight.T).astype(mx.float32))
        return mass + self.router[CORRECTION], mx.log(mass)

    def __call__(self, x: mx.array) -> Any:
        if not self._bias.applies_to(self._layer):
            return self.router(x)
        chosen, correction = (
            self._bias.choose(self._layer, *self._scores(x)),
            self.router[CORRECTION],
        )
        try:
            self.router[CORRECTION] = mx.where(chosen, correction, -mx.inf)
            return self.router(x)
        finally:
            self.router[CORRECTION] = correction


def _find(model: nn.Module, layer: Layer) -> tuple[str, type[_Biased]] | None:
    """The module to wrap, and its wrapper."""
    if path := find_scorer(model, layer.path, layer.num_experts):
        return path.removesuffix(".scorer"), _BiasedScorer  # Outside a baked build's mask.
    if path := find_router(model, layer.path, layer.num_experts):
        router = module_at(model, path)
        if {"weight", CORRECTION} == router.keys() and (getattr(router, "n_group", 1) or 1) == 1:
            return path, _BiasedGate
    return None


@_fused
def _choose(
    ranking: mx.array,
    log_mass: mx.array,
    resident: mx.array,
    top_k: int,
    present: int,
    strength: float,
) -> tuple[mx.array, mx.array]:
    """Masks of the chosen experts, and of those among them that the router didn't choose."""

    def nth_best(ascending: mx.array, n: int) -> mx.array:
        return ascending[..., ascending.shape[-1] - n, None]

    # 16-bit scores often tie. This tilt is far smaller than their rounding.
    ranking = ranking.astype(mx.float32)
    ranking = ranking + mx.arange(ranking.shape[-1]) * 2e-7 * mx.clip(mx.abs(ranking), 1, 1e4)
    ordered = mx.sort(ranking)
    own = ranking >= nth_best(ordered, top_k)
    # Two thirds of the scores lie between these, so half the distance is a standard deviation.
    spread = (nth_best(ordered, present // 6 + 1) - nth_best(ordered, present - present // 6)) / 2
    kept = ranking >= nth_best(ordered, min(ALWAYS_KEPT, top_k - 1))
    preferred = mx.where(kept, mx.inf, ranking + strength * spread * resident)
    chosen = preferred >= nth_best(mx.sort(preferred), top_k)
    mass = mx.softmax(log_mass.astype(mx.float32), axis=-1)
    bounded = (mass * (chosen - (1 - MAX_LOSS) * own)).sum(axis=-1, keepdims=True) >= 0
    return mx.where(bounded, chosen, own), bounded & chosen & ~own


@_fused
def _hide_others(logits: mx.array, chosen: mx.array) -> mx.array:
    """The others all get their mean probability, so that a softmax over every expert still gives
    the chosen ones their true weights."""
    wide = logits.astype(mx.float32)
    others = mx.logsumexp(mx.where(chosen, -mx.inf, wide), axis=-1, keepdims=True)
    mean = others - mx.log((~chosen).sum(axis=-1, keepdims=True))
    lowest = mx.where(chosen, wide, mx.inf).min(axis=-1, keepdims=True)
    below = lowest - (1 + mx.abs(lowest)) / 32  # By more than 16 bits round.
    return mx.where(chosen, logits, mx.minimum(mean, below).astype(logits.dtype))
