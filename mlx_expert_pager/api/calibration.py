"""Building a profile ahead of use, by answering prompts of each task."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from shard_tools import report
from shard_tools.formats.counts import Counts

from ..chat.request import Request
from ..model.saliency import Saliency
from ..paging.observer import Observer
from ..placement.classifier import GENERAL, TASKS, check_task, classify, examples
from .session import Session

VITAL = 50  # Times the median output. Ordinary experts stay under 30; the others pass 100.


def built_in_prompts(each: int, only: str | None = None) -> list[tuple[str | None, str]]:
    tasks = [only] if only else [task for task in TASKS if task != GENERAL]
    # The tasks take turns, so that the learned score doesn't end up knowing only the last.
    rounds = zip(*(examples(task)[:each] for task in tasks))
    return [pair for prompts in rounds for pair in zip(tasks, prompts)]


class _EveryLayer(Observer):
    """Has whole layers report their routing too, so that they are learned."""

    needs_routing = True


def calibrate(
    session: Session, prompts: Iterable[tuple[str | None, str]], count: int, max_tokens: int
) -> None:
    """Of `count` prompts. Those without a task are classified."""
    runtime, engine = session.runtime, session.engine
    catalog = runtime.plan.catalog
    saliency = engine.run(lambda: Saliency(engine.model, catalog))
    measured = Counts(catalog.structure)
    runtime.observe(_EveryLayer())
    # The template's own tokens belong to no task, so they are read once without learning.
    with runtime.learner.paused():
        session.chat([{"role": "user", "content": "?"}], max_tokens=1)
    runtime.observe(saliency)
    runtime.charge("calibration", runtime.statement()["placement"])  # A second set of weights.
    with runtime.learner.calibrating():
        for done, (task, prompt) in enumerate(prompts):
            report.progress("Calibrating", done, count, "prompts")
            task = check_task(task) or classify(prompt)
            while len(prompt) > 1 and session.count_tokens(prompt) + max_tokens >= session.context:
                prompt = prompt[: len(prompt) * 3 // 4]
            session.chat([{"role": "user", "content": prompt}], task=task, max_tokens=max_tokens)
            measured.saliency[task] = measured.saliency.get(task, 0) + engine.run(saliency.take)
        report.progress("Calibrating", 1, 1)
        runtime.stop_observing(saliency)
        runtime.learner.save(measured)
        mark_vital(session)


class _OutsizedOutputs(Observer):
    def __init__(self, shape: tuple[int, int]):
        self.found = np.zeros(shape, bool)

    def computed(self, layer: int, indices: mx.array, output: mx.array) -> None:
        sizes = np.asarray(mx.linalg.norm(output.astype(mx.float32), axis=-1))
        self.found[layer, np.asarray(indices)[sizes > VITAL * np.median(sizes)]] = True


def mark_vital(session: Session) -> None:
    """Find the experts whose output dwarfs all others', and save the profile with them marked.

    They fire on a sequence's first token alone, so by use they look expendable. But attention
    leans on what they write there: without one such expert, Granite writes noise.
    """
    runtime = session.runtime
    outsized = _OutsizedOutputs(runtime.plan.catalog.shape)
    chat = session.prompts.chat([{"role": "user", "content": "Hi"}], Request(), GENERAL)
    text = session.prompts.completion("The sea is wide", Request(), GENERAL)
    runtime.observe(outsized)
    try:
        with runtime.learner.paused():
            for prompt in (chat, text):
                session.engine.probe(prompt.tokens[:4])
    finally:
        runtime.stop_observing(outsized)
    runtime.learner.save(Counts(runtime.plan.catalog.structure, vital=outsized.found))
