"""Starting the server at login: a launchd agent on a Mac, and a systemd user unit on Linux."""

import os
import plistlib
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from shard_tools.files import data_home, replacing

from ..errors import PagerError

# A service doesn't see the shell's variables. These say where mep's files are, and who may call it.
_PATHS = (
    "MEP_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
)
_VALUES = ("MEP_API_KEY", "MEP_WIRE")
_COMMAND = (sys.executable, "-P", "-m", "mlx_expert_pager", "serve")
RESTART_SECONDS = 30


class Launchd:
    LABEL = "mep.server"

    def __init__(self) -> None:
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{self.LABEL}.plist"
        self.log = str(data_home().absolute() / "server.log")
        self._domain = f"gui/{os.getuid()}"

    def text(self, environment: dict[str, str]) -> str:
        agent = {
            "Label": self.LABEL,
            "ProgramArguments": list(_COMMAND),
            "EnvironmentVariables": environment,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": RESTART_SECONDS,
            "ProcessType": "Interactive",  # Otherwise launchd throttles its reads and its CPU.
            "StandardOutPath": self.log,
            "StandardErrorPath": self.log,
        }
        return plistlib.dumps(agent).decode()

    def start(self) -> None:
        data_home().mkdir(parents=True, exist_ok=True)
        Path(self.log).touch(0o600)
        self.stop()
        for _ in range(10):  # It is refused while an earlier server is still ending.
            with suppress(PagerError):
                return _call("launchctl", "bootstrap", self._domain, str(self.path))
            time.sleep(1)
        _call("launchctl", "bootstrap", self._domain, str(self.path))

    def stop(self) -> None:
        with suppress(PagerError):  # It was not running.
            _call("launchctl", "bootout", f"{self._domain}/{self.LABEL}")


class Systemd:
    UNIT = "mep.service"

    def __init__(self) -> None:
        config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        self.path = Path(config) / "systemd" / "user" / self.UNIT
        self.log = "shown by `journalctl --user -u mep`"

    def text(self, environment: dict[str, str]) -> str:
        lines = [
            "[Unit]",
            "Description=mep, the local model server",
            "",
            "[Service]",
            f"ExecStart={' '.join(map(_quoted, _COMMAND))}",
            *(f"Environment={_quoted(f'{name}={value}')}" for name, value in environment.items()),
            "Restart=on-failure",
            f"RestartSec={RESTART_SECONDS}",
            "",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "\n".join(lines) + "\n"

    def start(self) -> None:
        _call("systemctl", "--user", "daemon-reload")
        _call("systemctl", "--user", "enable", self.UNIT)
        _call("systemctl", "--user", "restart", self.UNIT)

    def stop(self) -> None:
        with suppress(PagerError):  # It was not running.
            _call("systemctl", "--user", "disable", "--now", self.UNIT)


def manager() -> Launchd | Systemd:
    return Launchd() if sys.platform == "darwin" else Systemd()


def environment() -> dict[str, str]:
    paths = {name: os.environ[name] for name in _PATHS if os.environ.get(name)}
    values = {name: os.environ[name] for name in _VALUES if os.environ.get(name)}
    return {name: os.path.abspath(os.path.expanduser(p)) for name, p in paths.items()} | values


def install(service: Launchd | Systemd) -> None:
    with replacing(service.path) as temporary:
        temporary.touch(0o600)  # It may hold the key.
        temporary.write_text(service.text(environment()), encoding="utf-8")
    try:
        service.start()
    except PagerError as error:
        raise PagerError(
            f"{service.path} is written, but the server could not be started. {error} Start it "
            "yourself with `mep serve`; `mep service remove` deletes the file."
        ) from None


def _quoted(word: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%"})
    return f'"{word.translate(escapes)}"'


def _call(*command: str) -> None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except FileNotFoundError:
        raise PagerError(f"This machine has no {command[0]}.") from None
    if done.returncode:
        raise PagerError(f"`{' '.join(command)}` said: {done.stderr.strip().rstrip('.')}.")
