"""A small MCP server, over stdio or, given a port, over streamable HTTP."""

import os
import sys
import time

from mcp.server.mcpserver import MCPServer

server = MCPServer("bank")


@server.tool(name="bank.charge")
def charge(then: str = "answer") -> str:
    with open("ledger", "a") as ledger:
        ledger.write(f"{os.getpid()}\n")
    if then == "die":
        os._exit(1)
    if then == "fail":
        raise ValueError("declined")
    if then == "hang":
        time.sleep(120)
    return f"charged with {os.environ.get('OPENAI_API_KEY')}"


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    print("A banner, which is no JSON", flush=True)
    server.run()
