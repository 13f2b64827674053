"""What every command has: a `--help` in sections, and the settings file behind its options."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

Sections = Mapping[str, Sequence[str]]
# Headings for the options that several commands share, by their Python names.
SHARED: Sections = {
    "The reply": (
        *("system", "max_tokens", "thinking", "reasoning_effort", "reasoning_budget"),
        *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"),
        *("sampling", "seed", "stop", "break_loops"),
    ),
    "Memory": ("budget", "context", "resident", "prompt_cache", "parallel"),
    "Smaller or faster, but with other answers": ("bits", "kv_bits", "router_bias"),
    "The model and its download": (
        *("adapters", "revision", "on_demand", "disk_budget", "trust_remote_code"),
    ),
    "Tuning": (
        *("task", "policy", "lookahead", "one_graph", "speculation", "draft_model"),
        *("kernels", "threads", "trace", "distributed"),
    ),
}


class Command(click.Command):
    """In `--help`, the options named `first` lead, with those that no section names. The command's
    own `sections` follow, and then the shared ones.

    A command that `resolves` is given a MODEL's source in place of its name, and the settings
    file's values for the load options that were not typed.
    """

    def __init__(
        self,
        *args: Any,
        first: Sequence[str] = ("budget",),
        sections: Sections | None = None,
        resolves: bool = True,
        **named: Any,
    ):
        super().__init__(*args, **named)
        self._first, self._sections, self._resolves = first, sections or {}, resolves

    def invoke(self, ctx: click.Context) -> Any:
        if "model" in ctx.params:
            self._apply_settings(ctx)
        return super().invoke(ctx)

    def _apply_settings(self, ctx: click.Context) -> None:
        from ..local_models import resolve
        from ..settings import LOAD, SERVER, Settings, mistake

        settings, given = Settings.read(), ctx.params
        untyped = {
            param.name: param
            for param in self.params
            if param.name and ctx.get_parameter_source(param.name) is ParameterSource.DEFAULT
        }
        for key in untyped.keys() & settings.top.keys() & set(SERVER):
            value, param = settings.top[key], untyped[key]
            values = value if isinstance(value, list) else [value]
            try:
                if not param.multiple and len(values) != 1:
                    raise click.BadParameter("It takes one value.")
                texts = [str(each) for each in values]  # As if they had been typed.
                given[key] = param.type_cast_value(ctx, texts if param.multiple else texts[0])
            except click.BadParameter as error:
                raise mistake(key, error.message) from None
        if self._resolves:
            typed = {key: given[key] for key in LOAD if key in given and key not in untyped}
            model = resolve(settings, given["model"], **typed)
            # In these commands --task says what to work on, which is no setting of the model's.
            keys = (model.load.keys() & untyped.keys()) - {"task"}
            given |= {"model": model.source} | {key: model.load[key] for key in keys}
            if given.get("against"):
                reference = resolve(settings, given["against"], bits=given["against_bits"])
                given |= {"against": reference.source, "against_bits": reference.load.get("bits")}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (p for p in self.get_params(ctx) if isinstance(p, click.Option))
        records = {p.name: record for p in options if (record := p.get_help_record(ctx))}

        def take(names: Sequence[str]) -> list[tuple[str, str]]:
            return [records.pop(name) for name in names if name in records]

        first = take(self._first)
        titles = (*(own for own in self._sections if own not in SHARED), *SHARED)
        later = {t: take([*SHARED.get(t, ()), *self._sections.get(t, ())]) for t in titles}
        for title, rows in (("Options", [*first, *records.values()]), *later.items()):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def command(name: str | None = None, **named: Any) -> Callable[[Any], Command]:
    """In place of `click.command`, with the arguments of `Command`."""
    return click.command(name, **{"cls": Command} | named)
