"""Options that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ..errors import UsageError

Decorator = Callable[[Any], Any]
MODES = click.Choice(["auto", "on", "off"])


class UserPath(click.Path):
    """Expands `~`, which a shell leaves alone in quotes and after `=`."""

    def __init__(self, exists: bool = False, dir_okay: bool = False):
        super().__init__(exists=exists, dir_okay=dir_okay, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(Path(value).expanduser(), param, ctx)


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed. Their defaults are None, so that a setting can apply."""
    return {name: value for name, value in values.items() if value not in (None, ())}


def _by_name(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> Any:
    paths: dict[str, str] = {}
    for pair in pairs:
        name, equals, path = pair.partition("=")
        if not equals:
            raise UsageError(f"--adapter needs a name and a path, as in --adapter mine={pair}")
        if name in paths:
            raise UsageError(f"Two adapters are called {name!r}. Give each its own name.")
        paths[name] = path
    return paths or None


def _on_rank_0(command: Callable[..., None]) -> Callable[..., None]:
    """Every rank is given the same command. The others must not take its port or its stdin."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        if arguments["distributed"]:
            from ..local_models import resolve
            from ..model.loading import open_model
            from ..model.ranks.ring import join
            from ..model.spec import ModelSpec
            from ..options import Options
            from ..settings import Settings

            if not arguments["model"]:
                raise UsageError(
                    "Name the model: with --distributed, every rank must use the same."
                )
            if join().rank:
                options = given({f.name: arguments.get(f.name) for f in fields(Options)})
                model = resolve(Settings.read(), arguments["model"], **options)
                open_model(ModelSpec(model.source, Options.of(**model.load)))
        command(**arguments)

    return run


switch = functools.partial(click.option, is_flag=True, default=None)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
source = together(
    click.option("--revision", help="A branch, tag or commit of a Hugging Face repository."),
    switch("--trust-remote-code", help="Let code that comes with the model run."),
)
bits = click.option(
    "--bits", type=int, help="Shrink a 16-bit model to so many bits a weight, such as 4."
)
budget = click.option(
    "--budget", metavar="SIZE", help="The most memory that mep may use. [default: auto]"
)
disk_budget = click.option(
    "--disk-budget",
    metavar="SIZE",
    help="The most disk that downloaded experts may use. It implies --on-demand.",
)
adapters = click.option(
    "--adapter",
    "adapters",
    metavar="NAME=PATH",
    multiple=True,
    callback=_by_name,
    help="A LoRA adapter. One named after a task is used for that task. May be repeated.",
)
distributed = switch("--distributed", help="Run on several machines, started by mlx.launch.")
loading = together(
    budget,
    click.option(
        "--resident",
        type=float,
        metavar="F",
        help="Instead of a budget: the share of experts to keep in memory, such as 0.5.",
    ),
    click.option(
        "--context",
        type=int,
        help="The most tokens in a conversation. The default suits the budget.",
    ),
    bits,
    click.option(
        "--kv-bits",
        type=int,
        metavar="8|4|3",
        help="Quantise the KV cache, so that a long conversation takes less memory.",
    ),
    click.option(
        "--task",
        help="The kind of work, such as code or math, whose experts load first. A new name makes "
        "a task of your own. [default: guessed from each message]",
    ),
    click.option(
        "--kernels",
        type=click.Choice(["fast", "mlx"]),
        help="Compute with mep's kernels or with MLX's. [default: fast]",
    ),
    click.option(
        "--threads", type=int, help="CPU threads for mep's kernels. The default suits the machine."
    ),
    disk_budget,
    switch("--on-demand", help="Download only the experts that are used."),
    source,
)
router_bias = click.option(
    "--router-bias",
    metavar="off|auto|F",
    help="Read less from disk, by preferring experts that are in memory. Replies change a little. "
    "F is a strength from 0 to 2. [default: off]",
)
paging = together(
    click.option(
        "--policy",
        type=click.Choice(["task", "lru"]),
        help="Keep the experts that mep learns to expect, or those used last. [default: task]",
    ),
    click.option(
        "--lookahead",
        type=MODES,
        help="Guess the next layer's experts, and read them early. [default: auto]",
    ),
    click.option(
        "--one-graph",
        type=MODES,
        help="Run a token's layers without returning to Python. [default: auto]",
    ),
)


def generating(prompt_cache: str = "off", parallel: int = 1) -> Decorator:
    """The arguments are the command's defaults, for its help to state."""
    return together(
        loading,
        adapters,
        paging,
        router_bias,
        click.option(
            "--speculation",
            type=MODES,
            help="Guess several tokens, and check them at once. [default: auto]",
        ),
        click.option("--draft-model", metavar="MODEL", help="A small model to make those guesses."),
        click.option(
            "--trace", type=UserPath(), help="Record which experts are used, in a .npz file."
        ),
        click.option(
            "--prompt-cache",
            metavar="SIZE|off",
            help="Keep prompts on disk, so that they are not read again after a restart. "
            f"[default: {prompt_cache}]",
        ),
        click.option(
            "--parallel",
            type=int,
            help=f"The most replies that are written at once. [default: {parallel}]",
        ),
        click.option(
            "--sampling",
            type=click.Choice(["model", "greedy"]),
            help="As the model's makers advise, or always the likeliest token. [default: model]",
        ),
        distributed,
        _on_rank_0,
    )
