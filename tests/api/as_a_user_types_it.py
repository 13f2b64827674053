"""What a user's type checker sees. mypy checks this file, and nothing runs it."""

from dataclasses import dataclass
from typing import Any, assert_type

from pydantic import BaseModel

import mlx_expert_pager as mep


class Order(BaseModel):
    item: str


@dataclass
class Trip:
    days: int


def blocking(session: mep.Session) -> None:
    assert_type(session.chat("Hi", schema=Order, max_tokens=9).parsed, Order)
    assert_type(session.chat([{"role": "user", "content": "Hi"}], schema=Trip).parsed, Trip)
    assert_type(session.conversation().chat("Hi", schema=list[Trip]).parsed, list[Trip])
    assert_type(session.stream("Hi", schema=Order).result().parsed, Order)
    assert_type(session.chat("Hi", schema={"type": "object"}).parsed, Any)
    assert_type(session.score("a", "b").tokens, list[mep.TokenLogprob])
    for chunk in session.stream("Hi"):
        assert_type(chunk.tool_result, mep.ToolCall | None)


async def awaiting() -> None:
    async with mep.Session("model") as session:
        assert_type((await session.achat("Hi", schema=Order)).parsed, Order)
        assert_type((await session.stream("Hi", schema=Trip).aresult()).parsed, Trip)
        async for chunk in session.stream("Hi"):
            assert_type(chunk, mep.Chunk)
