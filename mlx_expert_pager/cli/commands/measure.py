"""bench, tune, eval and doctor."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from shard_tools.report import size

from ...errors import PagerError, UsageError
from ...sizes import parse_size
from .. import flags
from ..command import command
from ..display import show_json, show_table


@command()
@click.argument("model", default="qwen3.6-35b-a3b")
@flags.loading
@flags.paging
@click.option("--prompt-tokens", type=click.IntRange(2), default=128, help="The prompt's length.")
@click.option("--tokens", type=click.IntRange(1), default=64, help="Tokens timed.")
@click.option("--warm-up", type=click.IntRange(0), default=32, help="Tokens before those.")
@click.option(
    "--replay",
    type=flags.UserPath(exists=True),
    multiple=True,
    help="Route as this trace did. May be repeated.",
)
@click.option("--read-rate", metavar="SIZE", help="Throttle reads to so much a second.")
@click.option(
    "--read-latency",
    type=click.FloatRange(0, 1e4),
    default=0.1,
    metavar="MS",
    help="Of a throttled read.",
)
@click.option(
    "--bypass-cache/--use-cache",
    default=None,
    help="Keep reads out of the cache. [default: unless throttled]",
)
@click.option("--no-resident", is_flag=True, help="Skip resident mlx-lm, which ignores the budget.")
@flags.as_json
def bench(
    model: str,
    prompt_tokens: int,
    tokens: int,
    warm_up: int,
    replay: tuple[Path, ...],
    read_rate: str | None,
    read_latency: float,
    no_resident: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure speed. MODEL may be a shape with random weights: qwen3.6-35b-a3b (the default; it
    writes 19.5 GB), qwen3-30b-a3b or tiny."""
    from ...measure import bench as benching
    from ...measure.simulate import read
    from ...options import Options

    rate = parse_size(read_rate.removesuffix("/s")) if read_rate else None
    latency_source = click.get_current_context().get_parameter_source("read_latency")
    if latency_source is not ParameterSource.DEFAULT and not rate:
        raise UsageError("--read-latency is that of throttled reads. Add --read-rate.")
    if options["bypass_cache"] is None:
        options["bypass_cache"] = not rate
    trace = read(replay)[0] if replay else None
    work = benching.Workload(prompt_tokens, tokens, warm_up, trace, rate, read_latency / 1e3)
    r = benching.bench(model, Options.of(**flags.given(options)), work, not no_resident)
    if as_json:
        return show_json(r)

    def ratio(key: str) -> str:
        return "not measured" if r[key] is None else f"{r[key]:.2f} x"

    spent = ", ".join(
        f"{k.replace('_', ' ')} {1e3 * s:.1f}" for k, s in r["breakdown_seconds"].items()
    )
    cached = (
        "bypassed"
        if r["page_cache_bypassed"]
        else "not bypassed, so cached reads flatter the figures; on a Mac, `sudo purge` first"
    )
    limit = "the limit" if r["resident_decode_tps"] else "the reads alone"
    rows = [
        ("hardware", r["hardware"]),
        ("kernels", r["kernels"]),
        ("paging", r["paging"]),
        ("routing", r["routing"]),
        ("lookahead", r["lookahead"]),
        ("page cache", cached),
        ("disk", f"{size(r['read_rate'])}/s, {'throttled' if rate else 'probed'}"),
        ("resident", f"{r['resident_fraction']:.1%} of experts"),
        ("decode", f"{r['decode_tps']:.1f} tokens/s"),
        ("prefill", f"{r['prefill_tps']:.1f} tokens/s, from empty slots"),
        ("read in prefill", size(r["prefill_bytes_read"])),
        ("first token", f"{r['first_token_seconds']:.2f} s"),
        ("peak memory", size(r["peak_memory_bytes"])),
        ("misses", f"{r['miss_rate']:.1%}; {size(r['bytes_read_per_token'])} read a token"),
        ("a token, in ms", spent),
        ("speed against resident mlx-lm", ratio("speed_against_resident")),
        (f"a token's time against {limit}", ratio("time_against_limit")),
        (f"prefill's time against {limit}", ratio("prefill_against_limit")),
    ]
    show_table(None, rows)


