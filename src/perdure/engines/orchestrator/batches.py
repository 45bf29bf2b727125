"""The calls of one turn: in order, up to the first that fails. Adjacent reads that are independent run side by side."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from perdure.core.effects import Effect
from perdure.core.events import Outcome, ToolCallFinished
from perdure.core.operations import OPEN, Operation
from perdure.core.state import State
from perdure.engines.orchestrator import references
from perdure.engines.orchestrator.offer import DELEGATE, Offer
from perdure.process.waiting import outlast
from perdure.runtime.calls.invocation import Call, not_run
from perdure.runtime.run import Run
from perdure.runtime.upkeep import children
from perdure.tools.tool import Arguments, BadArguments, Tool

MAX_CALLS = 16
SKIPPED = "Not executed: an earlier action in this turn failed."


class _Ready(NamedTuple):
    operation: str
    tool: Tool
    arguments: Arguments


async def run_batch(run: Run, offer: Offer) -> None:
    """Give every call of the latest turn its result."""
    for position in range(len(run.state.batch)):
        state = run.state
        operation = state.batch[position]
        if operation.status not in OPEN:
            continue
        if operation.id not in state.children and (why := _refusal(state, position)):
            run.stage(*[not_run(each, why) for each in state.batch[position:] if each.status in OPEN])
            return
        ready = _prepared(state, operation, offer)
        if isinstance(ready, str):
            run.stage(not_run(operation, ready))
        elif action := offer.actions.get(operation.tool):
            action.perform(run, operation, ready.arguments)
        elif operation.tool == DELEGATE and state.settings.delegates:
            await children.delegate(run, list(_delegations(state, position, offer)))
        elif others := _companions(state, position, ready, offer):
            await _side_by_side(run, [ready, *others])
        else:
            await Call(run, *ready).perform()


def _refusal(state: State, position: int) -> str | None:
    """Why neither this call nor any after it may run."""
    batch = state.batch
    if any(each.status is not Outcome.SUCCEEDED for each in batch[:position]):
        return SKIPPED
    if batch[position].attempts:
        return None
    if position and _spent_s(batch[:position]) > (limit_s := state.settings.batch_timeout):
        return f"Not executed: this turn's calls have used their {limit_s:g} s. Ask for it again."
    if position:
        return None
    if state.cut_off:
        return "Not executed: your reply was cut off at the output limit. Split the work into smaller calls."
    if len(batch) > MAX_CALLS:
        return f"Not executed: a turn may have {MAX_CALLS} calls at most, and this one had {len(batch)}."
    if state.settings.references and (flaw := references.flaw(batch)):
        return f"Not executed: {flaw}."
    return None


def _spent_s(finished: Sequence[Operation]) -> float:
    """The time during which a call ran. Waits for people, and the time that a crash took, are not in it."""
    spent_s = reached = 0.0
    for start, end in sorted((it.started_at or 0, it.finished_at or 0) for it in finished if _was_timed(it)):
        spent_s += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return spent_s


def _was_timed(operation: Operation) -> bool:
    was_in_doubt = operation.interruption is not None or operation.decision("unknown_outcome") is not None
    return operation.took_s is not None and operation.effect is not None and not was_in_doubt


def _prepared(state: State, operation: Operation, offer: Offer) -> _Ready | str:
    """The call, or why it cannot be made."""
    tool = offer.tools.get(operation.tool)
    if tool is None:
        return f"Not executed: there is no tool {operation.tool[:80]!r}. The tools are: {', '.join(offer.tools)}."
    if state.drafting and tool.effect is not Effect.READ and not operation.attempts:
        return "Not executed: only tools that read can run before a person has approved your proposal."
    text = references.filled(operation, state.batch) if state.settings.references else operation.arguments
    try:
        return _Ready(operation.id, tool, tool.validate(text))
    except BadArguments as error:
        return str(error)


def _delegations(state: State, position: int, offer: Offer) -> Iterator[tuple[str, str, str]]:
    for operation in state.batch[position:]:
        depends = state.settings.references and max(references.needs(operation), default=-1) >= position
        if operation.tool != DELEGATE or depends or isinstance(ready := _prepared(state, operation, offer), str):
            return
        yield operation.id, ready.arguments.values["agent"], ready.arguments.values["prompt"]


def _companions(state: State, position: int, first: _Ready, offer: Offer) -> list[_Ready]:
    """The calls after this one that can run beside it."""

    def is_plain_read(call: _Ready) -> bool:
        tool = call.tool
        return tool.effect is Effect.READ and tool.name not in offer.actions and not tool.needs_approval(call.arguments)

    found: list[_Ready] = []
    for operation in state.batch[position + 1 :] if is_plain_read(first) else ():
        depends = state.settings.references and max(references.needs(operation), default=-1) >= position
        if depends or operation.status not in OPEN:
            break
        ready = _prepared(state, operation, offer)
        if isinstance(ready, str) or not is_plain_read(ready):
            break
        found.append(ready)
    return found


async def _side_by_side(run: Run, calls: Sequence[_Ready]) -> None:
    async def in_turn(before: str, work: asyncio.Task[None], result: ToolCallFinished) -> ToolCallFinished:
        await asyncio.wait([work])
        has_failed = run.state.operations[before].status not in (*OPEN, Outcome.SUCCEEDED)
        return ToolCallFinished(result.operation, Outcome.FAILED, SKIPPED) if has_failed else result

    running: list[asyncio.Task[None]] = []
    for before, call in zip([None, *calls], calls, strict=False):
        review = before and partial(in_turn, before.operation, running[-1])
        running.append(asyncio.create_task(Call(run, *call, review=review).perform()))
    try:
        await asyncio.wait(running)
    finally:
        if unfinished := [each for each in running if each.cancel()]:
            await outlast(*unfinished)
    if errors := [error for each in running if (error := each.exception())]:
        raise errors[0]
