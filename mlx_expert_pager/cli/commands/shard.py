"""shard."""

from pathlib import Path
from typing import Any

import click

from ...errors import UsageError
from .. import flags
from ..command import command


@command()
@click.argument("model")
@click.option("-o", "--out", type=flags.UserPath(dir_okay=True), help="[default: ./NAME-mep]")
@flags.bits
@click.option("--experts-per-shard", type=int, default=1, help="More makes fewer, larger files.")
@click.option(
    "--push", metavar="YOU/NAME", help="Publish on the hub. MODEL may be sharded already."
)
@click.option("--private", is_flag=True, help="Publish as a private repository.")
@click.option("--calibrate", is_flag=True, help="Make a profile to ship with the shards.")
@click.option("--expert-bits", type=int, help="Lower every expert to so many bits. Lossy.")
@click.option("--cold-bits", type=int, help="Lower the rarely used experts only. Lossy.")
@click.option("--cold-share", type=float, help="The share that --cold-bits lowers. [default: 0.5]")
@click.option("--bake", metavar="TASK", help="Keep only the experts this task uses most. Lossy.")
@click.option("--keep", type=float, help="The share that --bake keeps. [default: 0.5]")
@click.option("--budget", metavar="SIZE", default="auto", help="For --calibrate.")
@flags.source
def shard(
    model: str, out: Path | None, push: str | None, private: bool, calibrate: bool, **options: Any
) -> None:
    """Split a model into a trunk and expert shards. Run it again to resume or repair."""
    from ..shard_pipeline import build

    for needed, dependent in (("bake", "keep"), ("cold_bits", "cold_share")):
        if options[dependent] is not None and options[needed] is None:
            raise UsageError(f"--{dependent} needs --{needed}.".replace("_", "-"))
    if private and not push:
        raise UsageError("--private needs --push.")
    click.echo(build(model, out, push, private, calibrate, **flags.given(options)))
