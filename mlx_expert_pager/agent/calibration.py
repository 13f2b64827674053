"""Building a profile ahead of use, by answering prompts of each task."""

from functools import partial

import mlx.core as mx
import numpy as np

from shard_tools import report
from shard_tools.counts import Counts

from ..placement.classifier import GENERAL, TASKS, classify, examples
from ..runtime.layer import PagedExperts, PagedLayer
from ..runtime.options import check_task
from .request import Request
from .session import Session

VITAL = 50  # Times the median output. Ordinary experts stay under 30; the others pass 100.


def built_in_prompts(each: int, only: str | None = None) -> list[tuple[str | None, str]]:
    tasks = [only] if only else [task for task in TASKS if task != GENERAL]
    return [(task, prompt) for task in tasks for prompt in examples(task)[:each]]


def calibrate(session: Session, prompts: list[tuple[str | None, str]], max_tokens: int) -> None:
    """Prompts without a task are classified."""
    runtime = session.engine.runtime
    runtime.pager.observed = True
    labelled = [(check_task(task) or classify(prompt), prompt) for task, prompt in prompts]
    # The template's own tokens belong to no task, so they are read once without learning.
    runtime.learning = False
    session.chat([{"role": "user", "content": "?"}], max_tokens=1)
    runtime.learning = True
    longest = session.context - max_tokens - session.count_tokens("")
    for done, (task, prompt) in enumerate(labelled):
        report.progress("Calibrating", done, len(labelled), "prompts")
        while len(prompt) > 1 and session.engine.dialect.count(prompt, longest) >= longest:
            prompt = prompt[: len(prompt) * 3 // 4]
        session.chat([{"role": "user", "content": prompt}], task=task, max_tokens=max_tokens)
    report.progress("Calibrating", 1, 1)
    mark_vital(session)
    session.run(runtime.save_profile)


def mark_vital(session: Session) -> None:
    """Find the experts whose output dwarfs all others', and mark them in the profile.

    They fire on a sequence's first token alone, so by use they look expendable. But attention
    leans on what they write there: without one such expert, Granite writes noise.
    """
    engine, runtime = session.engine, session.engine.runtime
    vital = np.zeros(runtime.plan.catalog.shape, bool)

    def watched(layer: PagedLayer, x: mx.array, indices: mx.array) -> mx.array:
        y = layer(x, indices)
        sizes = np.asarray(mx.linalg.norm(y.astype(mx.float32), axis=-1))
        vital[layer.index, np.asarray(indices)[sizes > VITAL * np.median(sizes)]] = True
        return y

    def probe() -> None:
        modules = [m for m in engine.model.modules() if isinstance(m, PagedExperts)]
        layers, learning, runtime.learning = [m.layer for m in modules], runtime.learning, False
        try:
            for module, layer in zip(modules, layers):
                module.layer = partial(watched, layer)
            chat = engine.dialect.render([{"role": "user", "content": "Hi"}], Request())
            for ids in (engine.dialect.encode(chat), engine.tokenizer.encode("The sea is wide")):
                engine.model(mx.array([ids[:4]]))
        finally:
            runtime.learning = learning
            for module, layer in zip(modules, layers):
                module.layer = layer

    session.run(probe)
    runtime.profiles.merge(Counts(runtime.plan.catalog.structure, vital=vital))
