"""Where state lives, and how files are written without leaving half of one behind."""

import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
import xxhash

from .errors import ShardError
from .report import size

PARTIAL = ".mep-partial"
Buffer = bytes | bytearray | memoryview


def cache_home() -> Path:
    """What can be made or fetched again."""
    home = os.environ.get("MEP_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("mep")


def data_home() -> Path:
    """What was learned or chosen on this machine."""
    home = os.environ.get("MEP_HOME")
    return Path(home).expanduser() / "data" if home else platformdirs.user_data_path("mep")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary path that becomes `path` on success.

    Files that carry a checksum pass `durable=False`: a power cut is caught when they are read.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}{PARTIAL}")
    try:
        yield temporary
        if durable:
            with temporary.open("rb") as written:
                os.fsync(written.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    with replacing(path, durable) as temporary, temporary.open("wb") as file:
        yield file


def write_bytes(path: Path, data: Buffer) -> None:
    with atomic(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, separators=(",", ":")).encode())


def read_state(path: Path, version: int = 1) -> dict[str, Any] | None:
    """A JSON file that mep can do without: None if it is absent, damaged or of another version."""
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return state if isinstance(state, dict) and state.get("version") == version else None


def checksum(parts: Iterable[Buffer]) -> str:
    """XXH3-64, which keeps up with any SSD. It detects damage, not tampering."""
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def fingerprint(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def folder_size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.lstat(os.path.join(parent, name)).st_size
            except FileNotFoundError:
                continue  # Another process evicted it.
    return total


def require_disk(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise ShardError(
            f"{folder} needs {size(needed)} of disk and {size(free)} is free. "
            "Free some space, or choose a folder on another disk."
        )
