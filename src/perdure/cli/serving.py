"""The command that serves the API and the console."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from socket import socket
from typing import Annotated

from typer import Option

from perdure.api.runtime import Runtime, node_of
from perdure.cli import apps
from perdure.cli.output import note, say
from perdure.cli.program import Options, command
from perdure.cli.running import WORKING, Concurrency, UserConcurrency, stop_on_signal
from perdure.core.errors import ConfigError
from perdure.service.tokens import new_secret

Port = Annotated[int, Option(help="The port; 0 takes any that is free.")]
PORT = 7373


@command(shows=f"{WORKING} model engine", log_level="info")
async def serve(
    options: Options,
    host: Annotated[str, Option(help="The address to listen on. Beyond loopback, put TLS in front.")] = "127.0.0.1",
    port: Port = PORT,
    no_worker: Annotated[bool, Option("--no-worker", help="Run no tasks here.")] = False,
    concurrency: Concurrency = 64,
    user_concurrency: UserConcurrency = None,
) -> None:
    """Serve the HTTP API and the console, with a worker."""
    from perdure.server.app import listening

    limits = {"concurrency": concurrency, "user_concurrency": user_concurrency}
    runtime = options.runtime(apps.agents_of(options), worker=not no_worker, **limits)
    stopping = stop_on_signal(runtime)
    with listening(host.strip("[] ") or "127.0.0.1", port) as listener:
        async with runtime, announced(runtime, listener):
            await stopping.wait()


@asynccontextmanager
async def announced(runtime: Runtime, listener: socket) -> AsyncIterator[None]:
    from perdure.server.app import serving

    given, made = os.environ.get("PERDURE_TOKEN", "").strip(), new_secret(node_of(runtime))
    if not (given.isascii() and given.isprintable()):
        raise ConfigError("PERDURE_TOKEN has a character that no header can carry. Use ASCII letters and digits.")
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    async with serving(runtime, listener, given or made):
        say("The console: ", (f"http://{host}:{port}/" + ("" if given else f"#token={made}"), "bold"))
        note(
            "Sign in with PERDURE_TOKEN."
            if given
            else "This link lasts until the server stops. To keep one, set PERDURE_TOKEN."
        )
        yield
