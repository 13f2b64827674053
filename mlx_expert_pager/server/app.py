"""The routes, the queue, and a request's life from its body to its last byte."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from shard_tools import report

from ..api.session import Session
from ..api.stream import Stream
from ..errors import BudgetError, ContextError, PagerError, UsageError
from . import guard
from .anthropic import Messages, count_tokens
from .guard import Refusal
from .intake import Intake
from .metrics import Metrics
from .openai import ChatCompletion, Completion
from .protocol import Adapter

KEEP_ALIVE = 5.0
MAX_QUEUE = 32
ROUTES = "POST /v1/chat/completions, /v1/completions and /v1/messages, and GET /v1/models"


class Server:
    """An ASGI application. It owns the count of requests under way, and runs on the event loop."""

    def __init__(
        self,
        session: Session,
        local: bool = True,
        api_key: str | None = None,
        queue: int = MAX_QUEUE,
    ):
        self.session, self.local, self.api_key, self.queue = session, local, api_key, queue
        self.model, self.started = session.name, int(time.time())
        self.max_body = min(max(32 * session.context, 2**20), 8 * 2**20)
        self.metrics, self.active = Metrics(), 0
        self._stopping = False
        self._app = Starlette(
            routes=[
                Route("/v1/chat/completions", self._route(ChatCompletion), methods=["POST"]),
                Route("/v1/completions", self._route(Completion), methods=["POST"]),
                Route("/v1/messages", self._route(Messages), methods=["POST"]),
                Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/metrics", self._metrics),
            ],
            exception_handlers={
                **dict.fromkeys((HTTPException, Refusal, PagerError, ClientDisconnect), _failure),
                BudgetError: self._out_of_memory,
            },
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.responses[message["status"]] += 1
            await send(message)

        request, works = Request(scope), scope["method"] == "POST"
        try:
            guard.check(
                request.headers, self.local, None if scope["path"] == "/health" else self.api_key
            )
            if works and self.active > self.queue:
                raise Refusal(429, f"{self.queue} requests are waiting already. Try again shortly.")
        except Refusal as refusal:
            return await (await _failure(request, refusal))(scope, receive, counted)
        self.active += works
        request.state.intake = intake = Intake(self.session, self.max_body)
        try:
            await self._app(scope, receive, counted)
        finally:
            self.active -= works
            intake.close()

    def stop(self) -> None:
        """End every reply with an error, so that no client takes a cut one for complete."""
        self._stopping = True
        self.session.cancel()

    def _route(self, kind: type[Adapter]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            adapter = kind(await request.state.intake.body(request), self.model)
            stream = await asyncio.to_thread(adapter.start, self.session)
            if self._stopping:
                stream.cancel()
            return _Answer(adapter, stream, self.metrics, self._check_running)

        return endpoint

    def _check_running(self) -> None:
        if self._stopping:
            raise Refusal(
                503, "The server is shutting down. Send the request again once it is back."
            )

    async def _out_of_memory(self, request: Request, error: Exception) -> Response:
        if self.active > 1:
            refusal = Refusal(
                429, "Other requests hold the memory that this one needs. Try again shortly."
            )
        else:
            refusal = Refusal(413, f"This request needs more memory than the server has. {error}")
        return await _failure(request, refusal)

    async def _count_tokens(self, request: Request) -> Response:
        body = await request.state.intake.body(request)
        return JSONResponse(
            {"input_tokens": await asyncio.to_thread(count_tokens, self.session, body)}
        )

    async def _models(self, request: Request) -> Response:
        entry = {"id": self.model, "object": "model", "created": self.started, "owned_by": "mep"}
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started))
        entry |= {"type": "model", "display_name": self.model, "created_at": stamp}
        if (name := request.path_params.get("name")) is None:
            paging = {"has_more": False, "first_id": self.model, "last_id": self.model}
            return JSONResponse({"object": "list", "data": [entry], **paging})
        if name != self.model:
            raise Refusal(404, f"This server has only {self.model}.", "model_not_found")
        return JSONResponse(entry)

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        text = self.metrics.render(self.session.stats(), self.active)
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


class _Answer(Response):
    """Listens for the client's going away for as long as the reply takes, streamed or not."""

    def __init__(
        self, adapter: Adapter, stream: Stream, metrics: Metrics, check_running: Callable[[], None]
    ):
        self.adapter, self.stream, self.metrics = adapter, stream, metrics
        self._check_running = check_running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.stream.cancel()

        watcher = asyncio.create_task(watch())
        try:
            if self.adapter.streamed:
                with suppress(OSError):
                    await self._stream(send)
            else:
                await (await self._response())(scope, receive, send)
        finally:
            watcher.cancel()
            self.stream.cancel()
            self.metrics.count(self.stream.reply)

    async def _response(self) -> Response:
        try:
            async for _ in self.stream:
                pass
            if self.stream.result().finish_reason == "cancelled":
                self._check_running()
            return Response(
                json.dumps(self.adapter.response(self.stream.result())),
                media_type="application/json",
            )
        except Exception as error:
            refusal = _refusal(error)
            return JSONResponse(self.adapter.error(refusal), refusal.status)

    async def _stream(self, send: Send) -> None:
        async def write(events: Iterable[str], more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": "".join(events).encode(), "more_body": more}
            )

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(self.adapter.opening(self.stream.prompt_tokens))
        try:
            async for chunk in self.stream.chunks(KEEP_ALIVE):
                if chunk.reply and chunk.reply.finish_reason == "cancelled":
                    self._check_running()
                silent = not (chunk.text or chunk.reasoning or chunk.reply)
                await write([self.adapter.keep_alive] if silent else self.adapter.events(chunk))
        except Exception as error:
            await write([self.adapter.error_event(_refusal(error))])
        await write([], more=False)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}. The routes are {ROUTES}.")
    if isinstance(error, (UsageError, ClientDisconnect)):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return Refusal(400, str(error), code)
    report.log.error("A request failed: %s", error, exc_info=not isinstance(error, PagerError))
    return Refusal(500, str(error) if isinstance(error, PagerError) else "The server failed.")


async def _failure(request: Request, error: Exception) -> Response:
    refusal = _refusal(error)
    theirs = (
        request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    )
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    body = json.dumps((Messages if theirs else Completion).error(refusal))
    return Response(body, refusal.status, headers, "application/json")
