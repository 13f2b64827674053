"""Starting a coding agent, and the server that it needs."""

import http.client
import json
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from shard_tools import report
from shard_tools.files import data_home, saving

from ..errors import PagerError, UsageError
from .clients import KEY, PATIENCE_MS, Settings, Target
from .display import display

HOST = "127.0.0.1"
# An agent's instructions and tools alone take 10,000 to 20,000 tokens.
CONTEXTS = (65536, 49152, 32768)


def running_target(address: str, api_key: str | None, model: str | None) -> Target | None:
    """The model that the mep server at this address has for the agent. None if none runs there."""

    def ask(path: str, body: Any = None, timeout: float = 10) -> Any:
        with closing(http.client.HTTPConnection(urlsplit(address).netloc, timeout=timeout)) as link:
            link.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            return json.loads(link.getresponse().read(2**22))

    def needs_key(answer: Any) -> bool:
        return answer.get("error", {}).get("code") == "invalid_api_key"

    headers: dict[str, str] = {}
    try:
        if needs_key(answer := ask("/v1/models")) and api_key:
            headers["Authorization"] = f"Bearer {api_key}"
            answer = ask("/v1/models")
        locked = needs_key(answer)
        entries = [] if locked else [entry for entry in answer["data"] if entry["mep"]]
        loaded = [each["name"] for each in ask("/api/ps")["models"]] if entries else []
    except TimeoutError:
        raise UsageError(
            f"Something listens at {address} and doesn't answer. If it is a server that is "
            "still loading, try again when it is ready. Otherwise choose another --port."
        ) from None
    except (OSError, http.client.HTTPException, ValueError, LookupError, AttributeError, TypeError):
        return None
    if locked:
        raise UsageError(f"The server at {address} needs its key. Set {KEY}, or give --api-key.")
    name = (entry := _entry_for(model, entries, loaded, address))["id"]
    if not entry["context_length"]:  # The budget settles it when the model is loaded.
        report.inform(f"The server is loading {name}.")
        if error := ask("/api/generate", {"model": name}, PATIENCE_MS / 1000).get("error"):
            raise PagerError(error)
        entry = ask(f"/v1/models/{quote(name)}")
    sees = "vision" in ask("/api/show", {"model": name})["capabilities"]
    return Target(address, name, entry["context_length"], sees, api_key)


def _entry_for(model: str | None, entries: list[Any], loaded: list[str], address: str) -> Any:
    """Without a name: the server's only model, or its loaded one, or else the last one used."""
    from ..settings import Settings, plain, same_source
    from . import default_model

    if not model and len({entry["mep"]["source"] for entry in entries}) == 1:
        return entries[0]
    last = default_model.last()
    if wanted := model or next(iter(loaded), None) or (last and last.model):
        source = Settings.read().model(wanted).source
        named = (e for e in entries if plain(wanted) in map(plain, (e["id"], *e["aliases"])))
        alike = (e for e in entries if same_source(e["mep"]["source"], source))
        if found := next(named, None) or next(alike, None):
            return found
    names = ", ".join(entry["id"] for entry in entries) or "no model"
    raise UsageError(
        f"The server at {address} runs {names}. Name one of its models as MODEL, or get another "
        "with `mep pull`, or stop the server."
    )


def url(port: int) -> str:
    return f"http://{HOST}:{port}"


def planned_target(model: str, options: dict[str, Any]) -> Target:
    """For a server that is yet to start, and so has no address. Unless `options` set a context,
    it gets the longest of the usual ones that the model and the budget allow."""
    from ..model.spec import ModelSpec
    from ..model.vision.tower import Tower
    from ..options import Options

    spec = ModelSpec(model, Options.of(**options))
    if not (context := options.get("context") or 0):
        longest = spec.ledger().plan.shape.max_context
        for context in (min(context, longest) for context in CONTEXTS):
            ledger = spec.ledger(Options.of(**options, context=context).tuned({}))
            if ledger.plan.fits:
                break
        ledger.require_fit()
    return Target("", spec.name, context, sees=Tower(spec).problem is None)


@contextmanager
def logging_to_file(port: int) -> Iterator[None]:
    """The client owns the terminal meanwhile, so the server's notes go to a file."""
    path = data_home() / f"launch-{port}.log"
    with ExitStack() as stack:
        log = stack.enter_context(Path(os.devnull).open("w"))
        with saving("The server's log"):
            path.parent.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context(path.open("w", encoding="utf-8"))
            report.inform(f"The server's log is {path}.")
        stack.enter_context(display().diverted(log))
        yield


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
