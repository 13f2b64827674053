"""shard, plan, pull, verify and cache."""

from pathlib import Path
from typing import Any

import click

from shard_tools import report
from shard_tools.report import size

from ...errors import PagerError, UsageError
from .. import flags
from ..display import show_json, show_table

HEAVY_REREADING = 10  # Times the experts' bytes, for one prompt.


@click.command()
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


@click.command()
@click.argument("model")
@flags.loading
@flags.adapters
@click.option(
    "--read-rate", metavar="SIZE", help="Forecast for a disk that reads so much a second."
)
@flags.as_json
def plan(model: str, read_rate: str | None, as_json: bool, **options: Any) -> None:
    """Show what fits and how fast it may run. Only headers are read."""
    # What a chat would have loaded, so that the interpreter is measured at its real size.
    from ...measure.forecast import PROMPTS, describe
    from ...model.spec import ModelSpec
    from ...options import Options
    from ...sizes import parse_size, spell_up
    from ..interactive import repl  # noqa: F401

    rate = parse_size(read_rate.removesuffix("/s")) if read_rate else None
    result = describe(ModelSpec(model, Options.of(**flags.given(options))), rate)
    if as_json:
        return show_json(result)
    least, budget = spell_up(result["min_budget_bytes"]), result["budget_bytes"]
    if (shortest := result["min_budget_context"]) != result["context"]:
        least += f", for a context of {shortest}"
    within, smallest = f" in {size(budget)}" if budget else "", f"The smallest budget is {least}."
    if result["fits"]:
        click.echo(f"It fits{within}, with a context of {result['context']}. {smallest}\n")
        names = {"kv_cache": "KV cache"}
        show_table(None, [(names.get(k, k), size(n)) for k, n in result["memory_bytes"].items()])
        first, last = result["resident_fraction"], result["resident_fraction_at_full_context"]
        click.echo(
            f"\n{first:.0%} of {size(result['expert_bytes'])} of experts have slots at first, "
            f"and {last:.0%} once the context is full."
        )
    else:
        click.echo(f"It does not fit{within}. {smallest}")
    once = ", sharded once on first use" if result["needs_sharding"] else ""
    download, disk = size(result["download_bytes"]), size(result["disk_bytes"])
    click.echo(f"To download: {download}. On disk: {disk}{once}.")
    if result["lossy"]:
        click.echo(f"This build is lossy: {'; '.join(result['lossy'])}.")
    click.echo(f"\nForecast for {result['hardware']}, reading {size(result['read_rate'])}/s:")
    rows = [
        (
            label,
            r["context"],
            f"{r['resident_fraction']:.0%}",
            f"{r['forecast_miss_rate']:.1%}",
            f"{r['forecast_tps']:.1f}",
            *(_seconds(r[f"forecast_{name}_prompt_seconds"]) for name in PROMPTS),
        )
        for label, r in _outlooks(result)
    ]
    waits = (f"wait for {tokens:,}" for tokens in PROMPTS.values())
    show_table(("budget", "context", "resident", "misses", "tokens/s", *waits), rows)
    click.echo("A wait is until the first token, for a new prompt of so many tokens.")
    if (reads := result["forecast_long_prompt_reads"] or 0) >= HEAVY_REREADING:
        click.echo(
            f"A prompt of {result['long_prompt_tokens']:,} tokens would read the experts about "
            f"{reads:.0f} times over, for want of memory beside its KV cache. Raise --budget"
            f"{'' if options['kv_bits'] else ', or shrink that cache with --kv-bits 8'}."
        )


def _outlooks(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The usual budgets with their labels, and in its place among them what was asked for."""
    budget = result["budget_bytes"]
    rows = [(size(r["budget_bytes"]), r) for r in result["budgets"] if r["budget_bytes"] != budget]
    if result["fits"]:
        key = "budget_bytes" if budget else "resident_fraction"
        place = sum(r[key] < result[key] for _, r in rows)
        rows.insert(place, (f"{size(budget) if budget else 'none'} (asked)", result))
    return rows


def _seconds(seconds: float | None) -> str:
    return "needs --context" if seconds is None else f"{seconds:.{int(seconds < 10)}f} s"


@click.command()
@click.argument("model")
@click.option("--task", help="Fetch this task's experts first.")
@flags.disk_budget
@flags.bits
@flags.source
def pull(model: str, **options: Any) -> None:
    """Download a model ahead of time. With --disk-budget, as much as fits."""
    from contextlib import closing

    from ...model.spec import ModelSpec
    from ...options import Options
    from ...storage.download import pull_model

    spec = ModelSpec(model, Options.of(**flags.given(options)))
    spec.prepare()
    task, counts = spec.options.task, spec.profiles().counts
    popularity = counts.popularity(task)
    if task and popularity is None:
        report.warn(f"There is no profile for {task} to go by. `mep calibrate` makes one.")
        popularity = counts.popularity()
    with closing(spec.store()) as store:
        fetched, here, total = pull_model(store, popularity)
    click.echo(f"Fetched {size(fetched)}. {here} of {total} experts are on this machine.")


@click.command()
@click.argument("model")
@flags.bits
@flags.source
def verify(model: str, **options: Any) -> None:
    """Check every local expert, and name the damaged ones."""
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
    """List and remove what mep stores. The HF cache is never touched."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_cache, as_json=as_json)


@cache.command("list")
@flags.as_json
def list_cache(as_json: bool) -> None:
    """List what is stored."""
    from shard_tools.files import cache_home

    from ...storage.inventory import items

    found = items()
    if as_json:
        return show_json([{"kind": i.kind, "name": i.name, "bytes": i.nbytes} for i in found])
    if found:
        show_table(("name", "kind", "size"), [(i.name, i.kind, size(i.nbytes)) for i in found])
    click.echo(f"{size(sum(item.nbytes for item in found))} in all. The cache is {cache_home()}.")


@cache.command()
@click.argument("names", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every model's.")
@click.option("--profiles", is_flag=True, help="Also what was learned: profiles and tuning.")
@click.option("--prompts", is_flag=True, help="Only the prompt cache: every model's, or NAMES'.")
def remove(names: tuple[str, ...], everything: bool, profiles: bool, prompts: bool) -> None:
    """Remove what is stored for the models or entries called NAMES."""
    from ...storage.inventory import items, names_of

    if prompts and profiles:
        raise UsageError("--prompts removes nothing else. Drop it, or drop --profiles.")
    everything = everything or (prompts and not names)
    if not names and not everything:
        raise UsageError("Name what to remove, as `mep cache` lists it, or pass --all.")
    found = [i for i in items() if (i.kind == "prompts" if prompts else profiles or not i.learned)]
    models = {name: names_of(name) for name in names}
    for name, model in models.items():
        if not any(item.belongs_to(model) for item in found):
            hint = "" if profiles or prompts else " Profiles go only with --profiles."
            what = "No prompts are" if prompts else "Nothing is"
            raise UsageError(f"{what} stored for {name}. `mep cache` lists what is.{hint}")
    chosen = [item for item in found if everything or any(map(item.belongs_to, models.values()))]
    for item in chosen:
        item.remove()
    click.echo(f"Removed {size(sum(item.nbytes for item in chosen))}.")


COMMANDS = (shard, plan, pull, verify, cache)
