"""The commands that only read."""

import json
from collections import Counter
from typing import Annotated, Any

from typer import Option

from perdure.api.runtime import node_of
from perdure.cli import describe
from perdure.cli.output import Span, between, note, say, say_json, status, table
from perdure.cli.program import Id, Options, command
from perdure.core.shapes import TaskSummary
from perdure.core.text import shorten

User = Annotated[str | None, Option(help="Only this user's.")]


@command()
async def ls(
    options: Options,
    statuses: Annotated[
        list[str] | None, Option("--status", help="Only tasks in this status; may be repeated.")
    ] = None,
    agent: Annotated[str | None, Option(help="Only this agent's.")] = None,
    user: User = None,
    search: Annotated[str | None, Option(help="Only those with this in their title.")] = None,
    limit: Annotated[int, Option(help="How many of the newest to list.")] = 100,
) -> None:
    """List tasks, the newest first."""
    async with options.runtime() as runtime:
        tasks = await runtime.tasks(status=statuses or (), agent=agent, user=user, search=search, limit=limit)
        store = node_of(runtime).store.label
    if options.json:
        say_json(tasks)
    elif not tasks:
        note(f"{store} has no {'such ' if statuses or agent or user or search else ''}tasks.")
    else:
        table(["ID", "STATUS", "AGENT", "AGE", "TITLE"], map(_row, tasks))
    if len(tasks) == limit:
        note(f"These are the newest {limit}. For more, pass --limit.")


@command()
async def show(options: Options, id: Id) -> None:
    """Show a task: its status, steps, calls, open requests and result."""
    async with options.runtime() as runtime:
        task = await runtime.task(id).show()
        step = await describe.next_step(options, runtime, task)
    if options.json:
        say_json(task)
    else:
        describe.show_task(options, task)
    if step:
        (note if options.json else say)(step if options.json else f"\n{step}")


@command()
async def events(
    options: Options,
    id: Id,
    after: Annotated[int, Option(metavar="SEQ", help="Begin after this event.")] = 0,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the task ends.")] = False,
) -> None:
    """Print a task's log."""
    async with options.runtime() as runtime:
        async for event in runtime.task(id).events(after, follow=follow):
            if options.json:
                say_json(event, indent=None)
                continue
            rest: dict[str, Any] = dict(event)
            seq, at, kind, state = (rest.pop(name) for name in ("seq", "at", "type", "status"))
            fields = (f"{name}={shorten(json.dumps(it, ensure_ascii=False), 160)}" for name, it in rest.items() if it)
            say(
                (f"{seq:>4} {at} ", "dim"),
                status(state),
                " " * (13 - len(state)),
                (f"{kind} ", "bold"),
                " ".join(fields),
            )


@command()
async def inbox(options: Options, user: User = None) -> None:
    """List what waits for a person."""
    async with options.runtime() as runtime:
        requests = await runtime.inbox(user=user, limit=100_000)
    if options.json:
        return say_json(requests)
    if not requests:
        note("Nothing waits for a person.")
    per_task = Counter(request["task"] for request in requests)
    for number, request in enumerate(requests):
        age = f"  {request['agent']}, waiting {between(request['created_at'])}"
        say("\n" if number else "", (request["task"], "bold"), f"  {request['title']}", (age, "dim"))
        describe.show_request(options, request, per_task[request["task"]] > 1)


def _row(task: TaskSummary) -> list[Span]:
    state, cause = ("QUARANTINED", f" [{task['error']}]") if task["quarantined"] else (task["status"], "")
    doubt = f"[{task['unknowns']} UNKNOWN] " if task["unknowns"] else ""
    return [task["id"], status(state), task["agent"], between(task["created_at"]), doubt + task["title"] + cause]
