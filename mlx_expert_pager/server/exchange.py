"""One request for a reply, from its body to its last byte."""

import asyncio
import json
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..chat.replies import Chunk
from ..chat.schemas import Json
from .apis.handler import ApiHandler, Caller
from .body import read_body
from .journal import Entry
from .models import Models
from .refusals import Refusal, refusal_for

KEEP_ALIVE = 5.0
SEND_SECONDS = 60.0  # A client that stops reading must not keep its model loaded for ever.
SCORE_BYTES = 1000  # For a scored token or an alternative: its object, its JSON, and that as text.


class Exchange(Response):
    """Owns the request's share of the budget, its hold on a model, and its place in `under_way`.
    It runs on the event loop."""

    def __init__(
        self, kind: type[ApiHandler], caller: Caller, models: Models, under_way: set["Exchange"]
    ):
        self._kind, self._caller, self._models, self._under_way = kind, caller, models, under_way
        self._handler: ApiHandler | None = None
        self._held, self._deadline = AsyncExitStack(), asyncio.timeout(None)
        self._interruption: Exception | None = None
        self._has_model = self._streaming = self._ending = False

    def interrupt(self, error: Exception) -> None:
        """Answer with this error now, whatever the request is waiting for."""
        if not (self._interruption or self._ending):
            self._interruption = error
            self._deadline.reschedule(0)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, request = send, Request(scope, receive)
        entry: Entry = request.state.entry
        self._under_way.add(self)
        try:
            async with self._held, self._deadline:
                answer = await self._answer(request, entry)
                last = "" if answer is None else json_response(answer)
        except Exception as error:
            alone = len(self._under_way) == 1
            entry.refusal = refusal_for(self._interruption or error, alone)
            last = self._refuse(entry.refusal)
        finally:
            self._ending, self._handler = True, None
            self._under_way.discard(self)
        if isinstance(last, Response):
            await last(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await self._write([last], more=False)

    async def _answer(self, request: Request, entry: Entry) -> Json | None:
        """The response's JSON, or None if the reply was streamed."""
        body = await read_body(request, self._charge, self._models.context)
        handler = self._handler = self._kind(body, self._caller)
        self._held.callback(asyncio.create_task(self._watch(request.receive, handler)).cancel)
        model, adapter = await self._models.find(handler.body.model)
        handler.choose(model, adapter)
        if handler.unloads:
            await self._models.unload(model)
            return handler.response()
        loaded = await self._held.enter_async_context(self._models.using(model, handler.keep))
        self._has_model, entry.replies = True, handler.replies
        self._held.callback(handler.cancel)
        await asyncio.to_thread(handler.start, loaded.session)
        if handler.streamed:
            await self._write(handler.opening(handler.streams[0].prompt_tokens))
        await self._relay(handler)
        return None if handler.streamed else handler.response()

    async def _relay(self, handler: ApiHandler) -> None:
        """Several replies are made together, and sent one after another."""
        written = time.monotonic()
        for stream in handler.streams:
            async for chunk in stream.chunks(KEEP_ALIVE):
                handler.take(chunk)
                if scores := handler.new_scores:
                    await self._charge(SCORE_BYTES * sum(1 + len(score.top) for score in scores))
                if chunk.reply:
                    await asyncio.to_thread(handler.finish, chunk.reply)
                if not handler.streamed:
                    continue
                silent = chunk == Chunk()
                events = [] if silent else list(handler.events(chunk))
                # Hidden reasoning makes no events, so it needs keep-alives too.
                if events or silent or time.monotonic() - written > KEEP_ALIVE:
                    await self._write(events or [handler.keep_alive()])
                    written = time.monotonic()

    async def _charge(self, nbytes: int) -> None:
        self._held.callback(await self._models.charge(nbytes))

    async def _watch(self, receive: Receive, handler: ApiHandler) -> None:
        """A client that goes away cancels its replies, or gives up its wait for a model."""
        while (await receive())["type"] != "http.disconnect":
            pass
        if self._has_model:
            handler.cancel()
        else:
            self.interrupt(ClientDisconnect())

    def _refuse(self, refusal: Refusal) -> Response | str:
        """A whole response, or the last events of a stream."""
        if (handler := self._handler) and self._streaming:
            return handler.error_event(refusal)
        if handler and handler.streams_refusal(refusal):
            return "".join(handler.opening(0)) + handler.error_event(refusal)
        return refused(self._kind, refusal)

    async def _write(self, events: Iterable[str], more: bool = True) -> None:
        data = "".join(events).encode()
        try:
            async with asyncio.timeout(SEND_SECONDS):
                if not self._streaming:
                    self._streaming, kind = True, self._kind.stream_type.encode()
                    headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
                    await self._send(
                        {"type": "http.response.start", "status": 200, "headers": headers}
                    )
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except OSError:  # TimeoutError is one.
            raise ClientDisconnect from None


def json_response(body: Json, status: int = 200) -> Response:
    """Unlike Starlette's, it can write the lone surrogates that a request may have brought."""
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(body), status, headers, "application/json")


def refused(api: type[ApiHandler], refusal: Refusal) -> Response:
    return json_response(api.error(refusal), refusal.status)
