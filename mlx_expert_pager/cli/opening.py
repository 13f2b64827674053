"""Where a chat's replies come from: the running server if it has the model, or else a load."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shard_tools import report
from shard_tools.report import size

from ..chat.request import Request
from ..errors import PagerError
from ..options import Options
from ..settings import ModelSettings, Values, plain, same_source
from .remote import Json, ServedConversation, Server

if TYPE_CHECKING:
    from ..api.session import Session

# If these are asked for and the server's differ, its model is not the one that was meant.
_MUST_MATCH = (
    *("bits", "kv_bits", "router_bias", "revision", "adapters", "kernels"),
    *("trace", "distributed"),
)
_LOSSY = ("bits", "kv_bits", "router_bias")
_OFF = (None, "off")
_BY_REQUEST = ("task", "sampling", "prompt_cache", "trust_remote_code")


@contextmanager
def opened(
    model: ModelSettings, typed: Values, server: Server | None
) -> Iterator["Session | ServedConversation"]:
    """`typed` are the flags among its settings."""
    Request.of(**model.reply)  # A mistake is refused before anything slow happens.
    options = Options.of(**model.load)
    if server and (entry := find_entry(server.models(), model)):
        if not (obstacle := _obstacle(server, entry, model)):
            yield _served(server, entry, model, options, typed)
            return
        report.inform(f"The running server is not used. {obstacle}")
    if server and (loaded := server.loaded()):
        report.warn(
            f"The server at {server.url} also holds {size(sum(m['size'] for m in loaded))} of "
            f"memory, for {loaded[0]['name']}. `mep stop` frees that."
        )
    from ..api.session import Session

    with Session(model.source, system=model.system or None, **model.load) as session:
        yield session


def find_entry(entries: list[Json], model: ModelSettings) -> Json | None:
    """The server's entry for this model. Of several, that with the same name."""

    def has_name(entry: Json) -> bool:
        return plain(model.name) in map(plain, (entry["id"], *entry["aliases"]))

    same = [entry for entry in entries if same_source(entry["mep"]["source"], model.source)]
    is_only_a_name = "/" not in model.source and not os.path.exists(model.source)
    return next(filter(has_name, entries if is_only_a_name else same), same[0] if same else None)


def _obstacle(server: Server, entry: Json, model: ModelSettings) -> str | None:
    """Why the server can't answer for this model. If it can, it has now loaded it."""
    asked = {key: model.load[key] for key in _MUST_MATCH if key in model.load}
    if other := _differing(asked, entry["mep"]["options"]):
        return f"Its model has another {other}."
    try:
        server.load(entry["id"])
    except PagerError as error:  # Most likely a part of the model is still to be downloaded.
        return str(error)
    return None


def _served(
    server: Server, entry: Json, model: ModelSettings, options: Options, typed: Values
) -> ServedConversation:
    theirs = entry["mep"]["options"]
    lossy = [f"{_flag(key)} {theirs[key]}" for key in _LOSSY if theirs.get(key) not in _OFF]
    how = f", with {' '.join(lossy)}" if lossy else ""
    report.inform(f"Using the server at {server.url}, which runs {entry['id']}{how}.")
    for_a_load = {k: v for k, v in typed.items() if k in model.load and k not in _BY_REQUEST}
    if unused := _differing(for_a_load, theirs):
        report.warn(
            f"It keeps its own settings, so {unused} can't apply. --no-server loads another copy."
        )
    defaults = {"store": bool(options.prompt_cache_bytes), "task": options.task}
    defaults |= {"temperature": 0} if options.sampling == "greedy" else {}
    return ServedConversation(server, entry, defaults, model.system)


def _differing(ours: Values, theirs: Values) -> str:
    """The flags of those of `ours` that `theirs` has otherwise."""

    def value(options: Values, key: str) -> object:
        given = options.get(key, {"kernels": "fast", "revision": "main"}.get(key))
        if key == "adapters":
            return {n: os.path.realpath(os.path.expanduser(p)) for n, p in (given or {}).items()}
        return None if given in _OFF else given

    return ", ".join(_flag(key) for key in ours if value(ours, key) != value(theirs, key))


def _flag(key: str) -> str:
    return "--adapter" if key == "adapters" else f"--{key.replace('_', '-')}"
