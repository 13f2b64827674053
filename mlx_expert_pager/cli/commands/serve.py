"""serve and launch."""

import shlex
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from shard_tools import report

from ...errors import UsageError
from .. import flags, sampling
from ..clients import CLIENTS, Target
from ..command import Command, command

LOADING: dict[str, Any] = {"prompt_cache": "10GB", "parallel": 4, "sampling": "model"}
_serving = flags.together(
    click.option(
        "--api-key", envvar="MEP_API_KEY", help="What clients must send. Also MEP_API_KEY."
    ),
    click.option(
        "--idle",
        type=click.FloatRange(0, 10**7),
        metavar="SECONDS",
        default=900,
        help="Give the slots' memory back after so long with no request. 0 keeps it.",
    ),
    flags.generating,
    sampling.defaults,
    click.option(
        "--break-loops",
        is_flag=True,
        default=None,
        help="Overrule a forced tool call that has had the same result three times.",
    ),
)


@command(resolves=False)
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="Any other than loopback needs --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, help="0 picks a free one.")
@click.option(
    "--max-queue", type=click.IntRange(0, 128), default=32, help="Requests that may wait."
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Also answer to this name, such as host.docker.internal. May be repeated.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="URL",
    help="Let this site's pages call the server, with CORS. May be repeated.",
)
@_serving
def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    idle: float,
    **options: Any,
) -> None:
    """Serve the OpenAI and Anthropic APIs.

    The flags for sampling and reasoning are defaults, which a request may override.
    """
    from ...api.session import Session
    from ...server.app import Server
    from ...server.guard import Allowed, is_loopback
    from ...server.listener import listen, make_server

    defaults, allowed = sampling.take(options), Allowed(allow_host, allow_origin)
    options = LOADING | flags.given(options)
    # uvicorn raises the signal again once it has stopped; this way the profile is still saved.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(host, port, api_key) as socket, Session(model, **options) as session:
        app = Server(session, is_loopback(host), api_key, max_queue, defaults, allowed, idle)
        address = f"http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}"
        report.inform(f"Serving {session.name} at {address}, with a context of {session.context}.")
        make_server(app).run([socket])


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
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8080, help="Where a server runs, or is to."
)
@click.option("--print", "only_print", is_flag=True, help="Show the settings, and start nothing.")
@_serving
def launch(
    client: str,
    model: str | None,
    port: int,
    only_print: bool,
    api_key: str | None,
    idle: float,
    arguments: tuple[str, ...],
    **options: Any,
) -> None:
    """Start a coding agent, and a server for it unless one is running.

    Whatever follows -- goes to the agent. Without MODEL it gets the running server's model, or
    else the last one used. A server that this starts stops when the agent does.
    """
    from .. import launcher

    if not (program := shutil.which(client)) and not only_print:
        raise UsageError(
            f"{client} is not on the PATH. Install it: npm install -g {CLIENTS[client].package}"
        )
    defaults, options = sampling.take(options), flags.given(options)
    with ExitStack() as stack:
        if running := launcher.find_server(port, api_key) if port else []:
            target = _among(running, model, port)
        elif only_print:
            model, options, name = _settle(model, options)
            target = Target(launcher.url(port), name, options["context"], api_key, defaults)
            click.echo(f"# First: {_serve_command(model, port, target.context)}")
        else:
            target = _start(stack, model, port, api_key, idle, defaults, options)
        settings = CLIENTS[client].settings(target)
        if only_print:
            return click.echo(launcher.as_shell(client, settings, arguments, api_key))
        assert program
        status = launcher.run_client(program, settings, arguments)
    click.get_current_context().exit(status)


def _given_flags() -> list[str]:
    """Those of `launch` that were typed, and are for the server that it starts."""
    ctx = click.get_current_context()
    typed = click.core.ParameterSource.COMMANDLINE
    own = ("client", "model", "port", "only_print", "api_key")
    return [
        (p.secondary_opts if ctx.params[p.name or ""] is False else p.opts)[0]
        for p in ctx.command.params
        if p.name not in own and ctx.get_parameter_source(p.name or "") == typed
    ]


def _serve_command(model: str, port: int, context: int) -> str:
    others = [flag for flag in _given_flags() if flag != "--context"]
    command = shlex.join(["mep", "serve", model, "--port", str(port), "--context", str(context)])
    return command + (f", with your {', '.join(others)}" if others else "")


def _among(running: list[Target], model: str | None, port: int) -> Target:
    from shard_tools.sources.hub import open_source

    by_name, target = {target.model: target for target in running}, running[0]
    named = not model or {model, Path(model).resolve().name} & by_name.keys()
    if model and not named and open_source(model).short_name != target.model:
        raise UsageError(
            f"The server on port {port} runs {target.model}. Leave out MODEL to use that, or "
            "stop it, or choose another --port."
        )
    target = by_name.get(model or "", target)
    report.inform(f"Using the server at {target.url}, which runs {target.model}.")
    if unused := _given_flags():
        report.warn(f"It keeps its own settings, so {', '.join(unused)} can't apply.")
    _check_context(target.context)
    return target


def _settle(model: str | None, options: dict[str, Any]) -> tuple[str, dict[str, Any], str]:
    """The model to load, its options with the context among them, and the name to ask for."""
    from .. import default_model, launcher

    if model is None:
        model, options = default_model.choose(options)
    adapter = sampling.only_adapter(options)
    name, context = launcher.agent_context(model, options := LOADING | options)
    _check_context(context)
    return model, options | {"context": context}, adapter or name


def _start(
    stack: ExitStack,
    model: str | None,
    port: int,
    api_key: str | None,
    idle: float,
    defaults: dict[str, Any],
    options: dict[str, Any],
) -> Target:
    from ...api.session import Session
    from ...server.app import Server
    from ...server.listener import listen
    from .. import default_model, launcher

    try:
        socket = stack.enter_context(listen(launcher.HOST, port, api_key))
    except UsageError:
        ctx = click.get_current_context()
        if ctx.get_parameter_source("port") != click.core.ParameterSource.DEFAULT:
            raise
        socket = stack.enter_context(listen(launcher.HOST, 0, api_key))  # Another program has it.
    model, options, name = _settle(model, options)
    session = stack.enter_context(Session(model, **options))
    default_model.remember(model, options)
    url = launcher.url(socket.getsockname()[1])
    target = Target(url, name, session.context, api_key, defaults)
    report.inform(f"Serving {target.model} at {target.url}, with a context of {target.context}.")
    app = Server(session, api_key=api_key, defaults=defaults, idle=idle)
    stack.enter_context(launcher.in_background(app, socket))
    return target


def _check_context(context: int) -> None:
    from ..launcher import CONTEXTS

    if context < CONTEXTS[-1]:
        report.warn(
            f"A context of {context} tokens is short for an agent. Serve with --context "
            f"{CONTEXTS[0]} if the model and the budget allow."
        )
