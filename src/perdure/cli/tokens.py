"""The commands that say who may use the API and the console."""

import secrets
from typing import Annotated

from typer import Argument, Option, Typer

from perdure.cli.output import local, say, say_json, table
from perdure.cli.program import Options, command, program
from perdure.core import checks
from perdure.core.errors import NotFound
from perdure.core.views import Json, iso
from perdure.runtime.log.creation import new_id
from perdure.store import tokens

token = Typer(help="Make, list and revoke tokens for the HTTP API and the console.", no_args_is_help=True)
program.add_typer(token, name="token")


@command(group=token)
async def create(
    options: Options,
    user: Annotated[str, Argument(metavar="USER")],
    admin: Annotated[bool, Option("--admin", help="Let it see and control every user's tasks.")] = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    name, secret = checks.label(user, "The user") or "", new_secret()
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


def new_secret() -> str:
    return f"pdr_{secrets.token_hex(24)}"


def _json(token: tokens.Token) -> Json:
    return {"id": token.id, "user": token.user, "admin": bool(token.is_admin), "created_at": iso(token.created_at)}
