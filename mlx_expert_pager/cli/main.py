"""The command group, and the one place where errors become messages.

Commands import what they need when they run, so that `mep --help` doesn't load MLX.
"""

import io
import os
import sys
import time
from typing import Any

import click

from .. import __version__
from ..errors import PagerError, translated
from .commands import generate, measure, models, plan, profiles, serve, shard
from .display import showing
from .signals import unwinding


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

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
    context_settings={
        "max_content_width": 100,
        "help_option_names": ["-h", "--help"],
        "show_default": True,
    },
)
@click.version_option(__version__, prog_name="mep")
def main() -> None:
    """Run mixture-of-experts models within a memory budget.

    MODEL is a hub repository (org/name) or a folder, stock or sharded, or a GGUF file (FILE.gguf or
    org/name:QUANT). Sizes are written like 8GB, 7.5GiB, 512MB or 50%.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A reply may hold what the locale can't show.


for module in (generate, serve, shard, plan, models, profiles, measure):
    for command in module.COMMANDS:
        main.add_command(command)
