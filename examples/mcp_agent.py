"""An agent whose tools come from an MCP server. Reads run freely, and every change waits for approval.

npm install --global @modelcontextprotocol/server-filesystem
perdure run --app examples/mcp_agent.py "Write an index of the notes here."
"""

import os

from perdure import Agent
from perdure.mcp import MCPServer

files = MCPServer(
    "files",
    command=["mcp-server-filesystem", "."],
    approval=True,
    # The server calls this idempotent, but a rerun could overwrite what a person has changed since.
    overrides={"write_file": {"effect": "unsafe"}},
)

librarian = Agent("librarian", model=os.environ.get("PERDURE_MODEL"), tools=[files])
