"""Whether a call may start: the guard on repeating an unknown one, and approval."""

import asyncio
from contextlib import suppress
from itertools import chain

from perdure.core.events import Outcome, RequestOpened, RequestSettled, ToolCallFinished
from perdure.core.operations import Operation, parse_arguments
from perdure.core.requests import opening
from perdure.core.state import State
from perdure.core.text import one_line
from perdure.tools.tool import Arguments, BadArguments, Tool

LATE_RESULT = "the call's own result"  # stands where a person's name would


def obstacle(
    state: State, now: float, operation: Operation, tool: Tool, arguments: Arguments
) -> ToolCallFinished | RequestOpened | None:
    """The result that the call gets without running, or the request that it must wait for, or None."""
    verdict = approval = None
    if operation.requests or state.doubts:
        verdict, approval = operation.decision("unknown_outcome"), operation.decision("approval")
        if found := _guard(state, now, operation, tool, arguments, verdict):
            return found
    if approval is not None:
        return None if approval.decision == "approve" else refused(operation, approval)
    if verdict is not None and verdict.decision == "not_happened" and verdict.by != LATE_RESULT:
        return None  # whoever said so was shown the call, and told that it would then run
    if state.settings.auto_approve or operation.attempts or not tool.needs_approval(arguments):
        return None
    shown = parse_arguments(arguments.text)
    text = f"Run {tool.name}?"
    for each in chain(state.inherited.values(), state.operations.values()):
        if each.tool == tool.name and each.status is Outcome.SUCCEEDED and parse_arguments(each.arguments) == shown:
            text = f"Run {tool.name} again? The same call has succeeded already, as {each.id}."
    return opening(state, now, "approval", text, operation=operation.id, arguments=shown)


def obstacle_as_recorded(state: State, now: float, operation: Operation) -> ToolCallFinished | RequestOpened | None:
    """For a call that no tool of ours carries out. Its arguments are compared as plain JSON."""
    tool = Tool.from_schema(operation.tool, "", {}, lambda *_: asyncio.sleep(0))
    return obstacle(state, now, operation, tool, tool.validate(operation.arguments))


def refused(operation: Operation, decision: RequestSettled) -> ToolCallFinished:
    why = "nobody decided on it before its deadline" if decision.decision == "expired" else "a person rejected it"
    note = f" Their note: {decision.text}" if decision.text else ""
    return ToolCallFinished(operation.id, Outcome.FAILED, f"Not executed: {why}.{note}")


def asking_about(state: State, now: float, operation: Operation, doubt: Operation) -> RequestOpened:
    cause = f" ({doubt.interruption.cause})" if doubt.interruption else ""
    repeat = "" if doubt is operation else " The model has asked for the same call again."
    text = (
        f"The call {doubt.tool}({one_line(doubt.arguments, 200)}) was interrupted{cause}, and may or may not have "
        f"taken effect.{repeat} Did it happen? If it did not, it is run."
    )
    shown = parse_arguments(doubt.arguments)
    return opening(state, now, "unknown_outcome", text, operation=operation.id, arguments=shown, about=doubt.id)


def _guard(
    state: State, now: float, operation: Operation, tool: Tool, arguments: Arguments, verdict: RequestSettled | None
) -> ToolCallFinished | RequestOpened | None:
    if verdict is not None and verdict.decision == "expired":
        return refused(operation, verdict)
    if verdict is not None and verdict.decision == "happened":
        return _answered_by(state.find(state.requests[verdict.request].opened.about or ""), operation)
    for doubt in state.doubts.values():
        if doubt.tool == tool.name and _is_same(doubt, tool, arguments):
            is_known = doubt.status is Outcome.SUCCEEDED
            return _answered_by(doubt, operation) if is_known else asking_about(state, now, operation, doubt)
    return None


def _is_same(doubt: Operation, tool: Tool, arguments: Arguments) -> bool:
    with suppress(BadArguments):
        return doubt.arguments == arguments.text or tool.validate(doubt.arguments).canonical == arguments.canonical
    return True  # the tool's signature has changed, so only a person can tell


def _answered_by(earlier: Operation, operation: Operation) -> ToolCallFinished:
    output = f"Not run again, since the earlier call took effect. Its result: {earlier.output}"
    return ToolCallFinished(operation.id, Outcome.SUCCEEDED, output, same_as=earlier.id)
