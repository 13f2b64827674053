"""Building a profile ahead of use, by answering prompts of each task."""

from shard_tools import report

from ..placement.classifier import GENERAL, TASKS, classify, examples
from ..runtime.options import check_task
from .session import Session

PROMPTS, MAX_TOKENS = 4, 64  # For each task, and of each reply.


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
    session.run(runtime.save_profile)
