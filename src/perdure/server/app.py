"""Builds the FastAPI application, and runs it under uvicorn."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import TypeAdapter

from perdure.api.runtime import Runtime, node_of
from perdure.core.errors import ConfigError
from perdure.server import problems, rooms, routes, shapes, sse
from perdure.server.access import Access
from perdure.server.gate import Gate, cookie_name, secret_of
from perdure.server.routes import TheCaller, TheNode, reply
from perdure.service import fleet
from perdure.service.list_updates import ListUpdates
from perdure.service.node import Node

CONSOLE = Path(__file__).with_name("console")
PAGES = ("/", "/tasks", "/tasks/{id}", "/new", "/workers")
COOKIE_S = 30 * 86400
HEALTH_S = 3

_PROBLEM = {
    "description": "A refusal",
    "content": {"application/problem+json": {"schema": TypeAdapter(shapes.Problem).json_schema()}},
}
_public, _with_token = APIRouter(), APIRouter()


@_public.get("/healthz")
async def health(node: TheNode) -> dict[str, str]:
    try:
        await asyncio.wait_for(fleet.ping(node), HEALTH_S)
    except TimeoutError:
        raise HTTPException(503, "The store does not answer.") from None
    return {"status": "ok"}


@_with_token.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    text = await asyncio.to_thread(generate_latest, request.app.state.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@_with_token.post("/v1/session", include_in_schema=False)
async def sign_in(request: Request, caller: TheCaller) -> Response:
    response = reply({"user": caller.user})
    is_https = request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        cookie_name(request), secret_of(request), COOKIE_S, httponly=True, samesite="strict", secure=is_https
    )
    return response


@_with_token.delete("/v1/session", include_in_schema=False, status_code=204)
async def sign_out(request: Request, response: Response) -> None:
    response.delete_cookie(cookie_name(request))


async def _page() -> Response:
    return FileResponse(CONSOLE / "index.html")


def application(node: Node, access: Access) -> FastAPI:
    app = FastAPI(title="Perdure", version=version("perdure"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.node, app.state.access = node, access
    app.state.list_updates, app.state.metrics = ListUpdates(node), fleet.metrics(node)
    # The Gate middleware checks the token. This dependency only documents that in the OpenAPI schema.
    documented: dict[str, Any] = {
        "dependencies": [Depends(HTTPBearer(auto_error=False))],
        "responses": {"4XX": _PROBLEM, 503: _PROBLEM},
    }
    app.include_router(routes.router, prefix="/v1", **documented)
    app.include_router(sse.router, prefix="/v1", **documented)
    app.include_router(_with_token, **documented)
    app.include_router(rooms.router, prefix="/v1")
    app.include_router(_public)
    for path in PAGES:
        app.get(path, include_in_schema=False)(_page)
    app.mount("/console", StaticFiles(directory=CONSOLE))
    for kind in problems.HANDLED:
        app.add_exception_handler(kind, problems.respond)
    app.add_middleware(Gate, access=access)
    return app


def listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
        # Connections inherit this. asyncio sets it only on its own sockets, and without it each answer waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, OverflowError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another with --host or --port."
        ) from error


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles signals, not uvicorn, since it also has a worker to drain


@asynccontextmanager
async def serving(runtime: Runtime, listener: socket.socket, admin_token: str) -> AsyncIterator[None]:
    app = application(node := node_of(runtime), access := Access(node, admin_token))
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        ws_max_size=rooms.MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # compression takes 300 KB of memory for each socket
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    with app.state.metrics.counting():
        running = asyncio.create_task(server.serve([listener]))
        polls = [asyncio.create_task(it) for it in (access.poll_revocations(), app.state.list_updates.poll_forever())]
        try:
            yield
        finally:
            server.should_exit = True
            access.end_streams()
            for poll in polls:
                poll.cancel()
            await running
