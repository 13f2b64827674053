"""The flags that shape a reply. For a server they are defaults, which a request may override."""

from typing import Any

import click

from ..errors import UsageError
from ..texts import tidy
from .flags import together

_EFFORTS = click.Choice(["none", "minimal", "low", "medium", "high", "xhigh", "max"])

defaults = together(
    click.option("--max-tokens", type=int, help="The longest reply. [default: until it ends]"),
    click.option(
        "--temp",
        "--temperature",
        "temperature",
        type=float,
        help="Higher is more varied. 0 takes the likeliest.",
    ),
    click.option("--top-p", type=float, help="Sample within this much probability."),
    click.option("--top-k", type=int, help="Sample among this many tokens."),
    click.option("--min-p", type=float, help="Drop tokens below this share of the likeliest."),
    click.option("--repetition-penalty", type=float, help="Above 1 discourages recent tokens."),
    click.option("--presence-penalty", type=float, help="Above 0 discourages recent tokens."),
    click.option(
        "--thinking/--no-thinking", default=None, help="Let a reasoning model think first."
    ),
    click.option("--reasoning-effort", type=_EFFORTS, help="How hard it thinks, if it can."),
    click.option("--reasoning-budget", type=int, help="End the reasoning after this many tokens."),
)
flags = together(
    click.option(
        "--system", callback=lambda _, __, text: text and tidy(text), help="The system prompt."
    ),
    defaults,
    click.option("--seed", type=int, help="Make sampling repeatable."),
    click.option("--stop", multiple=True, help="End the reply at this text. May be repeated."),
)


def check(options: dict[str, Any]) -> None:
    """So that a mistake in them is refused before anything slow happens."""
    from ..chat.request import Request
    from ..settings import REPLY

    Request.of(**{name: options[name] for name in REPLY if name in options})


def own_adapters(options: dict[str, Any]) -> list[str]:
    """Those that would never apply unless they were chosen, since no task has their name."""
    from ..placement.classifier import TASKS, check_task

    names = list(options.get("adapters") or ())
    if check_task(options.get("task")) in [name.lower() for name in names]:
        return []
    return [name for name in names if name.lower() not in TASKS]


def only_adapter(options: dict[str, Any]) -> str | None:
    if len(own := own_adapters(options)) > 1:
        raise UsageError("A reply uses one adapter. Choose it with --task NAME, or give only one.")
    return own[0] if own else None
