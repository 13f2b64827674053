"""How mep's commands find this user's running server.

A server writes a record that only its user can read, and holds a lock on it while it lives. So a
record that is locked names a port that is really ours, and no prompt goes to a stranger's.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from shard_tools.files import data_home, read_state, replacing, saving


@dataclass(frozen=True)
class Running:
    url: str
    api_key: str  # Made for this run, and accepted beside any that the user gave.
    pid: int


def find_running() -> Running | None:
    """If several are running, the one that started last."""
    return next(iter(all_running()), None)


def all_running() -> list[Running]:
    found = []
    for path in _folder().glob("[0-9]*.json"):
        with suppress(OSError, KeyError):
            if _is_locked(path) and (state := read_state(path)):
                running = Running(state["url"], state["api_key"], state["pid"])
                found.append((path.stat().st_mtime, running))
    return [running for _, running in sorted(found, key=lambda pair: -pair[0])]


@contextmanager
def announced(host: str, port: int, api_key: str) -> Iterator[None]:
    """Enter it once the port is bound, and leave it before the port is closed."""
    reachable = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    running, path = Running(url(reachable, port), api_key, os.getpid()), _folder() / f"{port}.json"
    with ExitStack() as stack:
        with saving("The server's address"), replacing(path, durable=False) as temporary:
            stack.callback(os.close, fd := os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o600))
            fcntl.flock(fd, fcntl.LOCK_EX)
            os.write(fd, json.dumps({"version": 1, **asdict(running)}).encode())
            stack.callback(path.unlink, missing_ok=True)
        yield


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _folder() -> Path:
    return data_home() / "servers"


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
