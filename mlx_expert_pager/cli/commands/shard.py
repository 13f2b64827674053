"""shard."""

from dataclasses import fields
from typing import Any

import click

from ...errors import UsageError
from .. import flags
from ..command import command

_NEEDS = {"keep": "bake", "cold_share": "cold_bits", "private": "push", "dry_run": "push"}


@command(
    first=("out", "bits"),
    sections={
        "Publishing": ("push", "private", "dry_run", "calibrate", "profile", "experts_per_shard"),
        "Smaller builds (lossy)": ("expert_bits", "cold_bits", "cold_share", "bake", "keep"),
    },
)
@click.argument("model")
@click.option("-o", "--out", type=flags.UserPath(dir_okay=True), help="[default: ./NAME-mep]")
@flags.bits
@click.option("--experts-per-shard", type=int, default=1, help="More makes fewer, larger files.")
@click.option(
    "--push", metavar="YOU/NAME", help="Publish on the hub. MODEL may be sharded already."
)
@click.option("--private", is_flag=True, help="Publish as a private repository.")
@click.option(
    "--dry-run", is_flag=True, help="Make the shards, and only list what --push would send."
)
@click.option("--calibrate", is_flag=True, help="Make a profile to ship with the shards.")
@click.option(
    "--profile",
    type=flags.UserPath(exists=True),
    help="Ship this profile instead, whatever private use it records.",
)
@click.option("--expert-bits", type=int, help="Lower every expert to so many bits. Lossy.")
@click.option("--cold-bits", type=int, help="Lower the rarely used experts only. Lossy.")
@click.option("--cold-share", type=float, help="The share that --cold-bits lowers. [default: 0.5]")
@click.option("--bake", metavar="TASK", help="Keep only the experts this task needs most. Lossy.")
@click.option("--keep", type=float, help="The share that --bake keeps. [default: 0.5]")
@click.option("--budget", metavar="SIZE", default="auto", help="For --calibrate.")
@flags.source
def shard(**options: Any) -> None:
    """Split a model into a trunk and expert shards. Run it again to resume or repair."""
    from ..shard_pipeline import Job, build

    for dependent, needed in _NEEDS.items():
        if options[dependent] not in (None, False) and options[needed] is None:
            raise UsageError(f"--{dependent} needs --{needed}.".replace("_", "-"))
    if options["calibrate"] and options["profile"]:
        raise UsageError("Give --calibrate or --profile, not both.")
    job = Job(**flags.given({field.name: options.pop(field.name) for field in fields(Job)}))
    click.echo(build(job, **flags.given(options)))
