"""Which model `mep chat` or `mep launch` opens when none is named."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from shard_tools import report
from shard_tools.errors import ShardError
from shard_tools.files import data_home, read_state, write_json
from shard_tools.sources.folder import parse_name

from .. import backends
from ..errors import UsageError
from ..model.spec import ModelSpec
from ..options import Options

LARGE = "mlx-community/Qwen3.6-35B-A3B-4bit"
SMALL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Part of which model it is, or of the user's consent to a download.
_REMEMBERED = ("bits", "revision", "disk_budget", "on_demand")


def remember(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns what it has noted, which `choose` can be given later."""
    name = parse_name(model)
    kept = {key: options[key] for key in _REMEMBERED if options.get(key)}
    if named := options.get("adapters"):
        kept["adapters"] = {k: str(Path(v).expanduser().absolute()) for k, v in named.items()}
    state = {"version": 1, "model": str(name) if isinstance(name, Path) else model, "options": kept}
    with contextlib.suppress(OSError):  # A convenience, and not worth failing a chat for.
        write_json(data_home() / "last.json", state)
    return state


def choose(
    options: dict[str, Any], last: dict[str, Any] | None = None
) -> tuple[str, dict[str, Any]]:
    last = last or read_state(data_home() / "last.json") or {}
    if isinstance(model := last.get("model"), str):
        if not Path(model).is_absolute() or Path(model).exists():
            report.inform(f"Using {model}, as last time.")
            kept = {k: v for k, v in last["options"].items() if not options.get(k)}
            if "adapters" in kept:
                kept["adapters"] = _still_there(kept["adapters"])
            return model, options | kept
        report.warn(f"The last model, {model}, is gone.")
    model, options, download = _offer(options)
    report.warn(f"No model was named. {model} fits; it is a download of {report.size(download)}.")
    if download and not sys.stdin.isatty():
        bits = f" --bits {options['bits']}" if "bits" in options else ""
        ctx = click.get_current_context()
        command = " ".join(filter(None, (ctx.info_name, ctx.params.get("client"))))
        raise UsageError(
            f"There is no terminal to ask on. To accept, run `mep {command} {model}{bits}`."
        )
    if download:
        click.confirm("Download it?", default=True, abort=True, err=True)
    return model, options


def _still_there(adapters: dict[str, str]) -> dict[str, str]:
    found = {name: path for name, path in adapters.items() if Path(path).exists()}
    for name, path in adapters.items():
        if name in found:
            report.inform(f"With the adapter {name}. Name the model to leave it out.")
        else:
            report.warn(f"Its adapter {name}, at {path}, is gone.")
    return found


def _offer(options: dict[str, Any]) -> tuple[str, dict[str, Any], int]:
    def look(model: str, **more: Any) -> ModelSpec:
        return ModelSpec(
            model, Options.of(**{k: v for k, v in (more | options).items() if k != "system"})
        )

    if backends.choose("mlx").suits_large_models:
        with contextlib.suppress(ShardError):
            large = look(LARGE)
            if large.ledger().plan.fits:
                return LARGE, options, large.download_bytes()
    small = look(SMALL, bits=4)
    small.ledger().require_fit()
    return SMALL, {"bits": 4} | options, small.download_bytes()