@command()
@click.argument("model")
@flags.loading
@click.option(
    "--minutes", type=click.FloatRange(0, 1440, min_open=True), default=5.0, help="The time limit."
)
@click.option("--tokens", type=click.IntRange(2), default=48, help="Generated in each run.")
def tune(model: str, minutes: float, tokens: int, **options: Any) -> None:
    """Search this machine's settings for a model. Later loads use what it finds."""
    from ...measure import tune as tuning
    from ...measure.shapes import built_in
    from ...model.spec import ModelSpec
    from ...options import TUNABLE, Options
    from ...storage.tuning import save_tuning

    options, name = flags.given(options), built_in(model) or model
    spec = ModelSpec(name, Options.of(**options))
    spec.ledger().require_fit()
    spec.prepare()
    key, backend = spec.key, spec.system.backend
    del spec
    trials = tuning.candidates(Options.of(**options), backend)
    stopwatch = tuning.stopwatch(name, options, 60 * minutes, tokens, backend)
    best, findings = tuning.search(stopwatch, trials)
    if not findings:
        raise UsageError(
            "The time ran out before one comparison ended. Raise --minutes or lower --tokens."
        )
    rows = [(f.name, f.value, f"{f.gain:+.1%} ± {f.noise:.1%}", "kept" * f.kept) for f in findings]
    show_table(("setting", "value", "time saved", ""), rows)
    changed = {setting: value for setting, value in best.items() if value != TUNABLE[setting]}
    save_tuning(key, {finding.name: best[finding.name] for finding in findings})
    untried = len(trials) - len(findings)
    click.echo(
        f"Saved {changed}."
        if changed
        else "Nothing that was tried beat the defaults beyond the noise."
    )
    if untried:
        click.echo(f"The time ran out with {untried} untried; raise --minutes for those.")


@command("eval")
@click.argument("model")
@click.option(
    "--against",
    metavar="REFERENCE",
    help="The model to compare with. With --router-bias, the default is MODEL without it.",
)
@click.option("--against-bits", type=int, help="--bits for the reference.")
@click.option(
    "--text",
    "files",
    type=flags.UserPath(exists=True),
    multiple=True,
    help="Your own text. May be repeated.",
)
@click.option(
    "--tokens", type=click.IntRange(2, 32768), default=512, help="The most scored of each text."
)
@click.option("--float32/--native", default=None, help="Compute in float32. [default: on the CPU]")
@flags.loading
@flags.router_bias
@flags.as_json
def evaluate(
    model: str,
    against: str | None,
    against_bits: int | None,
    files: tuple[Path, ...],
    tokens: int,
    float32: bool | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure what a build or a setting costs in quality. --bits, --kv-bits, --router-bias and
    --revision apply to MODEL alone; --task picks one built-in text."""
    from dataclasses import replace

    from ...measure.quality import Reference, built_in_texts
    from ...model.spec import ModelSpec
    from ...options import Options
    from ...texts import read_text

    ours = Options.of(**flags.given(options))
    biased = bool(ours.router_bias_strength)
    if not against and (against_bits or not biased):
        raise UsageError("Name the model to compare with, as in --against REFERENCE.")
    if click.get_current_context().get_parameter_source("context") is not ParameterSource.DEFAULT:
        raise UsageError("eval takes no --context. --tokens sets how much of each text is scored.")
    texts = {str(file): read_text(file, tokens) for file in files} or built_in_texts()
    if ours.task and not files:
        if ours.task not in texts:
            raise UsageError(f"There is no built-in text for {ours.task}. Give some with --text.")
        texts = {ours.task: texts[ours.task]}
    ModelSpec(model, ours).ledger()  # A mistake here shouldn't cost the reference's whole run.
    theirs = replace(ours, router_bias=None)
    if against:
        theirs = replace(theirs, bits=against_bits, kv_bits=None, revision=None)
    reference = Reference(against or model, theirs, texts, tokens, float32, decoding=biased)
    results = reference.compare(model, ours)
    if as_json:
        return show_json(results)

    def spread(r: dict[str, Any], name: str, value: str, form: str) -> str:
        error = r[f"{name}_standard_error"]
        return format(r[value], form) + ("" if error is None else f" ± {error:{form}}")

    def reads(r: dict[str, Any]) -> tuple[str, ...]:
        read = (size(r[f"{whose}bytes_read_per_token"]) for whose in ("", "reference_"))
        return (f"{r['changed_fraction']:.1%}", *read) if biased else ()

    rows = [
        (
            *(task, r["tokens"], f"{r['perplexity']:.2f}", f"{r['reference_perplexity']:.2f}"),
            spread(r, "kl", "kl_divergence", ".4f"),
            spread(r, "top1", "top1_agreement", ".1%"),
            *reads(r),
        )
        for task, r in results.items()
    ]
    columns = ("text", "tokens", "perplexity", "reference's", "KL divergence", "top-1 agreement")
    more = ("choices changed", "read a token", "reference's") if biased else ()
    show_table(columns + more, rows)


@command()
def doctor() -> None:
    """Check this machine in seconds. The output is fit for a bug report."""
    from ...measure.doctor import checks

    failed = []
    for name, passed, detail in checks():
        click.echo(f"{'ok  ' if passed else 'FAIL'} {name:12} {detail}")
        failed += [] if passed else [name]
    if failed:
        raise PagerError(
            f"These checks failed: {', '.join(failed)}. Please report the lines above."
        )
