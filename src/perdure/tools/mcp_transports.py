"""The HTTP and stdio transports for MCP. The SDK's own stdio transport would let a server outlive a killed worker."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from perdure.process.output import Output
from perdure.process.supervisor import MAX_LINE_BYTES, supervised
from perdure.tools.mcp_http import note_request, note_response


@asynccontextmanager
async def over_http(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    hooks: dict[str, list[Any]] = {"request": [note_request], "response": [note_response]}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(30, read=None), event_hooks=hooks) as client,
        streamable_http_client(
            url, http_client=client, keep_open_on_network_error=False, max_sse_event_size=MAX_LINE_BYTES
        ) as streams,
    ):
        yield streams


@asynccontextmanager
async def over_stdio(
    command: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
    hold_fds: Sequence[int],
    errors: Output,
    on_end: Callable[[], None],
) -> AsyncIterator[Any]:
    inbound, reading = anyio.create_memory_object_stream[SessionMessage | Exception]()
    writing, outbound = anyio.create_memory_object_stream[SessionMessage]()

    async def read() -> None:
        with inbound, suppress(anyio.BrokenResourceError, ValueError):  # ValueError: a line over the size limit
            while line := await process.stdout.readline():
                with suppress(ValueError):  # servers print banners
                    await inbound.send(SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False)))
        on_end()

    async def write() -> None:
        async for each in outbound:
            process.stdin.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    environment = get_default_environment() | dict(env)  # so that the worker's API keys are not passed on
    async with supervised(command, cwd=cwd, env=environment, stdin=True, hold_fds=hold_fds) as process:
        pumps = [asyncio.create_task(pump) for pump in (read(), write(), errors.read(process.stderr))]
        try:
            with reading, writing, outbound:
                yield reading, writing
        finally:
            for pump in pumps:
                pump.cancel()
