"""The terminal chat's conversations. Each is a numbered JSON file that only its user can read."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shard_tools.files import data_home, read_state, replacing, saving

VERSION = 1
_LISTS = ("messages", "dropped", "typed", "cached_by")


def chats_home() -> Path:
    return data_home() / "chats"


def write_private(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.touch(0o600)
        temporary.write_text(json.dumps(value))


@dataclass
class KeptChat:
    """`options` are the flags that it runs with. `dropped` are its oldest messages, which no longer
    fit the context, `typed` the lines that it added to the keyboard's history, and `cached_by` the
    sources of the models whose prompt caches may hold it."""

    model: str
    options: dict[str, Any]
    messages: list[dict[str, Any]] = field(default_factory=list)
    dropped: list[dict[str, Any]] = field(default_factory=list)
    typed: list[str] = field(default_factory=list)
    cached_by: list[str] = field(default_factory=list)
    number: int | None = None  # None until it is first saved.
    modified: float = 0.0

    @property
    def is_current(self) -> bool:
        """Whether its file is there, and no other chat has changed it."""
        return self.number is not None and _modified(self.number) == self.modified

    def save(self) -> None:
        """If another chat has added to it meanwhile, this one goes on under a new number."""
        state = {name: getattr(self, name) for name in ("model", "options", *_LISTS)}
        with saving("The conversation"):
            if self.number is None or not self.is_current:
                self.number = _claim_number()
                self.modified = _modified(self.number)
            write_private(_path(self.number), {"version": VERSION} | state)
            self.modified = _modified(self.number)

    def remove(self) -> None:
        if self.number is not None:
            _path(self.number).unlink(missing_ok=True)


def kept_chats() -> list[KeptChat]:
    """The latest first. A damaged file is passed over, and left where it is."""
    if (only := data_home() / "last-chat.json").exists():  # Where a single one used to be kept.
        with saving("The conversation"):
            only.replace(_path(_claim_number()))
    found = filter(None, map(_read, _numbers()))
    return sorted(found, key=lambda chat: (chat.modified, chat.number), reverse=True)


def _read(number: int) -> KeptChat | None:
    state = read_state(_path(number), VERSION) or {}
    model, options = state.get("model"), state.get("options")
    lists = {name: state.get(name, []) for name in _LISTS}
    is_sound = all(isinstance(each, list) for each in lists.values())
    if is_sound and isinstance(model, str) and isinstance(options, dict):
        return KeptChat(model, options, **lists, number=number, modified=_modified(number))
    return None


def _path(number: int) -> Path:
    return chats_home() / f"{number}.json"


def _numbers() -> list[int]:
    return [int(path.stem) for path in chats_home().glob("*.json") if path.stem.isdecimal()]


def _modified(number: int) -> float:
    with suppress(FileNotFoundError):
        return _path(number).stat().st_mtime
    return 0.0


def _claim_number() -> int:
    chats_home().mkdir(0o700, parents=True, exist_ok=True)
    number = max(_numbers(), default=0)
    while True:
        with suppress(FileExistsError):  # Another chat was quicker.
            os.close(os.open(_path(number := number + 1), os.O_CREAT | os.O_EXCL, 0o600))
            return number
