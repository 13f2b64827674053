"""Calls of the model by code that knows nothing of paging, such as mlx-lm's generation loops."""

import functools
import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..errors import ContextError, UsageError
from ..memory.costs import SAMPLING_BYTES
from ..memory.lending import Chunk, Loan
from ..paging.layer import Phase
from . import kvcache
from .embedding import PagedEmbedding
from .kvcache.attention import with_our_caches
from .layerwise import Layerwise
from .runtime import Runtime


def runtime_of(model: nn.Module) -> Runtime:
    runtime = getattr(model, "_mep", None)
    if not isinstance(runtime, Runtime):
        raise UsageError("This model does not page. Load it with mlx_expert_pager.load.")
    return runtime


def plain_call(model: nn.Module) -> Callable[..., mx.array]:
    """The model's own `__call__`, for whoever runs its passes through the Runtime."""
    return functools.partial(with_our_caches, inspect.unwrap(type(model).__call__), model)


def attach(model: nn.Module, runtime: Runtime) -> None:
    """Send the model's calls through the Runtime. It stays an instance of its own class."""
    original = type(model)
    own = inspect.unwrap(original.__call__)
    parameters = list(inspect.signature(own).parameters)[2:]
    caller = _Caller(runtime)

    @functools.wraps(own)
    def call(self: nn.Module, inputs: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return caller.forward(self, inputs, kwargs | dict(zip(parameters, args)))

    members: dict[str, Any] = {"__call__": call, "__module__": original.__module__}
    if settings := runtime.plan.shape.kv_quantization:
        make_cache = getattr(original, "make_cache", kvcache.plain)
        members["make_cache"] = lambda self: kvcache.quantize(make_cache(self), settings)
    object.__setattr__(model, "__class__", type(original.__name__, (original,), members))
    model._mep = runtime
    for module in model.modules():
        if isinstance(module, PagedEmbedding):
            module.gate = runtime.rows


class _Caller:
    """Holds such calls to the plan. It owns the charge for the widest batch so far, and serves
    one thread at a time, as mlx-lm's models do."""

    def __init__(self, runtime: Runtime):
        self._runtime, self._widest = runtime, 1

    def forward(self, model: nn.Module, inputs: mx.array, kwargs: dict[str, Any]) -> mx.array:
        """In as many chunks as the workspace needs."""
        runtime, call = self._runtime, plain_call(model)
        embeddings, cache = kwargs.get("input_embeddings"), kwargs.get("cache")
        batch, tokens = (inputs if embeddings is None else embeddings).shape[:2]
        position = kvcache.position(cache) if cache else 0
        self._admit(batch, position + tokens)
        plan = runtime.plan
        given = {name for name, value in kwargs.items() if value is not None}
        fits = plan.next_chunk(position, tokens, batch) == tokens
        if not (fits or given <= {"cache", "input_embeddings"}):
            if plan.budget is not None:
                raise ContextError(
                    f"{tokens} tokens with a mask of their own can't be cut into chunks, and don't "
                    "fit the budget at once. Pass fewer at a time."
                )
            fits = True
        # These callers don't say what a pass is for, and only decoding feeds one token at a time.
        if tokens == 1:
            step = functools.partial(call, inputs, **kwargs)
            return runtime.run_pass(
                Phase.DECODE, batch, step, cache=cache or [], patient=False, replies=batch
            )
        if cache is None and not fits:
            cache = kwargs["cache"] = kvcache.make(model)

        def feed(start: int, count: int, layers: list[Any] | None) -> mx.array:
            span = slice(start, start + count)
            cut = {} if embeddings is None else {"input_embeddings": embeddings[:, span]}
            own = {} if layers is None else {"cache": layers}
            return call(inputs if inputs is None else inputs[:, span], **kwargs | cut | own)

        logits: list[mx.array] = []
        try:
            while (done := sum(part.shape[1] for part in logits)) < tokens:
                if done:
                    mx.eval(kvcache.arrays(cache or []))
                at, left = position + done, tokens - done
                if cache and not fits and batch == 1 and (loan := self._borrow(cache, at, left)):
                    logits += self._layer_by_layer(loan, cache, feed, done)
                    continue
                count = left if fits else runtime.plan.next_chunk(at, left, batch)
                count = _never_one(count, left) if batch > 1 else count
                chunk = functools.partial(feed, done, count, cache)
                logits.append(runtime.run_pass(Phase.PREFILL, batch * count, chunk, replies=batch))
                kvcache.compact(cache or [])
        finally:
            if not fits:
                runtime.stretches.lend(position, [])
        return logits[0] if len(logits) == 1 else mx.concatenate(logits, axis=1)

    def _borrow(self, cache: list[Any], position: int, tokens: int) -> Loan | None:
        """A stretch holds the layers that can't be rewound twice. So the caller's cache may have no
        others than the plan's, as a batch's would, or one that `max_kv_size` bounds."""
        plan = self._runtime.plan
        planned = [layer.rewinds for layer in plan.shape.cache]
        if list(map(kvcache.rewindable, kvcache.leaves(cache))) != planned:
            return None
        chunks = [Chunk(count, has_logits=True) for count in plan.chunks(position, tokens)]
        return self._runtime.stretches.lend(position, chunks)

    def _layer_by_layer(
        self, loan: Loan, cache: list[Any], feed: Callable[..., mx.array], start: int
    ) -> list[mx.array]:
        """The logits of the loan's chunks, or of none if it was given up."""
        logits: list[mx.array] = []

        def feed_next(count: int, layers: list[Any]) -> None:
            logits.append(feed(start + sum(part.shape[1] for part in logits), count, layers))

        with closing(Layerwise(self._runtime, loan, cache, feed_next)) as stretch:
            while stretch.done < 1:
                if not stretch.step():
                    return []
            for _ in stretch.commit():
                pass
        return logits

    def _admit(self, batch: int, length: int) -> None:
        plan = self._runtime.plan
        if plan.budget is not None and batch * length > plan.context:
            raise ContextError(
                f"{batch * length} tokens don't fit the context of {plan.context} that the budget "
                "reserves. Load with a larger `context`, or send less."
            )
        if batch > self._widest:
            # Each further row is sampled, and has a cache whose spare room and state are its own.
            row = SAMPLING_BYTES * plan.shape.vocabulary + plan.kv(0)
            self._runtime.charge("batch", (batch - 1) * row)
            self._widest = batch


def _never_one(count: int, left: int) -> int:
    """mlx-lm takes a lone token for a decode step, which has no place for a batch's padding."""
    count = max(count, 2)
    if left - count != 1:
        return count
    return count - 1 if count > 2 else left
