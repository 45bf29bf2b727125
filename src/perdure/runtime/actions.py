"""Tools that act on the task itself and not on the world. Each only reads and adds to the log, so a repeat is safe."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from perdure.core.events import Outcome, RequestSettled, ToolCallFinished
from perdure.core.operations import Operation
from perdure.core.text import head_within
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
