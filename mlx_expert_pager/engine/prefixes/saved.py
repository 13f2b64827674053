"""A conversation on disk: one safetensors file of its KV cache, with the rest as metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from shard_tools.errors import ShardError
from shard_tools.files import checksum, replacing
from shard_tools.formats.arrays import as_bytes, filled, spec_of
from shard_tools.formats.tensorfile import MAX_HEADER, make_header, parse_header
from shard_tools.sources.local_files import read_fully

from ...chat.messages import Message, check_messages
from ...errors import PagerError, UsageError

VERSION = 2
_START = b'{"__metadata__":{"format":"mlx","mep.conversation":'  # Of every version's header.


def save(path: Path, messages: list[Message], identity: Any, cache: dict[str, Any] | None) -> None:
    path, arrays = Path(os.path.realpath(path)), list[mx.array]()
    _refuse_other_files(path)

    def pack(value: Any) -> Any:
        if isinstance(value, mx.array):
            arrays.append(value)
            return {"$array": str(len(arrays) - 1)}
        if isinstance(value, dict):
            return {key: pack(item) for key, item in value.items()}
        return [pack(item) for item in value] if isinstance(value, (list, tuple)) else value

    state = {"version": VERSION, "messages": messages, "model": identity, "cache": pack(cache)}
    # One array at a time: making each contiguous can copy it.
    state["checksums"] = [checksum([as_bytes(array + 0)]) for array in arrays]
    specs = [spec_of(str(i), array) for i, array in enumerate(arrays)]
    with replacing(path) as temporary, open(temporary, "wb", opener=_private) as file:
        file.write(make_header(specs, {"mep.conversation": json.dumps(state)}))
        for array in arrays:
            file.write(as_bytes(array + 0))


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _refuse_other_files(path: Path) -> None:
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(8 + len(_START))
        if not start or start[8:] == _START:
            return
    raise UsageError(
        f"{path} exists and is not a saved conversation, so it was left alone. Choose another name."
    )


@dataclass
class Saved:
    path: Path
    messages: list[Message]
    state: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Saved":
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                if file.read(len(_START)) != _START or not len(_START) < length <= MAX_HEADER:
                    raise ValueError
                header = json.loads(_START + file.read(length - len(_START)))
            state = json.loads(header["__metadata__"]["mep.conversation"])
            if state["version"] > VERSION:
                raise PagerError(f"{path} was saved by a newer mep. Upgrade to resume it.")
            return cls(path, check_messages(state["messages"]) if state["messages"] else [], state)
        except (ValueError, KeyError, TypeError) as error:
            raise PagerError(f"{path} is damaged, or is not a saved conversation.") from error

    @property
    def version(self) -> int:
        return self.state["version"]

    @property
    def model(self) -> Any:
        return self.state.get("model")

    @property
    def length(self) -> int:
        return len((self.state["cache"] or {}).get("tokens", ()))

    def cache(self) -> dict[str, Any]:
        """Raises ShardError if the arrays are damaged."""
        with self.path.open("rb", buffering=0) as file:

            def read(offset: int, length: int) -> bytes:
                file.seek(offset)
                return file.read(length)

            tensors = parse_header(str(self.path), self.path.stat().st_size, read)

            def load(name: str) -> mx.array:
                def fill(view: memoryview) -> None:
                    read_fully(file.fileno(), [view], tensors[name].offset, len(view))
                    if checksum([view]) != self.state["checksums"][int(name)]:
                        raise ShardError(f"{self.path} does not match its checksum.")

                return filled(tensors[name].spec, fill)

            def unpack(value: Any) -> Any:
                if isinstance(value, dict):
                    if "$array" in value:
                        return load(value["$array"])
                    return {key: unpack(item) for key, item in value.items()}
                return [unpack(item) for item in value] if isinstance(value, list) else value

            return unpack(self.state["cache"])
