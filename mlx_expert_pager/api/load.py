"""A paged model for mlx-lm's own generation loops."""

import os
from dataclasses import replace
from typing import Any

import mlx.nn as nn

from ..counters import Stats
from ..errors import UsageError, translated
from ..model.adapters import adapters_of
from ..model.finalizer import refuse_if_forked
from ..model.forward import runtime_of
from ..model.loading import open_model
from ..model.spec import ModelSpec
from ..options import Options
from .arguments import resolve


def load(
    source: str | os.PathLike[str],
    budget: str | int | None = "auto",
    resident: float | None = None,
    **options: Any,
) -> tuple[nn.Module, Any]:
    """A model and tokenizer that mlx-lm's `generate` and `stream_generate` accept.

    The caller owns the KV cache, so one of `context` tokens is reserved from the start, and a
    call that would pass it raises ContextError. Dropping the model frees everything. It takes one
    adapter at most, which applies to every call.
    """
    refuse_if_forked()
    _refuse_session_options(Options.of(**options))
    source, checked, _ = resolve(source, budget, resident, options)
    # The settings file may have set these, for Sessions.
    checked = replace(checked, draft_model=None, parallel=None)
    if len(checked.adapters or ()) > 1:
        raise UsageError("Several adapters need a Session, whose requests choose among them.")
    with translated():
        spec = ModelSpec(source, checked)
        model = open_model(spec, caller_owns_cache=True)
        adapters_of(model).use(next(iter(checked.adapters or ()), None))
        return model, spec.tokenizer


def _refuse_session_options(options: Options) -> None:
    asked = {
        "draft_model": options.draft_model,
        "speculation": options.speculation == "on",
        "prompt_cache": options.prompt_cache_bytes,
        "parallel": (options.parallel or 1) > 1,
        "sampling": options.sampling == "model",
    }
    for name, is_asked in asked.items():
        if is_asked:
            raise UsageError(f"{name} needs a Session, which owns the generation loop.")


def stats(model: nn.Module) -> Stats:
    return runtime_of(model).stats()
