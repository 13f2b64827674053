"""Starting a coding agent, and the server that it needs."""

import os
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shard_tools import report
from shard_tools.files import data_home, saving

from ..errors import PagerError, UsageError
from . import opening, sampling
from .clients import KEY, Settings, Target
from .display import display
from .remote import Json, Server, WrongKey

HOST = "127.0.0.1"
# An agent's instructions and tools alone take 10,000 to 20,000 tokens.
CONTEXTS = (65536, 49152, 32768)


def running_target(
    server: Server, model: str | None, typed: dict[str, Any], flags: dict[str, str]
) -> Target | None:
    """The model that this server has for the agent. None if no mep server answers there.

    `server` has the agent's key. `typed` are the options that were typed, and `flags` spell them.
    """
    try:
        entries = [entry for entry in server.models() if entry["mep"]]
    except WrongKey:
        raise UsageError(
            f"The server at {server.url} needs its key. Set {KEY}, or give --api-key."
        ) from None
    except (PagerError, LookupError, AttributeError, TypeError):
        return None
    entry = _entry_for(model, entries, server := Server(server.url, server.api_key))
    if unmet := [flags[key] for key in opening.differing(entry, typed) if key != "context"]:
        raise UsageError(
            f"The server at {server.url} keeps its own settings, so {', '.join(unmet)} can't "
            "apply. Leave that out, or end the server first."
        )
    entry = opening.with_context(server, entry, typed.get("context"))
    opening.announce(server, entry)
    name = sampling.only_adapter(typed) or entry["id"]
    context = typed.get("context") or entry["context_length"]
    key, defaults = server.api_key or None, entry["mep"]["defaults"]
    return Target(server.url, name, context, server.sees(entry["id"]), key, defaults)


def _entry_for(model: str | None, entries: list[Json], server: Server) -> Json:
    """Without a name: the server's only model, or its loaded one, or else the last one used."""
    from ..settings import Settings
    from . import default_model

    if not model and len({entry["mep"]["source"] for entry in entries}) == 1:
        return entries[0]
    loaded, last = [each["name"] for each in server.loaded()], default_model.last()
    if wanted := model or next(iter(loaded), None) or (last and last.model):
        named = opening.entry_named(entries, wanted)
        if found := named or opening.find_entry(entries, Settings.read().model(wanted)):
            return found
    names = ", ".join(entry["id"] for entry in entries) or "no model"
    raise UsageError(
        f"The server at {server.url} runs {names}. Name one of its models as MODEL, or get another "
        "with `mep pull`, or stop the server."
    )


def url(port: int) -> str:
    return f"http://{HOST}:{port}"


def planned_target(model: str, options: dict[str, Any]) -> Target:
    """For a server that is yet to start, and so has no address. Unless `options` set a context,
    it gets the longest of the usual ones that the model and the budget allow."""
    from ..model.spec import ModelSpec
    from ..model.vision.tower import Tower
    from ..options import Options

    spec = ModelSpec(model, Options.of(**options))
    if not (context := options.get("context") or 0):
        longest = spec.ledger().plan.shape.max_context
        for context in (min(context, longest) for context in CONTEXTS):
            ledger = spec.ledger(Options.of(**options, context=context).tuned({}))
            if ledger.plan.fits:
                break
        ledger.require_fit()
    return Target("", spec.name, context, sees=Tower(spec).problem is None)


@contextmanager
def logging_to_file(port: int) -> Iterator[None]:
    """The client owns the terminal meanwhile, so the server's notes go to a file."""
    path = data_home() / f"launch-{port}.log"
    with ExitStack() as stack:
        log = stack.enter_context(Path(os.devnull).open("w"))
        with saving("The server's log"):
            path.parent.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context(path.open("w", encoding="utf-8"))
            report.inform(f"The server's log is {path}.")
        stack.enter_context(display().diverted(log))
        yield


def run_client(program: str, settings: Settings, arguments: tuple[str, ...]) -> int:
    """Returns its exit status, as a shell would give it."""
    environment = os.environ | settings.environment
    for name in ("NO_PROXY", "no_proxy"):  # A proxy can't reach this machine's loopback.
        known = environment.get(name) or os.environ.get(name.swapcase())
        environment[name] = f"{known},{HOST}" if known else HOST
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the client.
    try:
        client = subprocess.Popen([program, *settings.arguments, *arguments], env=environment)
        try:
            status = client.wait()
        finally:
            client.terminate()
            with suppress(subprocess.TimeoutExpired):
                client.wait(5)
    finally:
        signal.signal(signal.SIGINT, before)
    return status if status >= 0 else 128 - status


def as_shell(name: str, settings: Settings, arguments: tuple[str, ...], key: str | None) -> str:
    """One command to paste. It names the key's variable, and doesn't show the key."""
    lines = [
        f'{variable}="${KEY}"' if key and value == key else f"{variable}={shlex.quote(value)}"
        for variable, value in settings.environment.items()
    ]
    return " \\\n".join([*lines, shlex.join([name, *settings.arguments, *arguments])])
