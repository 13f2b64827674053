"""Where a chat's replies come from: the running server if it has the model, or else a load."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shard_tools import report

from ..chat.request import Request
from ..errors import PagerError
from ..options import Options
from ..settings import ModelSettings, Values, plain, same_source
from .remote import Json, ServedConversation, Server

if TYPE_CHECKING:
    from ..api.session import Session

_LOSSY = ("bits", "kv_bits", "router_bias")
# These change the answers, so the server must have them even if only the settings file asks.
_OF_THE_BUILD = (*_LOSSY, "revision", "adapters", "kernels")
# These hold with any server. Its client takes almost no memory, and downloads nothing.
_ALWAYS_MET = (
    *("budget", "resident", "disk_budget", "on_demand", "trust_remote_code"),
    *("task", "sampling", "prompt_cache", "parallel"),
)
_DEFAULTS = {
    **{"kernels": "fast", "revision": "main", "policy": "task", "router_bias": "off"},
    **dict.fromkeys(("lookahead", "one_graph", "speculation"), "auto"),
}


@contextmanager
def opened(
    model: ModelSettings, typed: Values, server: Server | None
) -> Iterator["Session | ServedConversation"]:
    """`typed` are the flags among its settings. Only one model is ever in memory."""
    Request.of(**model.reply)  # A mistake is refused before anything slow happens.
    options = Options.of(**model.load)
    if server and (entry := find_entry(server.models(), model)):
        asked = {k: v for k, v in model.load.items() if k in typed or k in _OF_THE_BUILD}
        try:
            entry = _load(server, entry, asked)
        except PagerError as error:
            report.inform(f"The running server is not used. {error}")
        else:
            yield _served(server, entry, model, options)
            return
    from ..api.session import Session
    from ..model.spec import ModelSpec

    if server and (loaded := server.loaded()):
        ModelSpec(model.source, options)  # A mistyped name must not cost the server its model.
        report.inform(f"To make room, the server frees {loaded[0]['name']} until it is next asked.")
        server.unload(loaded[0]["name"])
    with Session(model.source, system=model.system or None, **model.load) as session:
        yield session


def find_entry(entries: list[Json], model: ModelSettings) -> Json | None:
    """The server's entry for this model. Of several, that with the same name."""

    def has_name(entry: Json) -> bool:
        return plain(model.name) in map(plain, (entry["id"], *entry["aliases"]))

    same = [entry for entry in entries if same_source(entry["mep"]["source"], model.source)]
    is_only_a_name = "/" not in model.source and not os.path.exists(model.source)
    return next(filter(has_name, entries if is_only_a_name else same), same[0] if same else None)


def _load(server: Server, entry: Json, asked: Values) -> Json:
    """Returns the entry with its context. It fails if the server can't give what is asked."""
    theirs = entry["mep"]["options"]
    for key in asked.keys() - {*_ALWAYS_MET, "context"}:
        if _value(asked, key) != _value(theirs, key):
            raise PagerError(f"Its model has another {_flag(key)}.")
    server.load(entry["id"])
    entry = next((each for each in server.models() if each["id"] == entry["id"]), entry)
    if asked.get("context", 0) > (entry["context_length"] or math.inf):
        raise PagerError(f"Its context is only {entry['context_length']} tokens.")
    return entry


def _served(
    server: Server, entry: Json, model: ModelSettings, options: Options
) -> ServedConversation:
    theirs = entry["mep"]["options"]
    lossy = [f"{_flag(key)} {theirs[key]}" for key in _LOSSY if theirs.get(key, "off") != "off"]
    how = f" with {' '.join(lossy)}," if lossy else ""
    report.inform(
        f"Using the server at {server.url}, which runs {entry['id']}{how} within its own budget."
    )
    defaults: Json = {"store": bool(options.prompt_cache_bytes), "task": options.task}
    defaults |= {"temperature": 0} if options.sampling == "greedy" else {}
    return ServedConversation(server, entry, defaults, model.system)


def _value(options: Values, key: str) -> object:
    given = options.get(key, _DEFAULTS.get(key))
    if key == "adapters":
        return {n: os.path.realpath(os.path.expanduser(p)) for n, p in (given or {}).items()}
    return given


def _flag(key: str) -> str:
    return "--adapter" if key == "adapters" else f"--{key.replace('_', '-')}"
