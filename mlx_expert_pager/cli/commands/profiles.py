"""calibrate and simulate."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from ...errors import UsageError
from ...texts import MAX_TOKENS, PROMPTS
from .. import flags
from ..command import command
from ..display import show_json, show_table


@command()
@click.argument("model")
@click.option(
    "--prompts",
    "files",
    type=flags.UserPath(exists=True),
    multiple=True,
    help="Your own: one on each line, or JSON Lines with prompt and task.",
)
@click.option(
    "--per-task",
    type=click.IntRange(1, 64),
    default=PROMPTS,
    help="Built-in prompts for each task.",
)
@click.option("--max-tokens", type=click.IntRange(1), default=MAX_TOKENS, help="Of each reply.")
@click.option(
    "--import", "incoming", type=flags.UserPath(exists=True), help="Add this profile file instead."
)
@click.option(
    "--export",
    type=flags.UserPath(),
    help="Write the profile to this file. Alone, it calibrates only if there is none.",
)
@flags.loading
def calibrate(
    model: str,
    files: tuple[Path, ...],
    per_task: int,
    max_tokens: int,
    incoming: Path | None,
    export: Path | None,
    **options: Any,
) -> None:
    """Learn which experts each task uses. They are then in memory for the first reply."""
    from ...api import calibration
    from ...api.session import Session
    from ...checks import check_npz_output
    from ...model.spec import ModelSpec
    from ...options import Options
    from ...placement.classifier import TASKS, check_task
    from ...texts import read_prompts

    if export:
        check_npz_output(export, "profile", "uses")
    task = check_task(options.pop("task"))
    piped = {file: list(read_prompts(file)) for file in files if not file.is_file()}

    def prompts() -> Iterator[tuple[str | None, str]]:
        for file in files:
            # A pipe, as in `--prompts <(...)`, can be read only once.
            entries = read_prompts(file) if file.is_file() else piped[file]
            yield from ((check_task(own) or task, prompt) for own, prompt in entries)
        yield from () if files else calibration.built_in_prompts(per_task, task)

    if task and task not in TASKS and not files:
        raise UsageError(f"There are no built-in prompts for {task}. Give some with --prompts.")
    count = sum(1 for _ in prompts())  # This also refuses a bad file before the model loads.
    profiles = ModelSpec(model, Options.of(**flags.given(options))).profiles()
    if incoming:
        profiles.add_file(incoming)
    if files or task or not (incoming or (export and profiles.counts.tokens)):
        with Session(model, **flags.given(options)) as session:
            calibration.calibrate(session, prompts(), count, max_tokens)
            profiles = session.runtime.learner.profiles
    if export:
        profiles.export(export)
    tokens = profiles.counts.tokens
    show_table(("task", "tokens"), [(t, round(n)) for t, n in sorted(tokens.items())])


@command(first=("resident",))
@click.argument("turns", nargs=-1, required=True, type=flags.UserPath(exists=True))
@click.option(
    "--resident",
    type=click.FloatRange(0, 1, min_open=True),
    required=True,
    metavar="F",
    help="The share of experts that fit in memory.",
)
@click.option(
    "--learn",
    type=flags.UserPath(exists=True),
    multiple=True,
    help="A trace to learn from first. May be repeated.",
)
@click.option(
    "--plot", type=flags.UserPath(), help="Also plot misses against residency, as .png or .svg."
)
@flags.as_json
def simulate(
    turns: tuple[Path, ...],
    resident: float,
    learn: tuple[Path, ...],
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay routing traces through the policies. They are mep's, per-layer LRU and the optimum."""
    from ...measure import simulate as simulating

    trace, weights = simulating.read(turns, learn)
    outcomes = simulating.compare(trace, weights, resident)
    if plot:
        simulating.plot(trace, weights, plot)
    if as_json:
        return show_json({name: vars(outcome) for name, outcome in outcomes.items()})
    rows = [
        (name, f"{o.miss_rate:.2%}", f"{o.reads_per_token:.1f}") for name, o in outcomes.items()
    ]
    show_table(("policy", "misses", "reads a token"), rows)
