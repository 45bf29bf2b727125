"""Tools that act on the task itself and not on the world. Each only reads and adds to the log, so a repeat is safe."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from perdure.core.durations import seconds
from perdure.core.errors import ConfigError
from perdure.core.events import EngineNoted, Outcome, RequestSettled, ToolCallFinished
from perdure.core.moments import timestamp
from perdure.core.operations import Operation
from perdure.core.text import head_within
from perdure.core.views import iso
from perdure.runtime.run import Run
from perdure.tools.failures import ToolError
from perdure.tools.tool import Arguments, Tool, tool

MAX_OPTIONS = 20


class Action:
    """A function of the run, its own call and the model's arguments. It is called again after every wait."""

    def __init__(self, function: Callable[..., str]) -> None:
        self.name = function.__name__
        self._function = function

    @cached_property
    def tool(self) -> Tool:
        """For its schema and its validation."""
        return tool(partial(self._function, run=None, call=None), effect="read")

    def perform(self, run: Run, operation: Operation, arguments: Arguments) -> None:
        try:
            outcome, output = Outcome.SUCCEEDED, self._function(run=run, call=operation, **arguments.values)
        except ToolError as error:
            outcome, output = Outcome.FAILED, str(error)
        run.stage(ToolCallFinished(operation.id, outcome, output))


@Action
def ask_user(run: Run, call: Operation, question: str, options: list[str] | None = None) -> str:
    """Ask the person who gave you the task, and wait for the answer. Use it only for what you cannot find out."""
    if (decision := call.decision("question")) is not None:
        return answer_in(decision)
    if not question.strip() or len(options or ()) > MAX_OPTIONS:
        raise ToolError(f"Nobody was asked. Give a question, and {MAX_OPTIONS} options at most.")
    shown: dict[str, Any] = {"question": question, **({"options": options} if options else {})}
    run.ask("question", question, options=tuple(options or ()), operation=call.id, arguments=shown)


def answer_in(decision: RequestSettled) -> str:
    if decision.decision == "expired":
        raise ToolError("Nobody answered before the question's deadline. Do not take that as a yes.")
    if decision.decision == "reject":
        raise ToolError("The person declined to answer." + (f" Their note: {decision.text}" if decision.text else ""))
    return decision.text or ""


@Action
def sleep(run: Run, call: Operation, duration: str | None = None, until: str | None = None) -> str:
    """Wait, at no cost: for a duration such as 90s, 2h or 3d, or until an ISO 8601 time. A message may wake you."""
    state, now = run.state, run.now()
    sleeper, wake_at, heard = state.memory.get("sleep") or (None, 0, 0)
    if sleeper != call.id:
        if bool(duration) == bool(until):
            raise ToolError("Give either a duration or until.")
        try:
            wake_at = now + seconds(duration, "duration") if duration else timestamp(until or "", now, "until")
        except ConfigError as error:
            raise ToolError(f"{error} It is now {iso(now)}.") from None
        heard = heard if str(sleeper).startswith(state.id) else 0
        run.stage(EngineNoted({"sleep": [call.id, wake_at, heard]}))
    if state.is_steered(heard):
        run.stage(EngineNoted({"sleep": [call.id, wake_at, state.messages_sent]}))  # a message wakes once
        return f"A message woke you early. It is now {iso(now)}."
    if wake_at > now:
        run.park(wake_at, "it sleeps", wakes_after=heard)
    return f"It is now {iso(now)}."


@Action
def read_result(run: Run, call: Operation, operation: str, offset: int = 0) -> str:
    """Read on in a result that was cut, one page at a time."""
    try:
        output = run.state.find(operation.strip()).output or ""
    except KeyError:
        raise ToolError(f"There is no operation {operation}. Copy its id from the place of the cut.") from None
    if not 0 <= offset < len(output):
        raise ToolError(f"That result has {len(output)} characters, so the offset must be below that.")
    tokens = max(run.state.conversation.result_tokens - 60, 20)
    page = head_within(output[offset : offset + tokens * 4], tokens)
    end = offset + len(page)
    return (
        f"{page}\n[{'The end' if end == len(output) else f'Go on with offset={end}'}; {len(output)} characters in all]"
    )
