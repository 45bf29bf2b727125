"""Whether a call may start: its effect's key, the guard on repeating an unknown call, and approval."""

import asyncio
from contextlib import suppress
from functools import partial

from perdure.core.content import Content
from perdure.core.effects import Effect
from perdure.core.events import Outcome, RequestOpened, RequestSettled, ToolCallFinished, Wait, WaitOpened
from perdure.core.journal import Operation, failed, given_up, parse_arguments
from perdure.core.requests import LATE_RESULT, opening
from perdure.core.state import State
from perdure.core.text import one_line
from perdure.runtime.calls import once
from perdure.runtime.hold import Hold
from perdure.tools.tool import Arguments, BadArguments, Tool

REPEATED = (
    "Not executed: an earlier call of this turn was the same, and it has been made. "
    "If you do mean it to happen again, ask for it in a new turn."
)


async def admit(
    hold: Hold, name: str, tool: Tool, arguments: Arguments, effect_key: str | None = None
) -> ToolCallFinished | None:
    """Wait for any person who must decide. Gives the result that the call gets without running, or None to run it."""
    if len(hold.state.journal.open) > 1:
        _give_up_orphans(hold, tool, arguments)
    while True:
        if hold.log.state.waits.open_requests:
            await wait_for_requests(hold, name)
        found: ToolCallFinished | RequestOpened | WaitOpened | None = None
        if effect_key is not None:
            await hold.log.commit()  # the key's row must have what this task has found out
            found = _refusal(hold.state, hold.state.operation(name)) or await once.obstacle(hold, name, effect_key)
        found = found or obstacle(hold, hold.state.operation(name), tool, arguments, effect_key)
        if found is None or isinstance(found, ToolCallFinished):
            return found
        hold.add(found)
        if isinstance(found, WaitOpened):
            await hold.wait_for(found.wait)


async def wait_for_requests(hold: Hold, operation: str) -> None:
    for request in hold.state.operation(operation).requests:
        if request in hold.state.waits.open_requests:
            await hold.wait_for(Wait("person", request=request))


def _give_up_orphans(hold: Hold, tool: Tool, arguments: Arguments) -> None:
    """An engine may ask for an interrupted call again under another key. The first is then UNKNOWN, and guards it."""
    attended = {activity.operation for activity in hold.activities}
    for each in hold.state.journal.with_status(Outcome.RUNNING):
        is_orphan = each.id not in attended and each.effect is Effect.UNSAFE and each.interruption is not None
        if is_orphan and each.tool == tool.name and is_same_call(each.arguments, tool, arguments):
            hold.add(given_up(each, "it was interrupted, and its engine has asked for the same call anew"))


def obstacle(
    hold: Hold, operation: Operation, tool: Tool, arguments: Arguments, effect_key: str | None = None
) -> ToolCallFinished | RequestOpened | None:
    """The result that the call gets without running, or the request that it must wait for, or None."""
    state, verdict, approval = hold.log.state, None, None
    if operation.requests or state.journal.doubts:
        verdict, approval = _own_verdict(state, operation), state.decision(operation, "approval")
        if found := _guard(state, hold.now(), operation, tool, arguments, verdict, effect_key):
            return found
    if approval is not None:
        return None if approval.decision == "approve" else refused(operation, approval)
    if verdict is not None and verdict.decision == "not_happened" and verdict.by != LATE_RESULT:
        return None  # whoever said so was shown the call, and told that it would then run
    if state.settings.auto_approve or operation.attempts:
        return None
    if not tool.needs_approval(arguments, partial(hold.tool_context, operation.id)):
        return None
    shown = parse_arguments(arguments.text)
    text = f"Run {tool.name}?"
    for each in state.journal.operations.values():
        was_approved = each.requests and each.attempts and each.status is Outcome.SUCCEEDED
        if was_approved and each.tool == tool.name and parse_arguments(each.arguments) == shown:
            text = f"Run {tool.name} again? The same call has succeeded already, as {each.id}."
    return opening(state, hold.now(), "approval", text, operation=operation.id, arguments=shown)


def stand_in(name: str) -> Tool:
    """For a call that no tool of ours carries out. Its arguments are compared as plain JSON."""
    return Tool.from_schema(name, "", {}, lambda *_: asyncio.sleep(0))


def refused(operation: Operation, decision: RequestSettled) -> ToolCallFinished:
    why = "nobody decided on it before its deadline" if decision.decision == "expired" else "a person rejected it"
    note = f" Their note: {decision.text}" if decision.text else ""
    return failed(operation.id, f"Not executed: {why}.{note}")


def asking_about(state: State, now: float, operation: Operation, doubt: Operation) -> RequestOpened:
    cause = f" ({doubt.interruption.cause})" if doubt.interruption else ""
    repeat = "" if doubt is operation else " The model has asked for the same call again."
    text = (
        f"The call {doubt.tool}({one_line(doubt.arguments, 200)}) was interrupted{cause}, and may or may not have "
        f"taken effect.{repeat} Did it happen? If it did not, it is run."
    )
    shown = parse_arguments(doubt.arguments)
    return opening(state, now, "unknown_outcome", text, operation=operation.id, arguments=shown, about=doubt.id)


def _refusal(state: State, operation: Operation) -> ToolCallFinished | None:
    decisions = filter(None, (request.settled for request in state.requests_of(operation)))
    return next((refused(operation, it) for it in decisions if it.decision in ("reject", "expired")), None)


def _own_verdict(state: State, operation: Operation) -> RequestSettled | None:
    """A verdict on the holder of an effect's key does not count here: it acts through the key's row."""
    asked = [it for it in state.requests_of(operation) if it.opened.kind == "unknown_outcome" and not it.opened.holder]
    return asked[-1].settled if asked else None


def _guard(
    state: State,
    now: float,
    operation: Operation,
    tool: Tool,
    arguments: Arguments,
    verdict: RequestSettled | None,
    effect_key: str | None,
) -> ToolCallFinished | RequestOpened | None:
    if verdict is not None and verdict.decision == "expired":
        return refused(operation, verdict)
    if verdict is not None and verdict.decision == "happened":
        return _answered_by(state.operation(state.waits.requests[verdict.request].opened.about or ""), operation)
    for doubt in state.journal.in_doubt():
        is_guarded_by_key = effect_key is not None and doubt.effect_key is not None
        if doubt.tool == tool.name and not is_guarded_by_key and is_same_call(doubt.arguments, tool, arguments):
            is_known = doubt.status is Outcome.SUCCEEDED
            return _answered_by(doubt, operation) if is_known else asking_about(state, now, operation, doubt)
    return None


def is_same_call(earlier: str, tool: Tool, arguments: Arguments) -> bool:
    with suppress(BadArguments):
        return earlier == arguments.text or tool.validate(earlier).canonical == arguments.canonical
    return True  # the tool's signature has changed, so only a person can tell


def _answered_by(earlier: Operation, operation: Operation) -> ToolCallFinished:
    output = Content(
        "Not run again, since the earlier call took effect. Its result:", *(earlier.output or Content()).parts
    )
    return ToolCallFinished(operation.id, Outcome.SUCCEEDED, output, same_as=earlier.id)
