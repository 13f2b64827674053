"""An MCP server's tools, through a client of the official SDK."""

import asyncio
from typing import Any

from ..chat.tools import Content, Described
from ..errors import ToolError, UsageError

NEEDS_EXTRA = 'MCP needs its SDK. Run `pip install "mcp>=2"`, or install mep with its mcp extra.'


async def mcp_tools(client: Any) -> list[Described]:
    """For `tools=`, with `achat` or `async for`. `client` is an open `mcp.ClientSession` or
    `mcp.Client`."""
    try:
        from mcp import Client, ClientSession, types
    except ImportError:
        raise UsageError(NEEDS_EXTRA) from None
    if not isinstance(client, (ClientSession, Client)):
        raise UsageError("mcp_tools needs an open mcp.ClientSession or mcp.Client.")
    session = client if isinstance(client, ClientSession) else client.session
    page = await session.list_tools()
    listed = list(page.tools)
    while page.next_cursor:
        more = types.PaginatedRequestParams(cursor=page.next_cursor)
        page = await session.list_tools(params=more)
        listed += page.tools
    return [_described(client, tool) for tool in listed]


def _described(client: Any, tool: Any) -> Described:
    from mcp import MCPError
    from mcp.types import INVALID_PARAMS

    home = asyncio.get_running_loop()

    async def call(**arguments: Any) -> Any:
        if asyncio.get_running_loop() is not home:
            raise UsageError(
                "An MCP server's tools run on the event loop that opened it. There, use "
                "`await achat(...)` or `async for`."
            )
        try:
            result = await client.call_tool(tool.name, arguments)
        except MCPError as error:
            if error.code == INVALID_PARAMS:
                raise ToolError(error.message) from error
            raise
        parts = [_part(block) for block in result.content]
        if result.is_error:
            raise ToolError("\n".join(part.get("text", "") for part in parts))
        return (
            Content(parts)
            if parts or result.structured_content is None
            else result.structured_content
        )

    return Described(tool.name, tool.description or "", tool.input_schema, call)


def _part(block: Any) -> dict[str, Any]:
    """One block of a result, as a part of a message."""
    if block.type == "image":
        return {"type": "image", "image": block.data}
    if block.type == "resource_link":
        return {"type": "text", "text": f"{block.name}: {block.uri}"}
    text = getattr(getattr(block, "resource", block), "text", None)
    return {"type": "file"} if text is None else {"type": "text", "text": text}
