"""The settings file, and what a model's name stands for. docs/settings.md describes both."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

import platformdirs

from shard_tools.errors import ShardError
from shard_tools.files import replacing
from shard_tools.sources.folder import SHORT_NAMES, parse_name, split_choice

from .chat.request import Request
from .errors import UsageError, unknown_option
from .options import Options
from .texts import TextReader

Values = dict[str, Any]
LOAD = tuple(get_type_hints(Options))
REPLY = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "adapter"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "break_loops"),
    *("thinking", "reasoning_effort", "reasoning_budget", "chat_template_kwargs"),
)
SERVER = ("host", "port", "api_key", "idle", "max_queue", "allow_host", "allow_origin")
MAX_CHARACTERS = 2**20
_SIZES = ("budget", "disk_budget", "prompt_cache")
_TEXTS = ("source", "system", "adapter", "revision", "task", "stop", "draft_model", "trace")
_QUANTISED = {"granite": {"bits": 4}}  # Its repository has 16-bit weights.
# A key also sets aside these keys of the layers below it, which would contradict it.
_DISPLACES = {
    "budget": "resident",
    "resident": "budget",
    "thinking": "reasoning_effort",
    "reasoning_effort": "thinking",
    "sampling": "temperature",
}


def settings_path() -> Path:
    home = os.environ.get("MEP_HOME")
    return (
        Path(home).expanduser() if home else platformdirs.user_config_path("mep")
    ) / "config.toml"


@dataclass(frozen=True)
class ModelSettings:
    """All that applies to one model. `load` holds options of a load, and `reply` of a request."""

    name: str
    source: str
    load: Values
    reply: Values
    system: str | None = None


@dataclass(frozen=True)
class Settings:
    """The file's top level and its models' tables, checked, and with absolute paths."""

    top: Values = field(default_factory=dict)
    tables: dict[str, Values] = field(default_factory=dict)

    @classmethod
    def read(cls) -> "Settings":
        return cls.parse(_text())

    @classmethod
    def parse(cls, text: str) -> "Settings":
        top = _toml(text)
        tables = top.pop("models", {})
        if not isinstance(tables, dict):
            raise mistake("models", "Give each model a table of its own, as in [models.coder].")
        return cls(_checked(top, ""), {name: _table(name, t) for name, t in tables.items()})

    def model(self, name: str, **flags: Any) -> ModelSettings:
        """`name` is a table's, a short name, a repository or a path. A flag beats the model's
        table, which beats the top level."""
        values = layered(self.values(name), flags)
        source = values.pop("source")
        # What can't apply is refused if it is a flag. From the file, it is for other loads.
        if not flags.get("revision") and not isinstance(_canonical(source), tuple):
            values.pop("revision", None)
        if not flags.get("draft_model") and _never_drafts(values):
            values.pop("draft_model", None)
        if isinstance(draft := values.get("draft_model"), str):
            values["draft_model"] = _expanded(self.table(draft).get("source", draft))
        reply = {key: values.pop(key) for key in REPLY if key in values}
        system = values.pop("system", None)
        load = {key: value for key, value in values.items() if key not in SERVER}
        return ModelSettings(name, source, load, reply, system)

    def values(self, name: str) -> Values:
        """All that the file says of one model, with its `source`."""
        named = self.table(name).get("source", name)
        source = _expanded(named)
        built_in = _QUANTISED.get(plain(named), {}) if source != named else {}
        # A table with no source is about the model that it names, however that is named here.
        shared = [
            values
            for other, values in self.tables.items()
            if "source" not in values and same_source(_expanded(other), source)
        ]
        return layered(built_in, self.top, *shared, self.table(name), {"source": source})

    def table(self, name: str) -> Values:
        """Empty if there is none of that name."""
        alike = (values for other, values in self.tables.items() if plain(other) == plain(name))
        return self.tables[name] if name in self.tables else next(alike, {})


def add_table(name: str, values: Values) -> None:
    """At the file's end, so that all that the user wrote stays as it is."""
    lines = (f"{key} = {_as_toml(value)}\n" for key, value in values.items())
    text = f"{_text()}\n[models.{name}]\n{''.join(lines)}".lstrip("\n")
    Settings.parse(text)
    with replacing(path := settings_path().resolve()) as temporary:
        temporary.touch(path.stat().st_mode & 0o777 if path.exists() else 0o600)
        temporary.write_text(text, encoding="utf-8")


def layered(*layers: Mapping[str, Any]) -> Values:
    """Later layers win. None means that a value was not given."""
    values: Values = {}
    for layer in layers:
        given = {key: value for key, value in layer.items() if value is not None}
        displaced = {_DISPLACES.get(key) for key in given}
        if _never_drafts(given):
            displaced.add("draft_model")
        if "draft_model" in given and _never_drafts(values):
            displaced.add("speculation")
        values = {key: value for key, value in values.items() if key not in displaced} | given
    return values


def _never_drafts(values: Values) -> bool:
    return values.get("speculation") in ("off", False)


