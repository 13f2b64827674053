"""Listening."""

import socket

import uvicorn

from ..errors import UsageError
from .app import Server
from .guard import is_loopback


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


def make_server(app: Server) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_level="error", lifespan="off", timeout_graceful_shutdown=1, limit_concurrency=192
    )
    return uvicorn.Server(config)
