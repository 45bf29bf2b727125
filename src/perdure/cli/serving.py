"""The commands that serve the API and the console, and say who may use them."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from socket import socket
from typing import Annotated

from typer import Argument, Option, Typer

from perdure.api import checks
from perdure.api.runtime import Runtime
from perdure.api.schedules import Schedules
from perdure.cli import apps
from perdure.cli.output import local, note, say, say_json, table
from perdure.cli.program import Options, command, program
from perdure.cli.running import WORKING, Concurrency, UserConcurrency, stop_on_signal
from perdure.core.errors import ConfigError, NotFound
from perdure.core.views import Json, iso
from perdure.runtime.creation import new_id
from perdure.store import tokens

Port = Annotated[int, Option(help="The port; 0 takes any that is free.")]
PORT = 7373

token = Typer(help="Make, list and revoke tokens for the HTTP API and the console.", no_args_is_help=True)
program.add_typer(token, name="token")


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
    runtime.schedules = Schedules(runtime, pins_settings=options.app is None)
    stopping = stop_on_signal(runtime)
    with listening(host.strip("[] ") or "127.0.0.1", port) as listener:
        async with runtime, announced(runtime, listener):
            await stopping.wait()


@asynccontextmanager
async def announced(runtime: Runtime, listener: socket) -> AsyncIterator[None]:
    from perdure.server.app import serving

    given, made = os.environ.get("PERDURE_TOKEN", "").strip(), _new_secret()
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


@command(group=token)
async def create(
    options: Options,
    user: Annotated[str, Argument(metavar="USER")],
    admin: Annotated[bool, Option("--admin", help="Let it see and control every user's tasks.")] = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    name, secret = checks.label(user, "The user") or "", _new_secret()
    async with options.runtime() as runtime:
        made = tokens.Token(new_id(runtime._chance), name, admin, runtime._store.now())
        await runtime._store.write(tokens.add, made, tokens.digest(secret))
    say_json(_json(made) | {"token": secret}) if options.json else say(secret)


@command("list", group=token)
async def list_tokens(options: Options) -> None:
    """List the tokens."""
    async with options.runtime() as runtime:
        found = list(map(_json, await runtime._store.read(tokens.every)))
    rows = ([it["id"], "admin" if it["admin"] else "user", local(it["created_at"]), it["user"]] for it in found)
    say_json(found) if options.json else table(["ID", "ROLE", "CREATED", "USER"], rows)


@command(group=token)
async def revoke(options: Options, which: Annotated[str, Argument(metavar="ID|USER")]) -> None:
    """Revoke a token, or all of a user's. Their open streams end."""
    async with options.runtime() as runtime:
        every = await runtime._store.read(tokens.every)
        if not (found := [it for it in every if which.strip().lower() == it.id or which.strip() == it.user]):
            raise NotFound("No token has that id or user. See them all with: perdure token list")
        await runtime._store.write(tokens.remove, [it.id for it in found])
    say_json(list(map(_json, found))) if options.json else say(f"Revoked: {', '.join(it.id for it in found)}.")


def _new_secret() -> str:
    return f"pdr_{secrets.token_hex(24)}"


def _json(token: tokens.Token) -> Json:
    return {"id": token.id, "user": token.user, "admin": bool(token.is_admin), "created_at": iso(token.created_at)}
