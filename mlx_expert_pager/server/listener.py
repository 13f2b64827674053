"""Running the application under uvicorn, from binding the port to the process's exit."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from starlette.types import Receive, Scope, Send

from shard_tools import report

from ..errors import UsageError
from . import connections
from .app import Server
from .connections import Listener
from .guard import is_loopback
from .journal import warning_once

MAX_CONNECTIONS = 192  # Of macOS's 256 open files.
CLOSING_SECONDS = 30  # For saving the prompt cache and the profile, once told to stop.


def listen(host: str, port: int, has_key: bool) -> Listener:
    """Before the model loads, so that a port in use costs no wait."""
    if not is_loopback(host) and not has_key:
        raise UsageError(f"Anyone who can reach {host} could use this server. Add --api-key.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return Listener(socket.create_server((host, port), family=family))
    except OSError as error:
        raise UsageError(
            f"Can't listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from error


class Runner(uvicorn.Server):
    """`run_until_stopped` ends at a signal, or when `should_exit` is set."""

    def __init__(self, app: Server, listener: Listener):
        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            with listener.in_use(scope["client"]):
                await app(scope, receive, send)

        self._app, self._listener, self._closed = app, listener, threading.Event()
        config = uvicorn.Config(
            tracked,
            loop="asyncio",  # uvloop would not call the listener's `accept`.
            ws="none",
            lifespan="off",
            log_level="error",
            proxy_headers=False,
            limit_concurrency=MAX_CONNECTIONS,
            # uvicorn's own 5 s is also httpx's, which could then send on a closing connection.
            timeout_keep_alive=int(connections.IDLE_SECONDS),
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)

    def run_until_stopped(self) -> None:
        """It closes the application's model before it returns."""
        try:
            with warning_once():
                self.run([self._listener])
        finally:
            try:
                self._app.models.close()
            finally:
                self._closed.set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """A closed terminal's too, unless it is ignored, as under nohup."""
        with super().capture_signals(), ExitStack() as stack:
            main = threading.current_thread() is threading.main_thread()
            if main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                before = signal.signal(signal.SIGHUP, self.handle_exit)
                stack.callback(signal.signal, signal.SIGHUP, before)
            yield

    async def main_loop(self) -> None:
        async def close_idle_connections() -> None:
            while True:
                await asyncio.sleep(1)
                self._listener.close_idle()

        chores = map(asyncio.create_task, (close_idle_connections(), self._app.models.maintain()))
        with ExitStack() as stack:
            for chore in chores:
                stack.callback(chore.cancel)
            await super().main_loop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.stop()
        threading.Thread(target=self._exit_if_stuck, name="mep-watchdog", daemon=True).start()
        await super().shutdown(sockets)

    def _exit_if_stuck(self) -> None:
        """A thread that waits for a dead disk can't be stopped, and closing would wait for it."""
        trouble = None
        for _ in range(CLOSING_SECONDS):
            if self._closed.wait(1):
                return
            if trouble := self._app.models.trouble():
                break
        cause = trouble or f"The model has not closed in {CLOSING_SECONDS} s."
        report.warn(f"{cause} The server exits without waiting for it.")
        time.sleep(0.2)  # For the log's thread.
        os._exit(1)
