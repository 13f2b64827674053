"""`--router-bias`: while decoding, routers prefer experts that are in memory. Lossy.

Only the choice is changed. The model's own code still picks the experts and weighs them by their
true scores: those that it must not pick are hidden from it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from shard_tools.formats.catalog import Catalog, Layer
from shard_tools.routers import find_router, find_scorer, module_at, replace_module

from ..errors import UsageError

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
        self._ranks: list[_Ranks] = []
        for index, layer in enumerate(catalog.layers if strength else ()):
            self._left_out[index, : layer.num_experts] = [not each for each in layer.layouts]
            self._ranks.append(_Ranks.of(sum(map(bool, layer.layouts)), top_k, strength))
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
                masks[layer][chosen] = True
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

    def choose(self, layer: int, ranking: mx.array, log_mass: mx.array | None = None) -> mx.array:
        """Each token's experts. The router would take the highest of `ranking`, and weigh them by
        the exponential of that, or of `log_mass`."""
        step = self._step
        assert step
        # Lookahead may have run this router already. The real call comes later, and replaces it.
        step.chosen[layer], step.changed[layer] = _choose(
            ranking, log_mass, step.resident[layer], *self._ranks[layer]
        )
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
        return _hide_others(logits, self._bias.choose(self._layer, logits))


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
        ranking, log_mass = self._scores(x)
        ids, correction = self._bias.choose(self._layer, ranking, log_mass), self.router[CORRECTION]
        hidden = mx.full(ranking.shape, -mx.inf)
        try:
            self.router[CORRECTION] = mx.put_along_axis(hidden, ids, mx.array(0.0), -1)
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


class _Ranks(NamedTuple):
    """Constants for a layer's scores in ascending order, without the experts that it lacks."""

    bonus: mx.array  # The scores' product with this is what a resident expert gains.
    kept: mx.array  # Infinite for the better half of the choices: at least two, but never all.
    own: mx.array  # The places of the router's own choices.

    @classmethod
    def of(cls, experts: int, top_k: int, strength: float) -> "_Ranks":
        # Two thirds of the scores lie between these, so half the distance is a standard deviation.
        bonus, kept = np.zeros((experts, 1), np.float32), np.zeros(experts, np.float32)
        bonus[experts // 6], bonus[-1 - experts // 6] = -strength / 2, strength / 2
        kept[-min(max(2, top_k // 2), top_k - 1) :] = np.inf
        return cls(*map(mx.array, (bonus, kept, np.arange(experts, dtype=np.uint32)[-top_k:])))


@_fused
def _choose(
    ranking: mx.array,
    log_mass: mx.array | None,
    resident: mx.array,
    bonus: mx.array,
    kept: mx.array,
    own: mx.array,
) -> tuple[mx.array, mx.array]:
    """The chosen experts, and whether each is one that the router didn't choose."""
    order = mx.argsort(ranking)[..., -kept.size :]
    scores = mx.take_along_axis(ranking, order, -1).astype(mx.float32)
    preferred = mx.where(resident[order], scores + scores @ bonus, scores) + kept
    places = mx.argpartition(preferred, -own.size)[..., -own.size :]
    mass = scores if log_mass is None else mx.take_along_axis(log_mass, order, -1)
    ours, theirs = _total(mx.take_along_axis(mass, places, -1)), _total(mass[..., -own.size :])
    places = mx.where(ours - theirs >= math.log(1 - MAX_LOSS), places, own)
    return mx.take_along_axis(order, places, -1), places < kept.size - own.size


@_fused
def _hide_others(logits: mx.array, ids: mx.array) -> mx.array:
    """The others all get their mean probability, so that a softmax over every expert still gives
    the chosen ones their true weights."""
    chosen = mx.take_along_axis(logits, ids, -1)
    others = mx.put_along_axis(logits, ids, mx.array(-mx.inf, logits.dtype), -1)
    mean = _total(others.astype(mx.float32)) - math.log(logits.shape[-1] - ids.shape[-1])
    lowest = chosen.min(-1, keepdims=True)
    below = lowest - (1 + mx.abs(lowest)) / 32  # By more than 16 bits round.
    hidden = mx.broadcast_to(mx.minimum(mean.astype(logits.dtype), below), logits.shape)
    return mx.put_along_axis(hidden, ids, chosen, -1)


def _total(log_mass: mx.array) -> mx.array:
    return mx.logsumexp(log_mass, -1, keepdims=True)
