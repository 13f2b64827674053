"""A conversation on disk: one file with its messages and their KV cache."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shard_tools.errors import Damaged
from shard_tools.files import replacing

from ...chat.messages import Message, check_messages
from ...errors import PagerError, UsageError
from .kvfile import KvFile, Writer, is_kind

VERSION = 2
KIND = "mep.conversation"


def save(path: Path, messages: list[Message], identity: Any, cache: dict[str, Any] | None) -> None:
    """For its owner alone to read. It replaces only an empty file or another conversation."""
    path = Path(os.path.realpath(path))
    if path.exists() and not (path.is_file() and (is_kind(path, KIND) or not path.stat().st_size)):
        raise UsageError(
            f"{path} exists and is not a saved conversation, so it was left alone. "
            "Choose another name."
        )
    record = {"version": VERSION, "messages": messages, "model": identity, "cache": cache}
    with replacing(path) as temporary, open(temporary, "wb", opener=_private) as file:
        Writer(KIND, record).write(file)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@dataclass
class Saved:
    """Its cache is read only when it is asked for."""

    file: KvFile
    messages: list[Message]

    @classmethod
    def open(cls, path: Path) -> "Saved":
        try:
            record = (file := KvFile.open(path, KIND)).record
            if record["version"] > VERSION:
                raise PagerError(f"{path} was saved by a newer mep. Upgrade to resume it.")
            return cls(file, check_messages(record["messages"]) if record["messages"] else [])
        except (Damaged, ValueError, KeyError, TypeError) as error:
            raise PagerError(f"{path} is damaged, or is not a saved conversation.") from error

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def version(self) -> int:
        return self.file.record["version"]

    @property
    def model(self) -> Any:
        return self.file.record.get("model")

    @property
    def length(self) -> int:
        return len((self.file.record["cache"] or {}).get("tokens", ()))

    def cache(self) -> dict[str, Any]:
        """Raises ShardError if the arrays are damaged."""
        return self.file.cache()
