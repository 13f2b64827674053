"""launch."""

import shlex
import shutil
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from shard_tools import report

from ...errors import UsageError
from .. import flags, sampling
from ..clients import CLIENTS, Target
from ..command import Command, command
from .serve import for_serving, serving

if TYPE_CHECKING:
    from ...settings import ModelSettings


class _Launch(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would take the first word after `--` for a MODEL that was left out."""
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        if ctx.params.get("distributed"):
            raise UsageError(
                "launch can't be one of several ranks. Start `mep serve --distributed` with "
                "mlx.launch, and then launch the agent against it."
            )
        ctx.params["arguments"] = tuple(args[at + 1 :])
        return rest


@command(cls=_Launch, resolves=False)
@click.argument("client", type=click.Choice(list(CLIENTS), case_sensitive=False))
@click.argument("model", required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="The server's port.")
@click.option("--print", "only_print", is_flag=True, help="Show the settings, and start nothing.")
@serving
def launch(
    client: str,
    model: str | None,
    port: int,
    only_print: bool,
    api_key: tuple[str, ...],
    idle: float,
    arguments: tuple[str, ...],
    **options: Any,
) -> None:
    """Start a coding agent, and a server for it unless one is running.

    Whatever follows -- goes to the agent. Without MODEL it gets the running server's model, or
    else the last one used. A server that this starts stops when the agent does. It keeps the
    agent's prompts on disk for a week, so that the next launch starts sooner; see --prompt-cache.
    """
    from .. import launcher
    from ..remote import Server

    if not (program := shutil.which(client)) and not only_print:
        raise UsageError(
            f"{client} is not on the PATH. Install it: npm install -g {CLIENTS[client].package}"
        )
    options, key = flags.given(options), next(iter(api_key), None)
    sampling.check(options)
    # Whatever listens on a port may be another user's, so it is only trusted when it is named.
    if _was_typed("port"):
        server = Server(launcher.url(port), key or "", timeout=10) if port else None
    else:
        # Not with the key that mep's own commands use, whose requests skip the server's defaults.
        server = Server(found.url, key or "") if (found := Server.find()) else None
    spelled = _given_flags()
    typed = {name: (options | {"idle": idle})[name] for name in spelled}
    with ExitStack() as stack:
        if server and (target := launcher.running_target(server, model, typed, spelled)):
            _check_context(target.context)
        elif only_print:
            chosen, _, target = _settle(model, options)
            target = replace(target, url=launcher.url(port), api_key=key)
            click.echo(f"# First: {_serve_command(chosen.name, port, target.context)}")
        else:
            target = replace(_start(stack, model, port, api_key, idle, options), api_key=key)
        settings = CLIENTS[client].settings(target)
        if only_print:
            return click.echo(launcher.as_shell(client, settings, arguments, key))
        assert program
        status = launcher.run_client(program, settings, arguments)
    click.get_current_context().exit(status)


def _was_typed(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE


def _given_flags() -> dict[str, str]:
    """Those of `launch` that were typed and are for the server, by their options' names."""
    ctx, own = click.get_current_context(), ("client", "model", "port", "only_print", "api_key")
    return {
        p.name: (p.secondary_opts if ctx.params[p.name] is False else p.opts)[0]
        for p in ctx.command.params
        if p.name and p.name not in own and _was_typed(p.name)
    }


def _serve_command(model: str, port: int, context: int) -> str:
    others = [flag for flag in _given_flags().values() if flag != "--context"]
    command = shlex.join(["mep", "serve", model, "--port", str(port), "--context", str(context)])
    return command + (f", with your {', '.join(others)}" if others else "")


def _settle(
    model: str | None, options: dict[str, Any]
) -> tuple["ModelSettings", dict[str, Any], Target]:
    """The model to load with its context, the flags that led to it, and what the agent is told."""
    from ...local_models import resolve
    from ...settings import Settings
    from .. import default_model, launcher

    if model is None:
        model, options = default_model.choose(options)
    chosen = for_serving(resolve(Settings.read(), model, **options))
    target = launcher.planned_target(chosen.source, chosen.load)
    _check_context(target.context)
    name = sampling.only_adapter(chosen.load) or (target.model if model == chosen.source else model)
    chosen = replace(chosen, load=chosen.load | {"context": target.context})
    return chosen, options, replace(target, model=name, defaults=chosen.reply)


def _start(
    stack: ExitStack,
    model: str | None,
    port: int,
    api_key: tuple[str, ...],
    idle: float,
    options: dict[str, Any],
) -> Target:
    from ...server.app import Server
    from ...server.discovery import announced
    from ...server.guard import Access
    from ...server.listener import listen, running
    from ...server.models import Models
    from .. import default_model, launcher

    access = Access(keys=api_key)
    try:
        listener = stack.enter_context(listen(launcher.HOST, port, bool(access.keys)))
    except UsageError:
        if _was_typed("port"):
            raise
        listener = stack.enter_context(listen(launcher.HOST, 0, bool(access.keys)))  # It is taken.
    chosen, options, target = _settle(model, options)
    target = replace(target, url=launcher.url(port := listener.getsockname()[1]))
    server = Server(Models.only(chosen, idle), access)
    default_model.remember(chosen.name, options)
    report.inform(f"Serving {target.model} at {target.url}, with a context of {target.context}.")
    stack.enter_context(launcher.logging_to_file(port))
    stack.enter_context(running(server, listener))
    stack.enter_context(announced(launcher.HOST, port, access.own_key))
    return target


def _check_context(context: int) -> None:
    from ..launcher import CONTEXTS

    if context < CONTEXTS[-1]:
        report.warn(
            f"A context of {context} tokens is short for an agent. Serve with --context "
            f"{CONTEXTS[0]} if the model and the budget allow."
        )
