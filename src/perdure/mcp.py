"""Tools from MCP servers. They need the extra `mcp`."""

from perdure.tools.mcp import MCPServer
from perdure.tools.mcp_file import load_servers

__all__ = ["MCPServer", "load_servers"]
