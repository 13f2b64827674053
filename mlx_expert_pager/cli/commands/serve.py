"""serve."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from shard_tools import report

from ...errors import UsageError
from ...server import discovery, stderr
from .. import flags, sampling
from ..command import command

if TYPE_CHECKING:
    from ...server.models import Models
    from ...settings import ModelSettings

LOADING: dict[str, Any] = {"prompt_cache": "10GB", "parallel": 4}
# These describe one model, so without MODEL they belong in its table of the settings file.
_OF_ONE_MODEL = ("adapters", "bits", "revision", "draft_model", "trace", "on_demand", "disk_budget")


class _Key(click.types.StringParamType):
    envvar_list_splitter = "\0"  # The variable holds one key, which may have spaces.

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value.strip()  # As HTTP does to a header.


serving = flags.together(
    click.option(
        "--api-key",
        type=_Key(),
        multiple=True,
        envvar="MEP_API_KEY",
        help="What clients must send. Also MEP_API_KEY. May be repeated: clients with different "
        "keys share no cached prompt.",
    ),
    click.option(
        "--idle",
        type=click.FloatRange(0, 10**7),
        metavar="SECONDS",
        default=900,
        help="Give the model's memory back after so long with no request. 0 keeps it.",
    ),
    flags.generating(**LOADING),
    sampling.defaults,
    flags.switch(
        "--break-loops",
        help="Overrule a forced tool call that has had the same result three times.",
    ),
)


@command(
    resolves=False,
    first=("budget", "port", "idle"),
    sections={"Other clients": ("host", "api_key", "allow_host", "allow_origin", "max_queue")},
)
@click.argument("model", required=False)
@click.option("--host", default="127.0.0.1", help="One that other machines reach needs --api-key.")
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
    help="Let this site's pages call the server. May be repeated.",
)
@serving
def serve(
    model: str | None,
    host: str,
    port: int,
    api_key: tuple[str, ...],
    max_queue: int,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    idle: float,
    **options: Any,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs.

    Without MODEL it serves every model on this machine, and loads each when it is asked for. The
    flags for the reply are defaults, which a request may override.
    """
    stderr.never_block()
    from ...local_models import resolve
    from ...server.app import Server
    from ...server.guard import Access, is_loopback
    from ...server.listener import listen, running
    from ...server.models import Models
    from ...settings import Settings

    options = flags.given(options)
    sampling.check(options)
    access = Access(is_loopback(host), api_key, allow_host, allow_origin)
    with _sigterm_is_no_failure(), ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, bool(access.keys)))
        address = discovery.url(host, port := listener.getsockname()[1])
        announcement = stack.enter_context(ExitStack())
        announcement.enter_context(discovery.announced(host, port, access.own_key))
        if model:
            models = Models.only(for_serving(resolve(Settings.read(), model, **options)), idle)
            name = models.catalog()[0].name
            report.inform(f"Serving {name} at {address}, with a context of {models.context}.")
        else:
            models = stack.enter_context(_every_local_model(options, idle))
            names = ", ".join(each.name for each in models.catalog())
            report.inform(f"Serving at {address}: {names or 'no model yet. `mep pull` gets one'}.")
        # The announcement ends first, so that no command is sent to a port that has been closed.
        with running(Server(models, access, max_queue), listener) as ended, announcement:
            ended.result()


@contextmanager
def _sigterm_is_no_failure() -> Iterator[None]:
    """It is how launchd and systemd stop a service."""
    try:
        yield
    except SystemExit as stop:
        if stop.code != 128 + signal.SIGTERM:
            raise


def for_serving(settings: "ModelSettings") -> "ModelSettings":
    return replace(settings, load=LOADING | settings.load)


@contextmanager
def _every_local_model(options: dict[str, Any], idle: float) -> Iterator["Models"]:
    from huggingface_hub import constants

    from ...local_models import LocalModel, local_models
    from ...options import Options
    from ...server.models import Models
    from ...settings import LOAD, Settings, settings_path

    def catalog() -> list[LocalModel]:
        found = local_models(Settings.read(), **options)
        return [replace(model, settings=for_serving(model.settings)) for model in found]

    for name in options.keys() & set(_OF_ONE_MODEL):
        flag = "adapter" if name == "adapters" else name.replace("_", "-")
        raise UsageError(
            f"--{flag} is for one model. Name MODEL, or put `{name}` in that model's table in "
            f"{settings_path()}."
        )
    Options.of(**{name: value for name, value in options.items() if name in LOAD})
    # So that no request can start a download, not even of a model's newer revision.
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield Models(catalog, idle)
    finally:
        constants.HF_HUB_OFFLINE = before
