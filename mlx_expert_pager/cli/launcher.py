"""Starting a coding agent, and the server that it needs."""

import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from shard_tools import report
from shard_tools.files import data_home, saving

from ..errors import UsageError
from .clients import KEY, Settings, Target
from .display import display

HOST = "127.0.0.1"
# An agent's instructions and tools alone take 10,000 to 20,000 tokens.
CONTEXTS = (65536, 49152, 32768)


def find_server(port: int, api_key: str | None) -> list[Target]:
    """The models of the mep server on this port: its own, then its adapters. None if none runs."""

    def ask(**headers: str) -> Any:
        with closing(http.client.HTTPConnection(HOST, port, timeout=10)) as connection:
            connection.request("GET", "/v1/models", headers=headers)
            return json.loads(connection.getresponse().read(2**20))

    def needs_key(answer: Any) -> bool:
        return answer.get("error", {}).get("code") == "invalid_api_key"

    try:
        if needs_key(answer := ask()) and api_key:
            answer = ask(Authorization=f"Bearer {api_key}")
        locked = needs_key(answer)
        ours = [model for model in answer.get("data", ()) if model["owned_by"] == "mep"]
        found = [Target(url(port), m["id"], m["context_length"], api_key) for m in ours]
    except TimeoutError:
        raise UsageError(
            f"Something listens on port {port} and doesn't answer. If it is a server that is "
            "still loading, try again when it is ready. Otherwise choose another --port."
        ) from None
    except (OSError, http.client.HTTPException, ValueError, LookupError, AttributeError, TypeError):
        return []
    if locked:
        raise UsageError(f"The server on port {port} needs its key. Set {KEY}, or give --api-key.")
    return found


def url(port: int) -> str:
    return f"http://{HOST}:{port}"


def agent_context(model: str, options: dict[str, Any]) -> tuple[str, int]:
    """The model's name, and the longest of the usual contexts that it and the budget allow."""
    from ..model.spec import ModelSpec
    from ..options import Options

    spec = ModelSpec(model, Options.of(**options))
    if "context" in options:
        return spec.name, options["context"]
    longest = spec.ledger().plan.shape.max_context
    for context in (min(context, longest) for context in CONTEXTS):
        ledger = spec.ledger(Options.of(**options, context=context).tuned({}))
        if ledger.plan.fits:
            break
    ledger.require_fit()
    return spec.name, context


@contextmanager
def in_background(app: Any, listening: socket.socket) -> Iterator[None]:
    """The client owns the terminal meanwhile, so the server's notes go to a file."""
    from ..server.listener import make_server

    server, path = make_server(app), data_home() / f"launch-{listening.getsockname()[1]}.log"
    thread = threading.Thread(target=server.run, args=([listening],), name="mep-server")
    with ExitStack() as stack:
        log = stack.enter_context(Path(os.devnull).open("w"))
        with saving("The server's log"):
            path.parent.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context(path.open("w", encoding="utf-8"))
            report.inform(f"The server's log is {path}.")
        stack.enter_context(display().diverted(log))
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def run_client(program: str, settings: Settings, arguments: tuple[str, ...]) -> int:
    """Returns its exit status, as a shell would give it."""
    environment = os.environ | settings.environment
    for name in ("NO_PROXY", "no_proxy"):  # A proxy can't reach this machine's loopback.
        known = environment.get(name) or os.environ.get(name.swapcase())
        environment[name] = f"{known},{HOST}" if known else HOST
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the client.
    try:
        client = subprocess.Popen([program, *settings.arguments, *arguments], env=environment)
        try:
            status = client.wait()
        finally:
            client.terminate()
            with suppress(subprocess.TimeoutExpired):
                client.wait(5)
    finally:
        signal.signal(signal.SIGINT, before)
    return status if status >= 0 else 128 - status


def as_shell(name: str, settings: Settings, arguments: tuple[str, ...], key: str | None) -> str:
    """One command to paste. It names the key's variable, and doesn't show the key."""
    lines = [
        f'{variable}="${KEY}"' if key and value == key else f"{variable}={shlex.quote(value)}"
        for variable, value in settings.environment.items()
    ]
    return " \\\n".join([*lines, shlex.join([name, *settings.arguments, *arguments])])
