"""An MCP server whose tools change and give more than text. It speaks stdio or, given a port, streamable HTTP."""

import os
import sys

from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("shop", instructions="Log in before you order.")


def order() -> str:
    return "ordered"


@server.tool()
async def log_in(ctx: Context) -> str:
    server.add_tool(order)
    await ctx.notify_tools_changed()
    return "logged in"


@server.tool()
def photo() -> Image:
    return Image(data=b"pixels", format="png")


@server.tool()
def sizes() -> list[int]:
    return [38, 40]


@server.tool()
def where(variable: str) -> str:
    return f"{os.environ.get(variable)} in {os.getcwd()}"


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
