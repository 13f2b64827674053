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
    return {name: value for name, value in values.items() if value is not None}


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
            from ..model.loading import open_model
            from ..model.ranks.ring import join
            from ..model.spec import ModelSpec
            from ..options import Options

            if not arguments["model"]:
                raise UsageError(
                    "Name the model: with --distributed, every rank must use the same."
                )
            if join().rank:
                options = given({f.name: arguments.get(f.name) for f in fields(Options)})
                open_model(ModelSpec(arguments["model"], Options(**options)))
        command(**arguments)

    return run


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
source = together(
    click.option("--revision", help="A branch, tag or commit of a hub repository."),
    click.option("--trust-remote-code", is_flag=True, help="Let the repository's own code run."),
)
bits = click.option(
    "--bits", type=int, help="Quantise an unquantised model, as mlx_lm.convert -q does."
)
budget = click.option(
    "--budget", metavar="SIZE", default="auto", help="The whole process's peak memory."
)
disk_budget = click.option(
    "--disk-budget", metavar="SIZE", help="Bound the store of fetched experts; implies --on-demand."
)
adapters = click.option(
    "--adapter",
    "adapters",
    metavar="NAME=PATH",
    multiple=True,
    callback=_by_name,
    help="A LoRA adapter from mlx-lm. One named after a task serves that task. May be repeated.",
)
distributed = click.option(
    "--distributed", is_flag=True, help="Share the experts with the other ranks of mlx.launch."
)
loading = together(
    budget,
    click.option(
        "--resident",
        type=float,
        metavar="F",
        help="Instead of a budget: the share of experts with slots.",
    ),
    click.option(
        "--context",
        type=int,
        help="The most tokens in a conversation. The default suits the budget.",
    ),
    bits,
    click.option("--kv-bits", type=int, metavar="8|4|3", help="Quantise the KV cache. Lossy."),
    click.option("--task", help="Skip the classifier. A new name makes a task of your own."),
    click.option(
        "--kernels",
        type=click.Choice(["fast", "mlx"]),
        help="mep's kernels or MLX's. [default: fast]",
    ),
    click.option(
        "--threads", type=int, help="For the fast kernels. The default suits the machine."
    ),
    disk_budget,
    click.option("--on-demand", is_flag=True, help="Fetch only the experts that are used."),
    source,
)
paging = together(
    click.option(
        "--policy", type=click.Choice(["task", "lru"]), default="task", help="Who gets a slot."
    ),
    click.option(
        "--lookahead", type=MODES, help="Run the next layer's router early. [default: auto]"
    ),
    click.option(
        "--one-graph", type=MODES, help="Page with no Python between layers. [default: auto]"
    ),
)
generating = together(
    loading,
    adapters,
    paging,
    click.option(
        "--speculation", type=MODES, help="Check drafted tokens in batches. [default: auto]"
    ),
    click.option(
        "--draft-model", metavar="MODEL", help="Draft with this small model, not with n-grams."
    ),
    click.option("--trace", type=UserPath(), help="Record the routing to this .npz file."),
    click.option(
        "--prompt-cache",
        metavar="SIZE|off",
        help="Keep prefixes on disk across restarts. [default: 10GB for serve, else off]",
    ),
    click.option(
        "--parallel",
        type=int,
        help="The most replies decoded together. [default: 4 for serve, else 1]",
    ),
    click.option(
        "--sampling",
        type=click.Choice(["model", "greedy"]),
        help="For requests with no sampling options. [default: model]",
    ),
    distributed,
    _on_rank_0,
)
