"""Actions: tools that act on the task itself and not on the world, such as asking a person or sleeping.

An action only reads and adds to the log, so it is simply run again after every wait, and has no intent to record.
"""

from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any

from perdure.core import events as e
from perdure.core.content import Content
from perdure.core.durations import seconds
from perdure.core.errors import ConfigError
from perdure.core.journal import Operation, failed, succeeded
from perdure.core.moments import timestamp
from perdure.core.requests import opening
from perdure.core.state import State
from perdure.core.text import head_within
from perdure.core.views import iso
from perdure.runtime.calls import signals
from perdure.runtime.hold import Hold
from perdure.runtime.log import history
from perdure.tools.failures import ToolError
from perdure.tools.tool import Arguments, Tool, tool

MAX_OPTIONS = 20


class ActionCall:
    """What an action is told about the call that it serves."""

    def __init__(self, hold: Hold, operation: str) -> None:
        self._hold = hold
        self._id = operation

    @property
    def task(self) -> State:
        return self._hold.state

    @property
    def operation(self) -> Operation:
        return self.task.operation(self._id)

    async def ask(self, kind: e.RequestKind, text: str, **fields: Any) -> e.RequestSettled:
        """A person's decision. The call asks only once, however often it is run."""
        if not self.operation.requests:
            self._hold.add(opening(self.task, self._hold.now(), kind, text, operation=self._id, **fields))
        await self._hold.wait_for(e.Wait("person", request=self.operation.requests[-1]))
        decision = self.task.decision(self.operation, kind)
        assert decision is not None
        return decision


class Action:
    """Decorates an async function that takes an ActionCall, and then the model's arguments."""

    def __init__(self, function: Callable[..., Awaitable[str | None]]) -> None:
        self.name = function.__name__
        self._function = function

    @cached_property
    def tool(self) -> Tool:
        """For its schema and its validation."""
        return tool(partial(self._function, call=None), effect="read")

    async def perform(self, hold: Hold, operation: str, arguments: Arguments) -> None:
        try:
            output = await self._function(call=ActionCall(hold, operation), **arguments.values)
        except ToolError as error:
            hold.add(failed(operation, str(error)))
        else:
            if output is not None:  # else it has its result already
                hold.add(succeeded(operation, Content(output)))


@Action
async def ask_user(call: ActionCall, question: str, options: list[str] | None = None) -> str:
    """Ask the person who gave you the task, and wait for the answer. Use it only for what you cannot find out."""
    if not question.strip() or len(options or ()) > MAX_OPTIONS:
        raise ToolError(f"Nobody was asked. Give a question, and {MAX_OPTIONS} options at most.")
    shown: dict[str, Any] = {"question": question, **({"options": options} if options else {})}
    return answer_in(await call.ask("question", question, options=tuple(options or ()), arguments=shown))


def answer_in(decision: e.RequestSettled) -> str:
    if decision.decision == "expired":
        raise ToolError("Nobody answered before the question's deadline. Do not take that as a yes.")
    if decision.decision == "reject":
        raise ToolError("The person declined to answer." + (f" Their note: {decision.text}" if decision.text else ""))
    return decision.text or ""


@Action
async def sleep(call: ActionCall, duration: str | None = None, until: str | None = None) -> str:
    """Wait, at no cost: for a duration such as 90s, 2h or 3d, or until an ISO 8601 time. A message may wake you."""
    hold, now = call._hold, call._hold.now()
    if (wait := call.operation.wait) is None:
        if bool(duration) == bool(until):
            raise ToolError("Give either a duration or until.")
        try:
            wake_at = now + seconds(duration, "duration") if duration else timestamp(until or "", now, "until")
        except ConfigError as error:
            raise ToolError(f"{error} It is now {iso(now)}.") from None
        wait = e.Wait("time", until=wake_at, wakes_after=call.task.waits.woken_by)
        hold.add(e.WaitOpened(call.operation.id, wait))
    await hold.wait_for(wait)
    if not (waits := call.task.waits).is_steered(wait.wakes_after or 0):
        return f"It is now {iso(hold.now())}."
    # The message stays queued until the engine reads it, and must not end the next sleep too.
    hold.add(e.WaitOpened(call.operation.id, e.Wait("time", until=wait.until, wakes_after=waits.messages_sent)))
    return f"A message woke you early. It is now {iso(hold.now())}."


@Action
async def wait_for(call: ActionCall, name: str, timeout: float | None = None) -> None:
    """Wait for a signal, whose value is this operation's result."""
    hold, operation = call._hold, call.operation
    if operation.wait is None:
        hold.add(signals.opened(operation.id, name, timeout, hold.now()))
    if not await signals.wait(hold, operation.id):
        raise ToolError(f"The signal {name} did not come within {timeout:g} s.")


@Action
async def read_result(call: ActionCall, operation: str, offset: int = 0) -> str:
    """Read on in a result that was cut, one page at a time."""
    journal = call.task.journal
    if operation.strip() not in journal.operations and len(journal.operations) < journal.total:
        journal = (await history.load(call._hold.log.store, call.task.id, history.Reading(is_whole=True))).state.journal
    if (found := journal.operations.get(operation.strip())) is None:
        raise ToolError(f"There is no operation {operation}. Copy its id from the place of the cut.")
    output = found.text
    if not 0 <= offset < len(output):
        raise ToolError(f"That result has {len(output)} characters, so the offset must be below that.")
    tokens = max(call.task.conversation.result_tokens - 60, 20)
    page = head_within(output[offset : offset + tokens * 4], tokens)
    end = offset + len(page)
    return (
        f"{page}\n[{'The end' if end == len(output) else f'Go on with offset={end}'}; {len(output)} characters in all]"
    )
