"""Which model `mep chat` or `mep launch` opens when none is named: the last, or one that fits."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from shard_tools import report
from shard_tools.errors import ShardError
from shard_tools.files import data_home, read_state

from ..errors import UsageError
from ..options import Options
from ..settings import LOAD, Settings, Values, add_table, layered, settings_path
from ..storage.chats import write_private

LARGE, SMALL = "qwen3.6", "granite"
VERSION = 2
# These say which build of a model it is, or how much of it may be downloaded.
_BUILD = ("bits", "revision", "adapters", "disk_budget", "on_demand")
_MEMORY = ("budget", "resident")
_FOR_ONE_RUN = ("trace", "distributed", "trust_remote_code")


@dataclass(frozen=True)
class Setup:
    """A model's name and the flags that were typed with it, as they stood at `time`."""

    model: str
    flags: Values
    time: float = 0.0


def portable(model: str, flags: Values) -> Setup:
    """It means the same in any folder."""

    def anchored(name: str) -> str:
        path = os.path.expanduser(name)
        is_path = os.path.exists(path) and not Settings.read().table(name).get("source")
        return os.path.abspath(path) if is_path else name

    kept = {key: value for key, value in flags.items() if key not in _FOR_ONE_RUN}
    if "adapters" in kept:
        pairs = kept["adapters"].items()
        kept["adapters"] = {name: os.path.abspath(os.path.expanduser(p)) for name, p in pairs}
    if "draft_model" in kept:
        kept["draft_model"] = anchored(kept["draft_model"])
    return Setup(anchored(model), kept)


def remember_chat(setup: Setup) -> None:
    with contextlib.suppress(OSError):  # A convenience, and not worth failing a chat for.
        last()  # What an older version stored must be migrated before it is replaced.
        _write(setup)


def remember(model: str, flags: Values) -> None:
    """After any command but `chat`. How its replies were shaped says nothing of the next chat."""
    new, old = portable(model, flags), last()
    chats = old.flags if old and old.model == new.model else {}
    kept = {key: value for key, value in chats.items() if key not in _BUILD}
    remember_chat(Setup(new.model, layered(kept, _only(new.flags, (*_BUILD, *_MEMORY)))))


def remember_budget(budget: str) -> None:
    if old := last():
        remember_chat(Setup(old.model, layered(old.flags, {"budget": budget})))


def last() -> Setup | None:
    path = data_home() / "last.json"
    state = read_state(path, VERSION) or read_state(path, 1) or {}
    if not (isinstance(state.get("model"), str) and isinstance(state.get("options"), dict)):
        return None
    setup = Setup(state["model"], state["options"], path.stat().st_mtime)
    return _migrated(setup) if state["version"] == 1 and setup.flags else setup


def choose(flags: Values) -> tuple[str, Values]:
    """For any command but `chat`. `flags` are those typed now, and come back among the rest."""
    setup = last()
    reused = setup and Setup(setup.model, _only(setup.flags, (*_BUILD, *_MEMORY)), setup.time)
    return again(reused, flags)


def again(setup: Setup | None, flags: Values) -> tuple[str, Values]:
    """The model and flags of `setup`, under those typed now. With none, a model that fits."""
    settings = Settings.read()
    if setup and Path(setup.model).is_absolute() and not Path(setup.model).exists():
        report.warn(f"The last model, {setup.model}, is gone.")
        setup = None
    if setup is None:
        return _offer(settings, flags)
    edited = settings_path().exists() and settings_path().stat().st_mtime > setup.time
    newer = layered(settings.values(setup.model) if edited else {}, flags)
    reused = {k: v for k, v in layered(_still_there(setup.flags), newer).items() if k not in newer}
    spelled = " ".join(_spelled(key, value) for key, value in reused.items())
    rest = f", with {spelled}. Name the model to leave that out." if reused else "."
    report.inform(f"Using {setup.model}, as last time{rest}")
    return setup.model, reused | flags


def _write(setup: Setup) -> None:
    state = {"version": VERSION, "model": setup.model, "options": setup.flags}
    write_private(data_home() / "last.json", state)


def _migrated(old: Setup) -> Setup:
    """Version 1 kept the options of a build here, and they now belong in the settings file."""
    name = "my-" + re.sub(r"[^a-z0-9]+", "-", Path(old.model).name.lower()).strip("-")
    try:
        add_table(name, {"source": old.model} | _still_there(old.flags))
        _write(Setup(name, {}))
    except (OSError, UsageError):
        return old  # They go on working from where they are.
    report.inform(
        f"The options that mep remembered for {old.model} are now in {settings_path()}, "
        f"under the name {name}."
    )
    return Setup(name, {})


def _only(flags: Values, keys: tuple[str, ...]) -> Values:
    return {key: value for key, value in flags.items() if key in keys}


def _still_there(flags: Values) -> Values:
    found = {}
    for name, path in flags.get("adapters", {}).items():
        if Path(path).exists():
            found[name] = path
        else:
            report.warn(f"The adapter {name}, at {path}, is gone.")
    flags = flags | {"adapters": found or None}
    if flags.get("adapter") not in found:
        flags["adapter"] = None
    return layered(flags)


def _spelled(key: str, value: Any) -> str:
    flag = key.replace("_", "-")
    if key == "adapters":
        return " ".join(f"--adapter {name}" for name in value)
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} ..." if key in ("system", "stop") else f"--{flag} {value}"


def _offer(settings: Settings, flags: Values) -> tuple[str, Values]:
    model, download = _largest_that_fits(settings, flags)
    report.warn(f"No model was named. {model} fits; it is a download of {report.size(download)}.")
    if download and not sys.stdin.isatty():
        bits = f" --bits {flags['bits']}" if "bits" in flags else ""
        ctx = click.get_current_context()
        command = " ".join(filter(None, (ctx.info_name, ctx.params.get("client"))))
        raise UsageError(
            f"There is no terminal to ask on. To accept, run `mep {command} {model}{bits}`."
        )
    if download:
        click.confirm("Download it?", default=True, abort=True, err=True)
    return model, flags


def _largest_that_fits(settings: Settings, flags: Values) -> tuple[str, int]:
    """Its name, and the bytes that are yet to be downloaded."""
    from .. import backends
    from ..model.spec import ModelSpec

    def look(name: str) -> ModelSpec:
        model = settings.model(name, **_only(flags, LOAD))
        return ModelSpec(model.source, Options.of(**model.load))

    if backends.choose("mlx").suits_large_models:
        with contextlib.suppress(ShardError):
            large = look(LARGE)
            if large.ledger().plan.fits:
                return LARGE, large.download_bytes()
    small = look(SMALL)
    small.ledger().require_fit()
    return SMALL, small.download_bytes()
