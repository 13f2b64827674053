"""list, show, rm, ps and stop."""

import os
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from shard_tools.report import size

from ...errors import UsageError
from .. import flags
from ..command import command
from ..display import show_json, show_table

if TYPE_CHECKING:
    from ...local_models import LocalModel
    from ..remote import Server

NO_SERVER = "No server is running. `mep serve` starts one."


@command("list")
@flags.as_json
def list_models(as_json: bool) -> None:
    """List the models on this machine."""
    from shard_tools.sources.folder import SHORT_NAMES

    from ...local_models import local_models
    from ...settings import Settings

    models = sorted(local_models(Settings.read()), key=lambda model: -model.modified)
    if as_json:
        return show_json([*map(_facts, models)])
    if not models:
        names = ", ".join(SHORT_NAMES)
        return click.echo(f"There are none yet. `mep pull NAME` downloads one, such as {names}.")
    rows = [(m.name, size(m.nbytes), m.bits or "", _day(m.modified), _origin(m)) for m in models]
    show_table(("name", "size", "bits", "modified", "from"), rows)


@command(resolves=False)
@click.argument("model")
@flags.as_json
def show(model: str, as_json: bool) -> None:
    """Describe a model on this machine, with its settings and its files."""
    from ...settings import settings_path

    found = _local(model)
    if not found.nbytes:
        raise _not_here(model)
    if as_json:
        return show_json(_facts(found))
    rows = [
        ("name", ", ".join((found.name, *found.aliases))),
        ("source", found.settings.source),
        ("architecture", found.family),
        ("bits a weight", found.bits or "not quantised"),
        ("longest context", f"{found.context:,} tokens" if found.context else "unknown"),
        ("size", size(found.nbytes)),
        *((f"  {item.kind}", f"{size(item.nbytes)} in {item.place}") for item in found.stored),
        *([("  not mep's", size(found.own_bytes))] if found.own_bytes else []),
        ("settings", settings_path()),
        *((f"  {key}", value) for key, value in _facts(found)["settings"].items()),
    ]
    show_table(None, rows)


@command("rm")
@click.argument("models", nargs=-1, required=True)
@click.option("-y", "--yes", is_flag=True, help="Don't ask first. It asks only at a terminal.")
def remove_models(models: tuple[str, ...], yes: bool) -> None:
    """Delete what mep downloaded or made for a model. Your own files are never touched."""
    from ...local_models import local_models
    from ...settings import Settings
    from ..holders import holders

    found = [*map(_local, models)]
    for model in found:
        if not model.stored:
            raise UsageError(_left_alone(model)) if model.own_bytes else _not_here(model.name)
    items = list(dict.fromkeys(item for model in found for item in model.stored))
    total = size(sum(item.nbytes for item in items))
    holders(items)  # A refusal comes before the question.
    click.echo("This deletes:")
    show_table(None, [(size(item.nbytes), item.kind, item.place) for item in items])
    for model in found:
        if model.own_bytes:
            click.echo(_left_alone(model))
    sharing = [m for m in local_models(Settings.read()) if set(m.stored) & set(items)]
    if others := [m.name for m in sharing if m not in found]:
        click.echo(f"These use the same files: {', '.join(others)}.")
    if not yes and sys.stdin and sys.stdin.isatty():
        click.confirm(f"Delete {total}?", abort=True, err=True)
    for server, name in holders(items):
        server.unload(name)
    for item in items:
        item.remove()
    click.echo(f"Freed {total}.")


@command()
@flags.as_json
def ps(as_json: bool) -> None:
    """List the models that the server holds in memory."""
    from ..remote import Server

    loaded = server.loaded() if (server := Server.find()) else []
    if as_json:
        return show_json(loaded)
    if not (server and loaded):
        return click.echo(f"The server at {server.url} holds no model." if server else NO_SERVER)
    rows = [
        (m["name"], size(m["size"]), m.get("context_length") or "", _until(m.get("expires_at")))
        for m in loaded
    ]
    show_table(("name", "memory", "context", "unloads"), rows)
    click.echo(f"The server is at {server.url}.")


@command(resolves=False)
@click.argument("model", required=False)
def stop(model: str | None) -> None:
    """Free the memory of a model that the server holds. The server goes on running."""
    from ..remote import Server

    if not (server := Server.find()):
        raise UsageError(NO_SERVER)
    names = _loaded_as(server, _local(model)) if model else [m["name"] for m in server.loaded()]
    if model and not names:
        raise UsageError(f"The server does not hold {model}. `mep ps` lists what it holds.")
    for name in names:
        server.unload(name)
    click.echo(f"Stopped {', '.join(names)}." if names else "The server holds no model.")


def _local(name: str) -> "LocalModel":
    """Also a folder, or a repository of which nothing is here."""
    from ...local_models import describe, find, local_models
    from ...settings import Settings

    settings = Settings.read()
    listed = None if os.path.exists(name) else find(local_models(settings), name)
    return listed or describe(settings.model(name))


def _loaded_as(server: "Server", model: "LocalModel") -> list[str]:
    from ..opening import entry_named, find_entry

    if not (entry := find_entry(server.models(), model.settings)):
        return []
    return [loaded["name"] for loaded in server.loaded() if entry_named([entry], loaded["name"])]


def _not_here(name: str) -> UsageError:
    return UsageError(
        f"No model called {name} is on this machine. `mep list` shows those that are."
    )


def _left_alone(model: "LocalModel") -> str:
    own, source = size(model.own_bytes), model.settings.source
    if os.path.exists(os.path.expanduser(source)):
        return f"{source} ({own}) is your own, so mep leaves it alone."
    return (
        f"mep did not download the {own} of {source} in the Hugging Face cache, and leaves it "
        f"alone. `hf cache rm model/{source.partition(':')[0]}` deletes it."
    )


def _facts(model: "LocalModel") -> dict[str, Any]:
    chosen = model.settings
    return {
        "name": model.name,
        "aliases": model.aliases,
        "source": chosen.source,
        "bytes": model.nbytes,
        "removable_bytes": model.nbytes - model.own_bytes,
        "modified": datetime.fromtimestamp(model.modified).astimezone().isoformat(),
        "family": model.family,
        "bits": model.bits,
        "context": model.context,
        "settings": chosen.load
        | chosen.reply
        | ({"system": chosen.system} if chosen.system else {}),
    }


def _origin(model: "LocalModel") -> str:
    return "" if model.settings.source == model.name else model.settings.source


def _day(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d}"


def _until(expires: str | None) -> str:
    left = datetime.fromisoformat(expires) - datetime.now().astimezone() if expires else None
    if left is None or left.days > 365:
        return "never"
    return f"in {max(1, round(left.total_seconds() / 60))} min, if idle"
