"""Where state lives, and how files are written without leaving half of one behind."""

import fcntl
import json
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
import psutil
import xxhash

from .errors import Locked, NoSpace
from .report import size, warn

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
        if durable:
            _clear_leftovers(path.parent)
        yield temporary
        if durable:
            with temporary.open("rb") as written:
                _flush_to_disk(written.fileno())
        os.replace(temporary, path)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def _clear_leftovers(folder: Path) -> None:
    """The temporary files of processes that were killed while they wrote."""
    for path in folder.glob(f".*{PARTIAL}"):
        owner = re.search(r"\.(\d{1,9})-\d+$", path.stem)
        if owner and not psutil.pid_exists(int(owner[1])):
            with suppress(OSError):
                path.unlink()


def _flush_to_disk(fd: int) -> None:
    """On a Mac, `fsync` leaves the data in the drive's own cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # Network file systems refuse it.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


_unsaved: set[tuple[str, Path]] = set()


@contextmanager
def saving(what: str) -> Iterator[None]:
    """Around writes that mep can run without: a failure is said once, and the work goes on."""
    try:
        yield
    except (OSError, NoSpace) as error:
        if (what, data_home()) not in _unsaved:
            _unsaved.add((what, data_home()))
            cause = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) else error
            usual = "Make room, or set MEP_HOME to another folder."
            way_out = error.way_out if isinstance(error, Locked) else usual
            warn(f"{what} can't be saved ({cause}). {way_out}")


def scratch_folder() -> Path:
    """For temporary files: in the cache if they can be, since /tmp may be in memory."""
    with suppress(OSError):
        cache_home().mkdir(parents=True, exist_ok=True)
        if os.access(cache_home(), os.W_OK) and shutil.disk_usage(cache_home()).free > 10**8:
            return cache_home()
    return Path(tempfile.gettempdir())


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
        raise NoSpace(
            f"{folder} needs {size(needed)} of disk and {size(free)} is free. "
            "Free some space, or choose a folder on another disk."
        )
