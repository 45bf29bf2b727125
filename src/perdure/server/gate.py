"""Middleware that checks each request's origin, token and size, and limits its time, so that no route can forget."""

import asyncio
import re

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.server import problems
from perdure.server.access import Access

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_UPLOAD_BYTES = 40 * 1024 * 1024  # 20 MiB of files in base64, however JSON escapes that, and their text
ANSWER_S = 30
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache, private",
}
_TAKES_FILES = re.compile(r"/v1/tasks(/[^/]+/messages)?")


def cookie_name(connection: HTTPConnection) -> str:
    """A browser shares cookies among the ports of a host, and each port may be another store's server."""
    return "perdure" + "".join(re.findall(r":(\d{1,5})$", connection.headers.get("host", "")))


def secret_of(connection: HTTPConnection) -> str:
    scheme, _, secret = connection.headers.get("authorization", "").strip().partition(" ")
    return (secret if scheme.lower() == "bearer" else connection.cookies.get(cookie_name(connection), "")).strip()


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            _check_size(scope, size := size + len(message.get("body", b"")))
            return message

        async def answering(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            if message["type"].endswith(("start", "accept")) and is_timed:
                deadline.reschedule(None)
            await send(message)

        try:
            is_timed = True
            async with asyncio.timeout(ANSWER_S) as deadline:
                await self._admit(HTTPConnection(scope))
                return await self._app(scope, limited, answering)
        except TimeoutError:
            error: Exception = HTTPException(503, "The store did not answer in time. A change may still be made.")
        except problems.HANDLED as refusal:
            error = refusal
        is_timed = False
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})
        await (await problems.respond(None, error))(scope, receive, answering)

    async def _admit(self, connection: HTTPConnection) -> None:
        origin, host = connection.headers.get("origin"), connection.headers.get("host", "")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise HTTPException(403, "Pages of other origins may not call this server. A proxy must pass Host on.")
        if connection.scope["path"].startswith(("/v1", "/metrics")):
            connection.state.caller = await self._access.identify(secret_of(connection))
        _check_size(connection.scope, int(connection.headers.get("content-length", 0)))


def _check_size(scope: Scope, size: int) -> None:
    if size <= MAX_BODY_BYTES:
        return
    if scope.get("method") != "POST" or not _TAKES_FILES.fullmatch(scope["path"]):
        raise HTTPException(413, f"A body may have {MAX_BODY_BYTES:,} bytes.")
    if size > MAX_UPLOAD_BYTES:
        raise HTTPException(413, f"This body may have {MAX_UPLOAD_BYTES:,} bytes, for files of 20 MiB in all.")
