"""Running the application under uvicorn, from binding the port to closing the model."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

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
WORKERS = 8  # Threads that build prompts and read the disk for the event loop.
CLOSING_SECONDS = 30  # For saving the prompt cache and the profile, once told to stop.


def listen(host: str, port: int, has_key: bool) -> Listener:
    """Call it before loading a model, so that a port in use is reported at once."""
    if not is_loopback(host) and not has_key:
        raise UsageError(f"Anyone who can reach {host} could use this server. Add --api-key.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return Listener(socket.create_server((host, port), family=family))
    except OSError as error:
        raise UsageError(
            f"Can't listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from error


@contextmanager
def running(app: Server, listener: Listener) -> Iterator[Future[None]]:
    """Serves on a thread of its own, so signals stay with the caller. Leaving the block ends the
    replies and closes the model. The future ends before that only if the server fails."""
    stop, ended = Future[None](), Future[None]()

    def run() -> None:
        try:
            try:
                asyncio.run(_serve(app, listener, stop))
            finally:
                app.models.close()
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    with warning_once():
        threading.Thread(target=run, name="mep-server").start()
        try:
            yield ended
        finally:
            stop.set_result(None)
            _wait_or_exit(ended, app)
            ended.result()


async def _serve(app: Server, listener: Listener, stop: Future[None]) -> None:
    async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
        with listener.in_use(scope["client"]):
            await app(scope, receive, send)

    # All are started now, so that a server's threads don't grow with its load.
    workers, started = ThreadPoolExecutor(WORKERS, "mep-request"), threading.Barrier(WORKERS)
    for _ in range(WORKERS):
        workers.submit(started.wait)
    asyncio.get_running_loop().set_default_executor(workers)
    config = uvicorn.Config(
        tracked,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        proxy_headers=False,
        limit_concurrency=MAX_CONNECTIONS,
        # Longer than httpx's 5 s, or that client could send on a connection that is closing.
        timeout_keep_alive=int(connections.IDLE_SECONDS),
        timeout_graceful_shutdown=10,
    )
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    upkeep, stopped = asyncio.create_task(app.models.maintain()), asyncio.wrap_future(stop)
    while not (serving.done() or stopped.done()):
        listener.close_idle()
        await asyncio.wait([serving, stopped], timeout=1, return_when=asyncio.FIRST_COMPLETED)
    upkeep.cancel()
    app.stop()
    server.should_exit = True
    await serving


def _wait_or_exit(ended: Future[None], app: Server) -> None:
    """A thread that waits for a dead disk can't be stopped, so then the process exits."""
    deadline, trouble = time.monotonic() + CLOSING_SECONDS, None
    while not trouble and time.monotonic() < deadline:
        with suppress(KeyboardInterrupt):  # A second Ctrl-C must not cut the saving short.
            if wait([ended], timeout=1).done:
                return
            trouble = app.models.trouble()
    cause = trouble or f"The model has not closed in {CLOSING_SECONDS} s."
    report.warn(f"{cause} The server exits without waiting for it.")
    time.sleep(0.2)  # So that the warning is written.
    os._exit(1)
