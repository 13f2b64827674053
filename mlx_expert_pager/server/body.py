"""Reading a request's body, within the limits and within the budget."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from ..chat.prompt import PromptTooLong
from ..chat.schemas import Json
from ..errors import BudgetError, UsageError
from .refusals import Refusal

MAX_BYTES, MAX_SECONDS = 32 * 2**20, 30.0
# Each bracket, comma and colon in JSON becomes about one Python object. Parsing takes 32 bytes for
# each; the rest allows for checking it and copying it for the template.
BYTES_PER_MARK = 200
BYTES_PER_BYTE = 10  # The body, its text and its parsed strings, at up to 4 bytes a character.
BYTES_PER_TOKEN = 32  # Far more than text takes on average, with its JSON.
_PICTURE = re.compile(rb'base64|"images"')


async def read_body(
    request: Request, charge: Callable[[int], Awaitable[None]], context: int | None
) -> Json:
    """`charge` takes memory from the budget. `context` is the model's, if that is known."""
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    _check_length(declared)
    clock = asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(MAX_SECONDS) as deadline:
            async for piece in request.stream():
                _check_length(len(data) + len(piece))
                data += piece
                # Charging may wait for a model to load, so the client's clock stops meanwhile.
                left = (deadline.when() or 0) - clock()
                deadline.reschedule(None)
                await charge(2 * len(piece))
                deadline.reschedule(clock() + left)
        marks = sum(map(data.count, b"{[,:"))
        await charge(BYTES_PER_MARK * marks + (BYTES_PER_BYTE - 2) * len(data))
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {MAX_SECONDS:g} s.") from None
    except BudgetError:
        # More memory would not help such a prompt. At this error, agents shorten their history.
        tokens = max(declared, len(data)) // BYTES_PER_TOKEN
        if context and tokens > context and not _PICTURE.search(data):
            raise PromptTooLong(tokens, context, exact=False) from None
        raise
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The body must be a JSON object: {error}.") from None
    if not isinstance(body, dict):
        raise UsageError("The body must be a JSON object.")
    return body


def _check_length(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise Refusal(413, f"The body is over the limit of {MAX_BYTES // 2**20} MiB. Send less.")
