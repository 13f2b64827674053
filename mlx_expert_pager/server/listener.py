"""Listening."""

import asyncio
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..errors import UsageError
from .app import Server
from .guard import is_loopback

MAX_CONNECTIONS = 192  # Of macOS's 256 open files.
MAX_IDLE, IDLE_SECONDS = 48, 10.0  # Connections with no request under way; the oldest go first.


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Before the model loads, so that a port in use costs no wait."""
    if not is_loopback(host) and not api_key:
        raise UsageError(f"Anyone who can reach {host} could use this server. Add --api-key.")
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UsageError(
            f"Can't listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from error


class _Connection(H11Protocol):
    """uvicorn times a connection out only after a response, and only if it sends nothing."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since = self.loop.time()
        self._watch()
        if len(self.connections) > MAX_IDLE:
            idle = [c for c in self.connections if isinstance(c, _Connection) and c._is_idle()]
            if len(idle) > MAX_IDLE:
                min(idle, key=lambda connection: connection._idle_since).transport.close()

    def _is_idle(self) -> bool:
        return (
            self.cycle is None or self.cycle.response_complete
        ) and not self.transport.is_closing()

    def _watch(self) -> None:
        if not self._is_idle():
            self._idle_since = self.loop.time()
        elif self.loop.time() - self._idle_since >= IDLE_SECONDS:
            self.transport.close()
        if not self.transport.is_closing():
            self.loop.call_later(IDLE_SECONDS / 4, self._watch)

    def on_response_complete(self) -> None:
        self._idle_since = self.loop.time()
        super().on_response_complete()


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """A closed terminal's too, unless it is ignored, as under nohup."""
        with super().capture_signals(), ExitStack() as stack:
            main = threading.current_thread() is threading.main_thread()
            if main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                before = signal.signal(signal.SIGHUP, self.handle_exit)
                stack.callback(signal.signal, signal.SIGHUP, before)
            yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert isinstance(self.config.app, Server)
        self.config.app.wait_for_idleness()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        assert isinstance(self.config.app, Server)
        self.config.app.stop()
        await super().shutdown(sockets)


def make_server(app: Server) -> uvicorn.Server:
    limits: dict[str, Any] = {"timeout_graceful_shutdown": 10, "limit_concurrency": MAX_CONNECTIONS}
    # uvicorn's own 5 s is also httpx's, which could then send on a connection that is closing.
    limits["timeout_keep_alive"] = IDLE_SECONDS
    return _Uvicorn(
        uvicorn.Config(app, http=_Connection, log_level="error", lifespan="off", **limits)
    )
