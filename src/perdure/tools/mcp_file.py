"""Reads the `mcpServers` JSON file that MCP clients share."""

import json
import os
import re
from pathlib import Path

import msgspec

from perdure.core.errors import ConfigError
from perdure.tools.mcp import MCPServer


class _Entry(msgspec.Struct):
    command: str | None = None
    args: list[str | int | float] = []
    env: dict[str, str | int | float] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: str = ""
    disabled: bool = False


def load_servers(path: str | os.PathLike[str], *, approval: bool = False) -> list[MCPServer]:
    """Each server's tools get its name as a prefix. `${NAME}` and `${NAME:-default}` are read from the environment."""
    try:
        found = json.loads(Path(path).expanduser().read_bytes())
        if not isinstance(found, dict) or not isinstance(found.get("mcpServers"), dict):
            raise ValueError('it has no object named "mcpServers"')
        entries = {name: msgspec.convert(entry, _Entry) for name, entry in found["mcpServers"].items()}
        return [_server(name, entry, approval) for name, entry in entries.items() if not entry.disabled]
    except json.JSONDecodeError as error:
        raise ConfigError(f"The MCP file {path} is not JSON, which has no comments or last commas: {error}.") from error
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"The MCP file {path} cannot be used: {str(error).rstrip('.')}.") from error


def _server(name: str, entry: _Entry, approval: bool) -> MCPServer:
    if entry.type.lower() == "sse":
        raise ValueError(f"{name} has the transport SSE, which is not supported. Give its streamable HTTP address")
    return MCPServer(
        name,
        command=entry.command and [os.path.expanduser(_filled(word)) for word in (entry.command, *entry.args)],
        env={key: _filled(value) for key, value in entry.env.items()},
        cwd=entry.cwd and os.path.expanduser(_filled(entry.cwd)),
        url=entry.url and _filled(entry.url),
        headers={key: _filled(value) for key, value in entry.headers.items()},
        prefix=f"{name}_",
        approval=approval,
    )


def _filled(value: object) -> str:
    def variable(found: re.Match[str]) -> str:
        if (text := os.environ.get(found[1]) or found[2]) is None:
            raise ValueError(f"it needs the variable {found[1]}, which is not set")
        return text

    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", variable, str(value))
