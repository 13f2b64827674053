"""plan."""

from typing import Any

import click

from shard_tools.report import size

from .. import flags
from ..command import command
from ..display import show_json, show_table

WORTH_A_BIAS = 1.1  # Times the speed.
HEAVY_REREADING = 10  # Times the experts' bytes, for one prompt.


@command()
@click.argument("model")
@flags.loading
@flags.adapters
@flags.router_bias
@click.option(
    "--read-rate", metavar="SIZE", help="Forecast for a disk that reads so much a second."
)
@flags.as_json
def plan(model: str, read_rate: str | None, as_json: bool, **options: Any) -> None:
    """Show what fits and how fast it may run. No weights are downloaded."""
    # With what a load imports, so that the interpreter is measured at its real size.
    from ...api import session  # noqa: F401
    from ...measure.forecast import PROMPTS, describe
    from ...model.spec import ModelSpec
    from ...options import Options
    from ...sizes import parse_size, spell_up
    from .. import opening, replies  # noqa: F401

    rate = parse_size(read_rate.removesuffix("/s")) if read_rate else None
    result = describe(ModelSpec(model, Options.of(**flags.given(options))), rate)
    if as_json:
        return show_json(result)
    least, budget = spell_up(result["min_budget_bytes"]), result["budget_bytes"]
    if (shortest := result["min_budget_context"]) != result["context"]:
        least += f", for a context of {shortest}"
    within, smallest = f" in {size(budget)}" if budget else "", f"The smallest budget is {least}."
    if with_pictures := result["min_budget_with_pictures_bytes"]:
        smallest += f" With pictures it is {spell_up(with_pictures)}."
    if result["fits"]:
        click.echo(f"It fits{within}, with a context of {result['context']}. {smallest}\n")
        names = {"kv_cache": "KV cache"}
        show_table(None, [(names.get(k, k), size(n)) for k, n in result["memory_bytes"].items()])
        first, last = result["resident_fraction"], result["resident_fraction_at_full_context"]
        click.echo(
            f"\nOf the {size(result['expert_bytes'])} of experts, {first:.0%} fit in memory at "
            f"first, and {last:.0%} once the context is full."
        )
    else:
        click.echo(f"It does not fit{within}. {smallest}")
    once = ", sharded once on first use" if result["needs_sharding"] else ""
    download, disk = size(result["download_bytes"]), size(result["disk_bytes"])
    click.echo(f"To download: {download}. On disk: {disk}{once}.")
    if result["lossy"]:
        click.echo(f"This build is lossy: {'; '.join(result['lossy'])}.")
    biased = " with --router-bias, which is lossy" if result["router_bias"] else ""
    click.echo(
        f"\nForecast for {result['hardware']}, reading {size(result['read_rate'])}/s{biased}:"
    )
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
    faster = result["forecast_biased_tps"]
    if result["can_be_biased"] and faster > WORTH_A_BIAS * result["forecast_tps"]:
        click.echo(f"With --router-bias auto, which is lossy, expect {faster:.1f} tokens/s.")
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
