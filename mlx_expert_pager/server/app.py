"""The routes, and what every request passes on its way to one."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from ..chat.schemas import Json
from ..errors import PagerError
from .apis import listings
from .apis.anthropic import Messages, MessagesCount
from .apis.completions import Completion
from .apis.handler import ApiHandler, Caller
from .apis.ollama import OllamaChat, OllamaGenerate
from .apis.openai import ChatCompletion
from .apis.responses import Responses, ResponsesCount, not_kept
from .apis.store import ResponseStore
from .body import read_body
from .exchange import Exchange, json_response, refused
from .guard import Access
from .journal import Entry
from .metrics import Metrics
from .models import Models
from .refusals import Refusal, refusal_for

MAX_QUEUE = 32
CACHE_HEADER = "x-mep-prompt-cache"  # "on" keeps a request's prompt on disk despite `store: false`.
HANDLERS: dict[str, type[ApiHandler]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/responses/input_tokens": ResponsesCount,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": MessagesCount,
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
}
NOT_OFFERED = {
    **dict.fromkeys(
        ["/v1/embeddings", "/api/embed", "/api/embeddings"],
        "mep makes no embeddings. An embedding model is small and needs no paging, so run one "
        "beside mep: with Ollama, with `llama-server --embeddings` or with sentence-transformers.",
    ),
    **dict.fromkeys(
        ["/api/push", "/api/create", "/api/copy", "/api/delete"],
        "A request can't change a model. Use `mep shard`, `mep rm` or config.toml.",
    ),
}
_STOPPING = "The server is shutting down. Send the request again once it is back."


class Server:
    """An ASGI application. It owns the requests under way, and runs on the event loop.

    Up to `queue` requests may wait, besides those that are running.
    """

    def __init__(self, models: Models, access: Access | None = None, queue: int = MAX_QUEUE):
        self.models, self.access, self.queue = models, access or Access(), queue
        self.metrics, self._store = Metrics(), ResponseStore(models.hold)
        self._under_way: set[Exchange] = set()
        self._stopping = False
        routes = [
            *(Route(p, partial(self._answer, h), methods=["POST"]) for p, h in HANDLERS.items()),
            *(Route(path, _not_offered, methods=["POST", "DELETE"]) for path in NOT_OFFERED),
            Route("/v1/responses/{id}", self._stored_response, methods=["GET", "DELETE"]),
            Route("/v1/models", self._listing(listings.openai)),
            Route("/v1/models/{name:path}", self._listing(listings.openai)),
            Route("/api/tags", self._listing(listings.tags)),
            Route("/api/ps", self._listing(listings.running)),
            Route("/api/version", self._listing(listings.version)),
            Route("/api/show", self._show, methods=["POST"]),
            Route("/api/pull", self._pull, methods=["POST"]),
            Route("/", self._health),  # Ollama's apps look here to see whether a server runs.
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        errors = (HTTPException, Refusal, PagerError, OSError, ClientDisconnect)
        self._routes = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _failure))
        self._with_cors = CORSMiddleware(
            self._guarded,
            allow_origin_regex=".*",  # Only the origins that `access` shares with get here.
            allow_methods=["GET", "HEAD", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )

    @property
    def active(self) -> int:
        return len(self._under_way)

    def stop(self) -> None:
        """End every reply with an error, so that no client takes a cut one for complete."""
        self._stopping = True
        for exchange in self._under_way:
            exchange.interrupt(Refusal(503, _STOPPING))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noted(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                self.metrics.responses[entry.status] += 1
            await send(message)

        request = Request(scope)
        request.state.entry = entry = Entry(scope["method"], scope["path"])
        shared = self.access.shares_with(request.headers.get("origin", ""))
        try:
            await (self._with_cors if shared else self._guarded)(scope, receive, noted)
        finally:
            self.metrics.count(entry.replies)
            entry.write()

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            self.access.check_site(request.headers)
            if scope["path"] != "/health":
                request.state.key = self.access.key_of(request.headers)
            if self._stopping:
                raise Refusal(503, _STOPPING)
        except Refusal as refusal:
            return await (await _failure(request, refusal))(scope, receive, send)
        await self._routes(scope, receive, send)

    async def _answer(self, kind: type[ApiHandler], request: Request) -> Response:
        if self.active >= self.models.parallel + self.queue:
            raise Refusal(429, f"{self.queue} requests are waiting already. Try again shortly.")
        caches = request.headers.get(CACHE_HEADER, "").lower() == "on"
        caller = Caller(key := request.state.key, key == self.access.own_key, caches, self._store)
        return Exchange(kind, caller, self.models, self._under_way)

    def _listing(self, make: Callable[..., Json]) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            return json_response(await asyncio.to_thread(make, self.models, **request.path_params))

        return endpoint

    async def _show(self, request: Request) -> Response:
        model, _ = await self.models.find(await self._model_named_in(request))
        return json_response(await asyncio.to_thread(listings.show, self.models, model))

    async def _pull(self, request: Request) -> Response:
        name = await self._model_named_in(request)
        return json_response(await asyncio.to_thread(listings.pull, self.models, name))

    async def _model_named_in(self, request: Request) -> str:
        async def charge(nbytes: int) -> None:
            held.callback(await self.models.charge(nbytes))

        with ExitStack() as held:
            body = await read_body(request, charge, None)
            return str(body.get("model") or body.get("name") or "")[:1000]

    async def _stored_response(self, request: Request) -> Response:
        id, store = request.path_params["id"], self._store

        def answer() -> Json | None:
            if request.method == "DELETE":
                deleted = store.delete(request.state.key, id)
                return {"id": id, "object": "response", "deleted": True} if deleted else None
            with store.opened(request.state.key, id) as entry:
                return entry and entry["response"]

        if not (found := await asyncio.to_thread(answer)):
            raise not_kept(id, 404)
        return json_response(found)

    async def _health(self, request: Request) -> Response:
        if trouble := self.models.trouble():
            raise Refusal(503, trouble)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        text = self.metrics.render(self.models.stats(), self.active)
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


async def _not_offered(request: Request) -> Response:
    raise Refusal(400, NOT_OFFERED[request.scope["path"]])


async def _failure(request: Request, error: Exception) -> Response:
    """The error in the format of the API that was called."""
    if isinstance(error, HTTPException):
        routes = f"POST {', '.join(HANDLERS)}, and GET /v1/models and /api/tags"
        error = Refusal(error.status_code, f"{error.detail}. The routes are {routes}.")
    request.state.entry.refusal = refusal = refusal_for(error)
    path = request.scope["path"]
    if path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        return refused(Messages, refusal)
    return refused(OllamaChat if path.startswith("/api/") else Completion, refusal)
