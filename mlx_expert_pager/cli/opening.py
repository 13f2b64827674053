"""Where a chat's replies come from: the running server if it has the model, or else a load."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shard_tools import report

from ..errors import PagerError
from ..options import Options
from ..settings import ModelSettings, Values, is_among, same_source
from . import sampling
from .remote import Json, ServedConversation, Server

if TYPE_CHECKING:
    from ..api.session import Session

_LOSSY = ("bits", "kv_bits", "router_bias")
# These change the answers, so the server must have them even if only the settings file asks.
_OF_THE_BUILD = (*_LOSSY, "revision", "adapters", "kernels")
# These hold with any server. Its client takes almost no memory, and writes one reply at a time.
_ALWAYS_MET = (
    *("budget", "resident", "disk_budget", "on_demand", "trust_remote_code", "task", "parallel"),
)
_DEFAULTS: Values = {
    **{"kernels": "fast", "revision": "main", "policy": "task", "router_bias": "off"},
    **{"sampling": "model", "prompt_cache": 0},
    **dict.fromkeys(("lookahead", "one_graph", "speculation"), "auto"),
}


@contextmanager
def opened(
    model: ModelSettings, typed: Values, server: Server | None
) -> Iterator["Session | ServedConversation"]:
    """`typed` are the flags among its settings. Only one model is ever in memory."""
    sampling.check(model.reply)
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


def entry_named(entries: list[Json], name: str) -> Json | None:
    return next((e for e in entries if is_among(name, e["id"], *e["aliases"])), None)


def find_entry(entries: list[Json], model: ModelSettings) -> Json | None:
    """The server's entry for this model. Of several, that with the same name."""
    same = [entry for entry in entries if same_source(entry["mep"]["source"], model.source)]
    is_only_a_name = "/" not in model.source and not os.path.exists(model.source)
    return entry_named(entries if is_only_a_name else same, model.name) or next(iter(same), None)


def differing(entry: Json, asked: Values) -> list[str]:
    """The keys for which the server has another value."""
    theirs = entry["mep"]["options"] | entry["mep"]["defaults"]
    return [key for key in asked if _value(asked, key) != _value(theirs, key)]


def with_context(server: Server, entry: Json, wanted: int | None) -> Json:
    """Loads the model, since the budget settles its context only then."""
    server.load(entry["id"])
    entry = entry_named(server.models(), entry["id"]) or entry
    if (wanted or 0) > (entry["context_length"] or math.inf):
        raise PagerError(f"The server's context is only {entry['context_length']} tokens.")
    return entry


def announce(server: Server, entry: Json) -> None:
    """With each of its options that changes the answers."""
    theirs = entry["mep"]["options"]
    keys = differing(entry, dict.fromkeys((*_LOSSY, "revision", "sampling")))
    how = f" with {' '.join(f'{_flag(key)} {theirs[key]}' for key in keys)}," if keys else ""
    report.inform(
        f"Using the server at {server.url}, which runs {entry['id']}{how} within its own budget."
    )


def _load(server: Server, entry: Json, asked: Values) -> Json:
    """Returns the entry with its context. It fails if the server can't give what is asked."""
    met = {*_ALWAYS_MET, "context"}
    if asked.get("sampling") == "greedy":  # Each request can say so, but not the opposite.
        met.add("sampling")
    ours, theirs = (_value(each, "prompt_cache") for each in (asked, entry["mep"]["options"]))
    if not ours or 0 < theirs <= ours:  # Each request says whether it may be stored.
        met.add("prompt_cache")
    if unmet := [key for key in differing(entry, asked) if key not in met]:
        raise PagerError(f"Its model has another {_flag(unmet[0])}.")
    return with_context(server, entry, asked.get("context"))


def _served(
    server: Server, entry: Json, model: ModelSettings, options: Options
) -> ServedConversation:
    announce(server, entry)
    defaults: Json = {"store": bool(options.prompt_cache_bytes), "task": options.task}
    defaults |= {"temperature": 0} if options.sampling == "greedy" else {}
    return ServedConversation(server, entry, defaults, model.system)


def _value(options: Values, key: str) -> Any:
    """In one form, however it was spelled."""
    given = _DEFAULTS.get(key) if options.get(key) is None else options[key]
    if key == "adapters":
        return {n: os.path.realpath(os.path.expanduser(p)) for n, p in (given or {}).items()}
    if key in ("budget", "disk_budget", "prompt_cache"):
        return getattr(Options.of(**{key: given}), f"{key}_bytes")
    return given


def _flag(key: str) -> str:
    return "--adapter" if key == "adapters" else f"--{key.replace('_', '-')}"
