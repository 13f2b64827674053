"""The routes, the queue, and a request's life from its body to its last byte."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shard_tools import report

from ..api.session import Session
from ..api.stream import Stream
from ..chat.replies import Chunk, Reply
from ..chat.schemas import Json
from ..errors import BudgetError, ContextError, PagerError, UsageError
from ..model.ranks.ring import join
from . import guard
from .apis.anthropic import Messages, MessagesCount
from .apis.openai import ChatCompletion, Completion
from .apis.protocol import Adapter, Site
from .apis.responses import Responses, not_kept
from .apis.store import ResponseStore
from .guard import Allowed, Refusal
from .intake import Intake
from .journal import Entry
from .metrics import Metrics

KEEP_ALIVE = 5.0
MAX_QUEUE = 32
ROUTES = (
    "POST /v1/chat/completions, /v1/responses, /v1/completions and /v1/messages, and GET /v1/models"
)
Endpoint = Callable[[Request], Awaitable[Response]]


class Server:
    """An ASGI application. It owns the count of requests under way, and runs on the event loop.

    `defaults` are request options. After `idle` seconds with no request the session rests.
    """

    def __init__(
        self,
        session: Session,
        local: bool = True,
        api_key: str | None = None,
        queue: int = MAX_QUEUE,
        defaults: Json | None = None,
        allowed: Allowed | None = None,
        idle: float = 0,
    ):
        if session.name in session.adapters:
            raise UsageError(f"An adapter has the model's own name, {session.name}. Rename it.")
        self.session, self.local, self.api_key, self.queue = session, local, api_key, queue
        self.allowed, self.idle, self.started = allowed or Allowed(), idle, int(time.time())
        self.max_body = min(max(32 * session.context, 2**20), 8 * 2**20)
        self.metrics, self.active = Metrics(), 0
        self._parallel = session.runtime.plan.options.parallel or 1
        # Where neither the request nor the model names a temperature, these APIs' own holds.
        sampling = {"temperature": 1.0} | session.prompts.model_sampling
        sampling = {} if session.sampling == "greedy" else sampling
        self._site = Site(session, sampling | (defaults or {}), ResponseStore(session))
        self._stopping = False
        self._resting: asyncio.Task[None] | None = None
        posts = {
            "/v1/chat/completions": self._answering(ChatCompletion),
            "/v1/completions": self._answering(Completion),
            "/v1/responses": self._answering(Responses),
            "/v1/responses/input_tokens": self._counting(Responses, object="response.input_tokens"),
            "/v1/messages": self._answering(Messages),
            "/v1/messages/count_tokens": self._counting(MessagesCount),
        }
        self._app = Starlette(
            routes=[
                *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
                Route("/v1/responses/{id}", self._stored_response, methods=["GET", "DELETE"]),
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
        self._outermost: ASGIApp = self._guarded
        if self.allowed.origins:
            self._outermost = CORSMiddleware(
                self._guarded,
                allow_origins=sorted(self.allowed.origins),
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                self.metrics.responses[entry.status] += 1
            await send(message)

        Request(scope).state.entry = entry = Entry(scope["method"], scope["path"])
        try:
            await self._outermost(scope, receive, counted)
        finally:
            entry.write()

    def wait_for_idleness(self) -> None:
        """Starts the idle time anew."""
        if self._resting:
            self._resting.cancel()
        if self.idle and not self.active:
            self._resting = asyncio.create_task(self._rest())

    def stop(self) -> None:
        """End every reply with an error, so that no client takes a cut one for complete."""
        self._stopping = True
        self.session.cancel()

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, works = Request(scope), scope["method"] == "POST"
        try:
            key = None if scope["path"] == "/health" else self.api_key
            guard.check(request.headers, self.local, key, self.allowed)
            if works and self.active >= self._parallel + self.queue:
                raise Refusal(429, f"{self.queue} requests are waiting already. Try again shortly.")
        except Refusal as refusal:
            return await (await _failure(request, refusal))(scope, receive, send)
        self.active += works
        request.state.intake = intake = Intake(self.session, self.max_body)
        try:
            await self._app(scope, receive, send)
        finally:
            self.active -= works
            intake.close()
            if works:
                self.wait_for_idleness()

    async def _rest(self) -> None:
        await asyncio.sleep(self.idle)
        if not (self.active or self._stopping):
            await asyncio.to_thread(self.session.rest)
            report.inform(f"Idle for {self.idle:g} s, so the slots' memory is given back.")

    def _answering(self, kind: type[Adapter]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            adapter = kind(await request.state.intake.body(request), self._site)
            try:
                stream = await asyncio.to_thread(adapter.start)
            except ContextError as error:
                if not adapter.streams_refusal(refusal := _refusal(error)):
                    raise
                request.state.entry.refusal = refusal
                events = [*adapter.opening(0), adapter.error_event(refusal)]
                return Response("".join(events), media_type="text/event-stream")
            if self._stopping:
                stream.cancel()
            entry = request.state.entry
            return _Answer(adapter, stream, entry, self.metrics, self._check_running, self._refusal)

        return endpoint

    def _counting(self, kind: type[Adapter], **more: str) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            adapter = kind(await request.state.intake.body(request), self._site)
            count = await asyncio.to_thread(adapter.count_tokens)
            return JSONResponse({**more, "input_tokens": count})

        return endpoint

    def _check_running(self) -> None:
        if self._stopping:
            raise Refusal(
                503, "The server is shutting down. Send the request again once it is back."
            )

    def _refusal(self, error: Exception) -> Refusal:
        """Of a request that is under way."""
        # One that names no budget is the machine's own shortage, which no request is to blame for.
        if not (isinstance(error, BudgetError) and error.min_budget_bytes):
            return _refusal(error)
        if self.active > 1:
            return Refusal(
                429, "Other requests hold the memory that this one needs. Try again shortly."
            )
        return Refusal(413, f"This request needs more memory than the server has. {error}")

    async def _out_of_memory(self, request: Request, error: Exception) -> Response:
        return await _failure(request, self._refusal(error))

    async def _stored_response(self, request: Request) -> Response:
        id, store = request.path_params["id"], self._site.store

        def answer() -> Json | None:
            if request.method == "DELETE":
                return (
                    {"id": id, "object": "response", "deleted": True} if store.delete(id) else None
                )
            with store.opened(id) as entry:
                return entry and entry["response"]

        if not (found := await asyncio.to_thread(answer)):
            raise not_kept(id, 404)
        return Response(json.dumps(found), media_type="application/json")

    async def _models(self, request: Request) -> Response:
        names = [self.session.name, *self.session.adapters]
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started))
        common = {"object": "model", "created": self.started, "owned_by": "mep"}
        common |= {"type": "model", "created_at": stamp}
        # Clients know it by OpenRouter's name, by vLLM's or by Anthropic's.
        lengths = ("context_length", "max_model_len", "max_input_tokens")
        common |= dict.fromkeys(lengths, self.session.context)
        entries = {name: {"id": name, "display_name": name, **common} for name in names}
        if (name := request.path_params.get("name")) is None:
            paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
            return JSONResponse({"object": "list", "data": list(entries.values()), **paging})
        if name not in entries:
            raise Refusal(404, f"This server has only {', '.join(names)}.", "model_not_found")
        return JSONResponse(entries[name])

    async def _health(self, request: Request) -> Response:
        if self.session.runtime.plan.options.distributed and (lost := join().reason):
            raise Refusal(503, lost)
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        text = self.metrics.render(self.session.stats(), self.active)
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


class _Answer(Response):
    """Listens for the client's going away for as long as the reply takes, streamed or not."""

    def __init__(
        self,
        adapter: Adapter,
        stream: Stream,
        entry: Entry,
        metrics: Metrics,
        check_running: Callable[[], None],
        refusal: Callable[[Exception], Refusal],
    ):
        self.adapter, self.stream, self.entry, self.metrics = adapter, stream, entry, metrics
        self._check_running, self._refusal = check_running, refusal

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
            self.entry.reply = self.stream.reply

    async def _finish(self, reply: Reply) -> None:
        if reply.finish_reason == "cancelled":
            self._check_running()
        await asyncio.to_thread(self.adapter.finish, reply)

    async def _response(self) -> Response:
        try:
            async for _ in self.stream:
                pass
            await self._finish(reply := self.stream.result())
            body = self.adapter.response(reply)
        except Exception as error:
            self.entry.refusal = refusal = self._refusal(error)
            return _refused(refusal, self.adapter.error(refusal))
        return Response(json.dumps(body), media_type="application/json")

    async def _stream(self, send: Send) -> None:
        async def write(events: Iterable[str], more: bool = True) -> None:
            await send(
                {"type": "http.response.body", "body": "".join(events).encode(), "more_body": more}
            )

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(self.adapter.opening(self.stream.prompt_tokens))
        written = time.monotonic()
        try:
            async for chunk in self.stream.chunks(KEEP_ALIVE):
                if chunk.reply:
                    await self._finish(chunk.reply)
                silent = chunk == Chunk()
                events = [] if silent else list(self.adapter.events(chunk))
                # Reasoning that isn't shown is silence too.
                if events or silent or time.monotonic() - written > KEEP_ALIVE:
                    await write(events or [self.adapter.keep_alive])
                    written = time.monotonic()
        except Exception as error:
            self.entry.refusal = refusal = self._refusal(error)
            await write([self.adapter.error_event(refusal)])
        await write([], more=False)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}. The routes are {ROUTES}.")
    if isinstance(error, (UsageError, ClientDisconnect)):
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return Refusal(400, str(error), code, error)
    report.log.error("A request failed: %s", error, exc_info=not isinstance(error, PagerError))
    return Refusal(500, str(error) if isinstance(error, PagerError) else "The server failed.")


async def _failure(request: Request, error: Exception) -> Response:
    request.state.entry.refusal = refusal = _refusal(error)
    path = request.scope["path"]
    api: type[Adapter] = Responses if path.startswith("/v1/responses") else Completion
    if path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        api = Messages
    return _refused(refusal, api.error(refusal))


def _refused(refusal: Refusal, body: Json) -> Response:
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    return Response(json.dumps(body), refusal.status, headers, "application/json")
