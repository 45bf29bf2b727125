"""Offers an MCP server's tools as Perdure tools. Each process keeps one connection, and reopens it if it is lost."""

import asyncio
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure.core import secrets
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError, TaskFailed, missing_extra
from perdure.process.output import Output
from perdure.process.waiting import outlast
from perdure.tools.context import ToolContext
from perdure.tools.failures import ToolError, describe
from perdure.tools.tool import MAX_NAME, Options, Tool

if TYPE_CHECKING:
    import mcp_types
    from mcp import Client

CONNECT_S = 120  # npx may have to fetch the server first
MAX_TOOLS = 1000
LATE_RESULT_TIMEOUTS = 10  # the result of a call that timed out is still awaited for this many times its timeout
# JSON-RPC's codes for a request that was not carried out. The SDK also uses two others for an unreadable answer.
_REFUSALS = (-32601, -32602)


class _Connection(NamedTuple):
    holder: asyncio.Task[None]  # runs `_hold`
    ready: "asyncio.Future[Client]"
    closing: asyncio.Event


class MCPServer:
    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        prefix: str = "",
        approval: bool = False,
        timeout: Duration = 60,
        overrides: Mapping[str, Options] | None = None,
    ) -> None:
        """Give either a `command`, for stdio, or a `url`, for streamable HTTP.

        `approval` holds for every tool that is not a read. `overrides` maps a tool's name on the server to options
        of `tool`, such as {"move_file": {"effect": "unsafe", "approval": True}}.
        """
        if find_spec("mcp") is None:
            raise missing_extra("An MCP server", "mcp", "mcp")
        if bool(command) == bool(url) or isinstance(command, str):
            raise ConfigError(f'MCP server {name} needs either a url, or a command as a list, such as ["npx", "..."].')
        self.name = name
        self._command, self._env, self._cwd = command, dict(env or {}), cwd
        self._url, self._headers = url, dict(headers or {})
        self._only, self._prefix, self._approval = only, prefix, approval
        self._timeout = seconds(timeout, f"The timeout of MCP server {name}")
        self._overrides = dict(overrides or {})
        self._tools: list[Tool] | None = None
        self._connection: _Connection | None = None
        secrets.remember_environment(self._env)
        for header, value in self._headers.items():
            if re.search("auth|key|token|secret|cookie", header, re.IGNORECASE):
                secrets.remember(value.strip().rpartition(" ")[2])

    async def tools(self, hold_fds: Sequence[int] = ()) -> Sequence[Tool]:
        if self._tools is None:
            try:
                listed = await self._listed(await self._client(hold_fds))
            except Exception as error:
                raise TaskFailed("runtime_error", describe(error)) from error
            if unknown := {*self._overrides, *(self._only or ())} - listed.keys():  # a typo must not waive an approval
                raise ConfigError(f"MCP server {self.name} has no tool {min(unknown)}. It has: {', '.join(listed)}.")
            self._tools = [self._as_tool(it) for name, it in listed.items() if self._only is None or name in self._only]
        return self._tools

    async def aclose(self) -> None:
        connection, self._connection, self._tools = self._connection, None, None
        if connection is not None:
            holder, ready, closing = connection
            closing.set() if ready.done() else holder.cancel()
            await outlast(holder)

    async def _listed(self, client: "Client") -> dict[str, "mcp_types.Tool"]:
        listed: dict[str, mcp_types.Tool] = {}
        cursor = None
        for _ in range(MAX_TOOLS):
            page = await client.list_tools(cursor=cursor)
            listed |= {each.name: each for each in page.tools}
            if not (cursor := page.next_cursor) and len(listed) <= MAX_TOOLS:
                return listed
        raise ToolError(f"MCP server {self.name} lists more than {MAX_TOOLS} tools.")

    def _as_tool(self, listed: "mcp_types.Tool") -> Tool:
        hints, given = listed.annotations, self._overrides.get(listed.name, {})
        hinted = hints and ("read" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else None)
        effect = given.get("effect", hinted or "unsafe")
        options: Options = {"effect": effect, "approval": self._approval and effect != "read", "timeout": self._timeout}
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self._prefix + listed.name)[:MAX_NAME]
        call: Callable[..., Any] = partial(self._call, listed.name, lambda: made.timeout * LATE_RESULT_TIMEOUTS)
        # Nothing tells a client that a server has stopped a call, so one that may act is waited for.
        made: Tool = Tool.from_schema(
            name, listed.description or "", listed.input_schema, call, stoppable=effect == "read", **options | given
        )
        return made

    async def _call(self, name: str, limit_s: Callable[[], float], arguments: dict[str, Any], ctx: ToolContext) -> str:
        from mcp.shared.exceptions import MCPError, SessionNotFoundError

        client = await self._client(ctx._hold_fds)
        connection = self._connection
        try:
            try:
                result = await client.call_tool(name, arguments, read_timeout_seconds=limit_s())
            except SessionNotFoundError:  # servers forget an idle session, and then run nothing for it
                if connection is not None:
                    connection.closing.set()
                client = await self._client(ctx._hold_fds)
                result = await client.call_tool(name, arguments, read_timeout_seconds=limit_s())
        except Exception as error:
            is_lost = not (isinstance(error, MCPError) and error.code in _REFUSALS)
            raise ToolError(f"MCP server {self.name}: {error}", transient=is_lost, may_have_acted=is_lost) from error
        if result.is_error:
            raise ToolError(_text_of(result))
        return _text_of(result)

    async def _client(self, hold_fds: Sequence[int]) -> "Client":
        if self._connection is None or self._connection.holder.done() or self._connection.closing.is_set():
            ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            closing = asyncio.Event()
            self._connection = _Connection(asyncio.create_task(self._hold(ready, closing, hold_fds)), ready, closing)
        return await asyncio.shield(self._connection.ready)

    async def _hold(self, ready: "asyncio.Future[Client]", closing: asyncio.Event, hold_fds: Sequence[int]) -> None:
        """Keep the connection open until `closing` is set. The SDK's client must be entered and left by one task."""
        from mcp import Client

        from perdure.tools import mcp_transports as transports

        stderr = Output(2000)
        transport = (
            transports.over_stdio(self._command, self._env, self._cwd, hold_fds, stderr, closing.set)
            if self._command
            else transports.over_http(self._url or "", self._headers)
        )
        try:
            # Results are not validated: by the time that one could be found invalid, the tool has already acted.
            async with asyncio.timeout(CONNECT_S) as limit, Client(transport, validate_tool_results=False) as client:
                limit.reschedule(None)
                ready.set_result(client)
                await closing.wait()
        except Exception as error:
            if not ready.done():
                cause = secrets.mask(f"{describe(error)} {stderr}".strip())
                ready.set_exception(ToolError(f"MCP server {self.name} cannot be reached: {cause}", transient=True))
        finally:
            ready.cancel()


def _text_of(result: "mcp_types.CallToolResult") -> str:
    def text(block: Any) -> str:
        inner = getattr(block, "resource", block)
        if (found := getattr(inner, "text", None)) is not None:
            return str(found)
        return f"[{block.type} {getattr(inner, 'uri', None) or inner.mime_type}, not shown]"

    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(text, result.content))
