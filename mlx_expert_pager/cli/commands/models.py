"""pull, verify and cache."""

from typing import Any

import click

from shard_tools import report
from shard_tools.report import size

from ...errors import PagerError, UsageError
from .. import flags
from ..command import command
from ..display import show_json, show_table


@command()
@click.argument("model")
@click.option("--task", help="Download first the experts for this kind of work, such as code.")
@click.option("--pictures", is_flag=True, help="Also download the part that looks at pictures.")
@flags.disk_budget
@flags.bits
@flags.source
def pull(model: str, pictures: bool, **options: Any) -> None:
    """Download a model ahead of time. With --disk-budget, as much as fits."""
    from contextlib import closing

    from ...model.spec import ModelSpec
    from ...model.vision.tower import Tower
    from ...options import Options
    from ...storage.download import pull_model

    spec = ModelSpec(model, Options.of(**flags.given(options)))
    if pictures and (problem := Tower(spec).absent):
        raise UsageError(problem)
    spec.prepare()
    task, counts = spec.options.task, spec.profiles().counts
    popularity = counts.popularity(task)
    if task and popularity is None:
        report.warn(f"There is no profile for {task} to go by. `mep calibrate` makes one.")
        popularity = counts.popularity()
    with closing(spec.store()) as store:
        fetched, here, total = pull_model(store, popularity)
    fetched += Tower(spec).fetch() if pictures else 0
    click.echo(f"Fetched {size(fetched)}. {here} of {total} experts are on this machine.")


@command()
@click.argument("model")
@flags.bits
@flags.source
def verify(model: str, **options: Any) -> None:
    """Check a model's files, and name the damaged ones."""
    from contextlib import closing

    from ...model.spec import ModelSpec
    from ...options import Options
    from ...storage import verify as checking

    spec = ModelSpec(model, Options.of(**flags.given(options)))
    if spec.pending:
        raise UsageError(
            f"{model} has sound headers, but no shards to check yet. Make them with `mep pull`, "
            "or name the folder that `mep shard` wrote."
        )
    with closing(spec.store()) as store:
        findings = checking.verify(store, spec.folder)
    if findings.damaged:
        click.echo("\n".join(dict.fromkeys(findings.damaged)))
        raise PagerError(
            "The parts listed are damaged or missing. Download them again, or repeat the "
            "`mep shard` command that made them; `mep cache remove` clears those mep made itself."
        )
    how = (
        "match their checksums"
        if spec.checkpoint.manifest
        else "can be read; a stock checkpoint has no checksums"
    )
    remote = f" {findings.remote} more are on the hub only." if findings.remote else ""
    click.echo(f"The trunk and {findings.checked} experts {how}.{remote}")


@click.group(invoke_without_command=True)
@flags.as_json
@click.pass_context
def cache(ctx: click.Context, as_json: bool) -> None:
    """List and remove what is in mep's own folders. `mep rm` also frees the Hugging Face cache."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_cache, as_json=as_json)


@cache.command("list")
@flags.as_json
def list_cache(as_json: bool) -> None:
    """List what is stored."""
    from shard_tools.files import cache_home

    from ...storage.inventory import items
    from ...storage.prompts import expire_prompts

    expire_prompts()
    found = items()
    if as_json:
        return show_json([{"kind": i.kind, "name": i.name, "bytes": i.nbytes} for i in found])
    if found:
        show_table(("name", "kind", "size"), [(i.name, i.kind, size(i.nbytes)) for i in found])
    click.echo(f"{size(sum(item.nbytes for item in found))} in all. The cache is {cache_home()}.")


@cache.command()
@click.argument("names", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="What is stored for every model.")
@click.option("--profiles", is_flag=True, help="Also what was learned: profiles and tuning.")
@click.option("--prompts", is_flag=True, help="Only cached prompts. Without NAMES, all of them.")
def remove(names: tuple[str, ...], everything: bool, profiles: bool, prompts: bool) -> None:
    """Remove what is stored for the models or entries called NAMES."""
    from ...settings import Settings
    from ...storage.inventory import items, names_of
    from ..holders import holders

    if prompts and profiles:
        raise UsageError("--prompts removes nothing else. Drop it, or drop --profiles.")
    everything = everything or (prompts and not names)
    if not names and not everything:
        raise UsageError("Name what to remove, as `mep cache` lists it, or pass --all.")
    found = [i for i in items() if (i.kind == "prompts" if prompts else profiles or not i.learned)]
    settings = Settings.read()
    models = {name: [*names_of(name), *names_of(settings.model(name).source)] for name in names}
    for name, model in models.items():
        if not any(item.belongs_to(model) for item in found):
            hint = "" if profiles or prompts else " Profiles go only with --profiles."
            what = "No prompts are" if prompts else "Nothing is"
            raise UsageError(f"{what} stored for {name}. `mep cache` lists what is.{hint}")
    chosen = [item for item in found if everything or any(map(item.belongs_to, models.values()))]
    for server, name in holders(chosen):
        server.unload(name)
    for item in chosen:
        item.remove()
    click.echo(f"Removed {size(sum(item.nbytes for item in chosen))}.")