def plain(name: str) -> str:
    """Names are compared in this form. Ollama's clients add :latest to a name that has no tag."""
    return name.strip().lower().removesuffix(":latest")


def is_among(name: str, *names: str) -> bool:
    return plain(name) in map(plain, names)


def same_source(one: str, other: str) -> bool:
    return _canonical(one) == _canonical(other)


def _canonical(source: str) -> object:
    try:
        place = parse_name(source)
    except ShardError:
        return source
    if isinstance(place, Path):
        return place
    return place[0].lower(), place[1] or "main", plain(split_choice(plain(source))[1] or "")


def _expanded(name: str) -> str:
    """A folder here that has a short name's name is still that folder."""
    return name if os.path.exists(name) else SHORT_NAMES.get(plain(name), name)


def mistake(key: str, problem: object) -> UsageError:
    return UsageError(f"In {settings_path()}, at {key}: {problem}")


def _text() -> str:
    if not os.path.lexists(path := settings_path()):
        return ""
    with path.open("rb") as file:
        return TextReader(file, str(path)).read(MAX_CHARACTERS + 1)


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(k)} = {_as_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _toml(text: str) -> Values:
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{settings_path()} has over {MAX_CHARACTERS} characters. Shorten it.")
    try:
        return tomllib.loads(text + "\n")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem, _, place = str(error).partition(" (at ")
        number = int(found[1]) if (found := re.match(r"line (\d+)", place)) else 0
        # Only the key is shown, since its value may be a secret.
        line = f"{text}\n".split("\n")[number - 1]
        key = re.split(r"[=:]", line)[0].strip()[:60]
        if "\xa0" in line:
            way_out = "It has a no-break space, as text from a web page may. Type the line again."
        elif "overwrite" in problem or "twice" in problem:
            way_out = "It is given twice. Keep one."
        else:
            way_out = (
                f'This is not TOML ({problem.lower()}). Write lines like budget = "8GB", with text '
                "in straight quotes, and true or false in lower case."
            )
        raise mistake(f"line {number}, {key!r}" if number else "its end", way_out) from None


def _table(name: str, given: Any) -> Values:
    where = f"models.{name}"
    if not isinstance(given, dict):
        raise mistake(where, f'Write it as a table: [{where}], and below that source = "...".')
    for key, value in given.items():
        if isinstance(value, dict) and key not in (*LOAD, *REPLY):
            raise mistake(where, f'A name with a dot needs quotes: [models."{name}.{key}"].')
    table = _checked(given, f"{where}.")
    if "source" not in table and "/" not in name and plain(name) not in SHORT_NAMES:
        raise mistake(where, 'It needs a source, such as source = "org/name" or a folder\'s path.')
    return table


def _checked(given: Values, where: str) -> Values:
    """`where` is empty for the top level."""
    known = [*LOAD, *REPLY, "system", *(["source"] if where else SERVER)]
    known.remove("distributed")  # It says how one command was started.
    values = {}
    for key, value in given.items():
        name = "temperature" if key == "temp" else key
        try:
            if name not in known:
                raise _unknown(name, known)
            values[name] = _value(name, value)
        except UsageError as error:
            raise mistake(where + key, error) from None
    try:
        Options.of(**{key: value for key, value in values.items() if key in LOAD})
    except UsageError as error:
        raise mistake(where.rstrip(".") or "the top level", error) from None
    return values


def _unknown(key: str, known: list[str]) -> UsageError:
    if key in SERVER:
        return UsageError("This is for the whole server. Move it above the first table.")
    if key == "source":
        return UsageError("This belongs in a model's table, such as [models.coder].")
    if key == "model" and "source" in known:
        return UsageError('Name the model with source = "...".')
    return unknown_option(key, [*known, "models"])


def _value(key: str, value: Any) -> Any:
    """The server's keys are checked by the flags that they stand in for."""
    if key in ("source", "system", "adapter") and not isinstance(value, str):
        raise UsageError("It must be text, in quotes.")
    if key not in (*_TEXTS, *_SIZES, *SERVER) and isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)  # A number or a switch that was put in quotes.
    if key in _SIZES and type(value) in (int, float):
        value = value if value >= 10**6 else str(value)  # Then 8 is refused for having no unit.
    if key in ("source", "draft_model") and isinstance(value, str):
        value = _path(value) if value.startswith((".", "~")) or _beside(value).exists() else value
    if key == "trace" and isinstance(value, str):
        value = _path(value)
    if key == "adapters" and isinstance(value, dict):
        value = {name: _path(p) if p and isinstance(p, str) else p for name, p in value.items()}
    if key in LOAD:
        Options.of(**{key: value})
    elif key in REPLY:
        Request.of(**{key: value})
    return value


def _beside(path: str) -> Path:
    return settings_path().parent / os.path.expanduser(path)


def _path(path: str) -> str:
    """A relative path starts at the file's folder, wherever mep is run."""
    return os.path.abspath(_beside(path))
