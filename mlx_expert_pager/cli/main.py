"""The command group, and the one place where errors become messages.

Commands import what they need when they run, so that `mep --help` doesn't load MLX.
"""

import io
import os
import sys
import time
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import click

from .. import __version__
from ..errors import PagerError, translated
from .display import showing
from .signals import unwinding

# Under each heading of `mep --help`, the commands with their modules in commands/.
COMMANDS = {
    "Use a model": {
        **dict.fromkeys(("chat", "run", "chats"), "generate"),
        "serve": "serve",
        "launch": "launch",
        "service": "service",
    },
    "Manage models": {
        "pull": "models",
        **dict.fromkeys(("list", "show", "rm", "ps", "stop"), "library"),
        "plan": "plan",
        **dict.fromkeys(("verify", "cache"), "models"),
    },
    "Prepare and publish": {"calibrate": "profiles", "shard": "shard"},
    "Check and measure": {
        **dict.fromkeys(("doctor", "bench", "tune", "eval"), "measure"),
        "simulate": "profiles",
    },
}
_MODULES = {name: module for section in COMMANDS.values() for name, module in section.items()}


class _LazyCommands(Mapping[str, click.Command]):
    """A command's module is imported only when the command is asked for."""

    def __getitem__(self, name: str) -> click.Command:
        members = vars(import_module(f".commands.{_MODULES[name]}", __package__)).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == name)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, "list" if cmd_name == "ls" else cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, names in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (name.ljust(width), self.commands[name].get_short_help_str(80))
                        for name in names
                    ]
                )

    def invoke(self, ctx: click.Context) -> Any:
        with unwinding() as signals:
            try:
                with showing(), translated():
                    return super().invoke(ctx)
            except PagerError as error:
                if isinstance(error.__cause__, BrokenPipeError):
                    raise error.__cause__ from None  # As in `mep run | head`: click ends quietly.
                if os.environ.get("MEP_DEBUG"):
                    raise
                raise click.ClickException(str(error)) from error
            except (KeyboardInterrupt, ImportError, RuntimeError) as error:
                # Ctrl-C in the middle of an import comes out as one of the other two.
                just_now = signals and time.monotonic() - signals[-1][1] < 1
                if isinstance(error, click.exceptions.Exit) or not (
                    just_now or isinstance(error, KeyboardInterrupt)
                ):
                    raise
                click.echo("Stopped.", err=True)
                ctx.exit(130)


@click.group(
    cls=_Group,
    commands=_LazyCommands(),
    context_settings={
        "max_content_width": 100,
        "help_option_names": ["-h", "--help"],
        "show_default": True,
    },
)
@click.version_option(__version__, prog_name="mep")
def main() -> None:
    """Run language models that are bigger than your memory. To begin: mep chat --budget 8GB

    MODEL is a short name such as qwen3.6, a name from the settings file, a Hugging Face repository
    (org/name), a folder, or a GGUF file (FILE.gguf or org/name:QUANT). Sizes are written like 8GB,
    512MB or 50%.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A reply may hold what the locale can't show.
