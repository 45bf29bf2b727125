"""The commands that change a task from outside. None of them runs it."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from typer import Argument, Option

from perdure.api.runtime import Runtime
from perdure.api.task import Task
from perdure.cli import describe
from perdure.cli.output import local, note, say, say_json, status
from perdure.cli.program import Id, Options, command, given, text_from
from perdure.core.errors import ConfigError, StopTimeout
from perdure.core.shapes import TaskDetails

Request = Annotated[str | None, Option(metavar="R", help="Which request, where the task has several.")]
Note = Annotated[str | None, Option("--note", help="A reason, which the log keeps.")]
Text = Annotated[str, Argument(metavar="TEXT", help='The text, or "-" to read standard input.', show_default=False)]


def _add_control(control: Callable[[Task], Awaitable[TaskDetails]], help: str) -> None:
    """Add the command that has the name of this method of Task, and takes only an id."""

    @command(control.__name__, help=help)
    async def run(options: Options, id: Id) -> None:
        await _control(options, id, control)


_add_control(Task.pause, "Pause a task. A running call finishes first.")
_add_control(Task.resume, "Let a paused or interrupted task go on.")
_add_control(Task.cancel, "Cancel a task, and wait until its work has really stopped.")
_add_control(Task.retry, "Let a failed task go on from where it was.")


@command()
async def send(
    options: Options,
    id: Id,
    text: Text,
    steer: Annotated[bool, Option("--steer", help="Deliver it at the next turn, not when the answer ends.")] = False,
) -> None:
    """Send a task a message. If it has ended, start a follow-up."""
    message = text_from(text)
    async with options.runtime() as runtime:
        task = await runtime.task(id)
        receiver = await task.send(message, steer=steer)
        await report(options, runtime, await receiver.show(), is_new=receiver.id != task.id)


@command(shows="db json model")
async def fork(
    options: Options,
    id: Id,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="What the fork is told first.")] = None,
    at_seq: Annotated[int | None, Option(metavar="SEQ", help="The last event that it sees. [the latest]")] = None,
) -> None:
    """Start a new task from any point of another, and print its id."""
    async with options.runtime() as runtime:
        task = await runtime.task(id).fork(prompt and text_from(prompt), at_seq=at_seq, model=given("model"))
        await report(options, runtime, await task.show(), is_new=True)


@command()
async def approve(options: Options, id: Id, note: Note = None, request: Request = None) -> None:
    """Approve a call, a plan or a spec."""
    await _control(options, id, lambda task: task.approve(note, request=request))


@command()
async def reject(options: Options, id: Id, note: Note = None, request: Request = None) -> None:
    """Refuse a call or a question. Rejecting a plan or a spec cancels the task."""
    await _control(options, id, lambda task: task.reject(note, request=request))


@command()
async def answer(options: Options, id: Id, text: Text, request: Request = None) -> None:
    """Answer a question, or ask for changes to a plan or a spec."""
    reply = text_from(text)
    await _control(options, id, lambda task: task.answer(reply, request=request))


@command()
async def resolve(
    options: Options,
    id: Id,
    happened: Annotated[bool, Option("--happened", help="It took effect, so it is not run again.")] = False,
    not_happened: Annotated[bool, Option("--not-happened", help="It did not, so it is run.")] = False,
    note: Note = None,
    request: Request = None,
) -> None:
    """Say whether an interrupted call took effect."""
    if happened == not_happened:
        raise ConfigError("Say which it was: pass either --happened or --not-happened.")
    await _control(options, id, lambda task: task.resolve(happened=happened, note=note, request=request))


async def report(options: Options, runtime: Runtime, task: TaskDetails, *, is_new: bool = False) -> None:
    """Print the task that a command has changed, or the id of one that it has made."""
    if options.json:
        say_json(task)
    elif is_new:
        say(task["id"])
    else:
        say(f"Task {task['id']} is ", status(task["status"]), ".")
    if is_new and task["wake_at"]:
        note(f"It starts at {local(task['wake_at'])}.")
    if step := await describe.next_step(options, runtime, task):
        note(step)


async def _control(options: Options, id: str, control: Callable[[Task], Awaitable[TaskDetails]]) -> None:
    async with options.runtime() as runtime:
        task = runtime.task(id)
        try:
            await report(options, runtime, await control(task))
        except StopTimeout:
            if options.json:
                say_json(await task.show())
            raise
