"""Calls of the model by code that knows nothing of paging, such as mlx-lm's generation loops."""

import functools
import inspect
from contextlib import closing
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..errors import ContextError, UsageError
from ..memory.costs import SAMPLING_BYTES
from ..memory.lending import Chunk, Loan
from ..paging.layer import Phase
from . import kvcache
from .embedding import PagedEmbedding
from .finalizer import refuse_if_forked
from .layerwise import LayerwisePrefill
from .runtime import Runtime
from .step import Step


def runtime_of(model: nn.Module) -> Runtime:
    runtime = getattr(model, "_mep", None)
    if not isinstance(runtime, Runtime):
        raise UsageError("This model does not page. Load it with mlx_expert_pager.load.")
    return runtime


def attach(model: nn.Module, runtime: Runtime) -> None:
    """Send the model's calls through the Runtime. It stays an instance of its own class."""
    original = type(model)
    own = inspect.unwrap(original.__call__)
    parameters = list(inspect.signature(own).parameters)[2:]
    caller = _Caller(runtime)
    runtime.runner.attach(model)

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
        self._runtime, self._widest, self._decoding = runtime, 1, False

    def forward(self, model: nn.Module, inputs: mx.array, kwargs: dict[str, Any]) -> mx.array:
        """In as many chunks as the workspace needs."""
        refuse_if_forked()
        runtime, given = self._runtime, {k: v for k, v in kwargs.items() if v is not None}
        embeddings, cache = given.pop("input_embeddings", None), given.pop("cache", None)
        rows, tokens = (inputs if embeddings is None else embeddings).shape[:2]
        position = kvcache.position(cache) if cache else 0
        self._admit(rows, position + tokens)
        fits = runtime.plan.next_chunk(position, tokens, rows) == tokens
        if given and not fits and runtime.plan.budget is not None:
            raise ContextError(
                f"{tokens} tokens with a mask of their own can't be cut into chunks, and don't "
                "fit the budget at once. Pass fewer at a time."
            )
        whole = fits or bool(given)
        caches = [cache] if cache else [] if whole else [kvcache.make(model)]
        # These callers don't say what a pass is for, and only decoding feeds one token at a time.
        phase = Phase.DECODE if tokens == 1 else Phase.PREFILL
        # mlx-lm feeds a prompt's last token alone, so the first such step is still the prompt's.
        biased, self._decoding = self._decoding and tokens == 1 and position > 0, tokens == 1
        adapter = model._mep_adapters.active
        step = Step(phase, inputs, caches, embeddings, given, adapter=adapter, biased=biased)
        if whole:
            return runtime.runner.run(step)
        logits: list[mx.array] = []
        try:
            while (done := sum(part.shape[1] for part in logits)) < tokens:
                logits += self._next_chunks(step.part(done, tokens - done), position + done)
        finally:
            runtime.lender.repay()
        return mx.concatenate(logits, axis=1)

    def _next_chunks(self, rest: Step, position: int) -> list[mx.array]:
        """The logits of its first chunk, or of as many as can be read layer by layer. None at all
        if that was given up."""
        runtime, (rows, left) = self._runtime, rest.shape
        if not (loan := self._borrow(rest, position)):
            count = runtime.plan.next_chunk(position, left, rows)
            return [
                runtime.runner.run(rest.part(0, _never_one(count, left) if rows > 1 else count))
            ]
        with closing(LayerwisePrefill(runtime.lender, loan, rest)) as prefill:
            while prefill.running:
                runtime.runner.run(replace(rest, layerwise=prefill))
            if not prefill.done:
                return []
            list(prefill.commit())
            return [logits for _, logits in prefill.take_logits()]

    def _borrow(self, rest: Step, position: int) -> Loan | None:
        """Layers that can't be rewound are held twice meanwhile. So the caller's cache may have no
        others than the plan's, as a batch's would, or one that `max_kv_size` bounds."""
        plan, (rows, tokens) = self._runtime.plan, rest.shape
        planned = [layer.rewinds for layer in plan.shape.cache]
        if rows > 1 or list(map(kvcache.rewindable, kvcache.leaves(rest.caches[0]))) != planned:
            return None
        chunks = [Chunk(count, has_logits=True) for count in plan.chunks(position, tokens)]
        return self._runtime.lender.lend(position, chunks)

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
