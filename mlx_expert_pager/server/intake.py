"""Reading a request's body, within the limits and within the budget."""

import asyncio
import json

from starlette.requests import Request

from ..api.session import Session
from ..chat.schemas import Json
from ..errors import UsageError
from .guard import Refusal

BODY_SECONDS = 30.0
# Each of JSON's brackets, commas and colons stands for an object. Parsing one was measured at 32
# bytes; the rest is an allowance for checking it and copying it for the template.
BYTES_PER_MARK = 200
BYTES_PER_BYTE = 10  # As bytes, then decoded and parsed at up to four bytes a character.


class Intake:
    """Owns one request's share of the budget, until `close`. It runs on the event loop."""

    def __init__(self, session: Session, max_body: int):
        self._session, self._max_body, self._held = session, max_body, 0

    async def body(self, request: Request) -> Json:
        too_large = Refusal(
            413, f"The body is over the limit of {self._max_body} bytes. Send less."
        )
        if int(request.headers.get("content-length", 0)) > self._max_body:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    if len(data) + len(piece) > self._max_body:
                        raise too_large
                    await self._admit(2 * len(piece))
                    data += piece
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive within {BODY_SECONDS:g} s.") from None
        marks = sum(map(data.count, b"{[,:"))
        await self._admit(BYTES_PER_MARK * marks + (BYTES_PER_BYTE - 2) * len(data))
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"The body must be a JSON object: {error}.") from None
        if not isinstance(body, dict):
            raise UsageError("The body must be a JSON object.")
        return body

    def close(self) -> None:
        held, self._held = self._held, 0
        self._session.release(held)

    async def _admit(self, nbytes: int) -> None:
        if not self._session.admit(nbytes, wait=False):
            granting = asyncio.ensure_future(asyncio.to_thread(self._session.admit, nbytes))
            try:
                await asyncio.shield(granting)
            except asyncio.CancelledError:  # The thread goes on, and what it gets must go back.
                granting.add_done_callback(
                    lambda done: self._session.release(0 if done.exception() else nbytes)
                )
                raise
        self._held += nbytes
