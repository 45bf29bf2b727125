"""The commands that say who may use the API and the console."""

from typing import Annotated

from typer import Argument, Option, Typer

from perdure.api.runtime import node_of
from perdure.cli.output import local, say, say_json, table
from perdure.cli.program import Options, command, program
from perdure.service import tokens
from perdure.service.authority import local_caller

token = Typer(help="Make, list and revoke tokens for the HTTP API and the console.", no_args_is_help=True)
program.add_typer(token, name="token")


@command(group=token)
async def create(
    options: Options,
    user: Annotated[str, Argument(metavar="USER")],
    admin: Annotated[bool, Option("--admin", help="Let it see and control every user's tasks.")] = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    async with options.runtime() as runtime:
        made, secret = await tokens.create(node_of(runtime), local_caller(), user, admin=admin)
    say_json({**made, "token": secret}) if options.json else say(secret)


@command("list", group=token)
async def list_tokens(options: Options) -> None:
    """List the tokens."""
    async with options.runtime() as runtime:
        found = await tokens.every(node_of(runtime), local_caller())
    rows = ([it["id"], "admin" if it["admin"] else "user", local(it["created_at"]), it["user"]] for it in found)
    say_json(found) if options.json else table(["ID", "ROLE", "CREATED", "USER"], rows)


@command(group=token)
async def revoke(options: Options, which: Annotated[str, Argument(metavar="ID|USER")]) -> None:
    """Revoke a token, or all of a user's. Their open streams end."""
    async with options.runtime() as runtime:
        found = await tokens.revoke(node_of(runtime), local_caller(), which)
    say_json(found) if options.json else say(f"Revoked: {', '.join(it['id'] for it in found)}.")
