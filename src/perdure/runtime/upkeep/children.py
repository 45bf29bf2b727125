"""Child tasks: starting them, bringing their ends up to the parent, and taking a cancel down to them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from perdure.core import events as e
from perdure.core import transitions
from perdure.core.effects import Effect
from perdure.core.errors import NotFound, Refused
from perdure.core.events import Outcome
from perdure.core.operations import given_up
from perdure.core.settings import Settings
from perdure.core.state import State
from perdure.core.status import Status
from perdure.core.text import one_line
from perdure.core.views import Row
from perdure.runtime.calls import admission
from perdure.runtime.calls.invocation import succeeded
from perdure.runtime.calls.replies import check_budget
from perdure.runtime.log import creation
from perdure.runtime.log.task_log import Stopped, TaskLog, amend
from perdure.runtime.run import Run
from perdure.store import kin, tasks
from perdure.store.store import Store

MAX_AT_ONCE = 100
MAX_CHILDREN = 1000


async def delegate(run: Run, calls: Sequence[tuple[str, str, str]]) -> None:
    """Start a child for each operation, agent and prompt, and let go of the task until all have ended."""

    def starting(state: State) -> Iterator[e.Event]:
        for operation, agent, prompt in calls:
            if state.operations[operation].status is Outcome.NOT_STARTED:
                if why := _refusal(run, agent, prompt):
                    yield e.ToolCallFinished(operation, Outcome.FAILED, f"Not executed: {why}.")
                else:
                    yield e.ChildStarted(operation, creation.id_from(operation))

    check_budget(run.state)
    for each in [run.state.operations[operation] for operation, _, _ in calls]:
        if each.status is Outcome.NOT_STARTED and (found := admission.obstacle_as_recorded(run.state, run.now(), each)):
            run.stage(found)
            if isinstance(found, e.RequestOpened):
                raise Stopped
    await run.decide(starting)
    for operation, agent, prompt in calls:
        state = run.state
        if (child := state.children.get(operation)) and agent in run.agent.delegates:
            settings = _within_budget(run.agent.delegates[agent].snapshot(), state)
            created = e.TaskCreated(agent, prompt, settings, state.user, state.id, "child")
            with suppress(Refused):  # the parent has been cancelled
                await run.log.store.create(creation.new_task(child, created, run.now()))  # its id makes it once only
        elif child and not await run.log.store.read(tasks.get, child):
            run.stage(
                e.ToolCallFinished(operation, Outcome.FAILED, f"Not executed: there is no agent {agent} any more.")
            )
    if run.state.children:
        run.stage(e.Parked(None, "its child tasks are at work"))
        raise Stopped


async def sweep(store: Store) -> bool:
    """Say whether anything moved, since more may follow."""
    ended, stopping = await store.read(lambda connection: (kin.unreported(connection), kin.cancelling(connection)))
    for row in ended:
        await _report(store, row)
    return any([await _cancel_children(store, task) for task in stopping]) or bool(ended)


async def _report(store: Store, row: Row) -> None:
    child = None
    with suppress(Refused):
        child = (await TaskLog.load(store, row.id)).state
    with suppress(Refused):
        await amend(store, row.parent or "", partial(_hearing_of, row.id, child))
    await store.write(kin.mark_reported, row.id)


def _hearing_of(name: str, child: State | None, state: State, row: Row) -> Iterator[e.Event]:
    for operation in [operation for operation, each in state.children.items() if each == name]:
        if child is None:
            yield e.ToolCallInterrupted(operation, f"task {name} cannot be read", True, effect=Effect.UNSAFE)
            yield given_up(state.operations[operation], f"task {name} never began, or cannot be read")
            continue
        yield e.UsageAdded(child.usage)
        yield from _outcome(operation, child)
    if state.status is Status.CANCELLING and row.worker is None:
        yield from transitions.cancelled(state)


def _outcome(operation: str, child: State) -> Iterator[e.Event]:
    """A child that acted and then did not complete is UNKNOWN, since to start another would repeat what it did."""
    acted = [it for it in child.operations.values() if it.attempts and it.effect is not Effect.READ]
    is_half_done = child.status is not Status.COMPLETED and any(
        it.effect is not Effect.IDEMPOTENT and it.status is not Outcome.FAILED for it in acted
    )
    is_alive = any(each.may_be_alive for each in child.operations.values())
    if is_alive or is_half_done:
        cause = f"task {child.id} " + (
            "has a call that may still be running" if is_alive else "acted, and did not complete"
        )
        yield e.ToolCallInterrupted(operation, cause, not is_alive, effect=Effect.UNSAFE)
    if child.status is Status.COMPLETED:
        yield succeeded(operation, child.result if isinstance(child.result, str) else json.dumps(child.result))
        return
    how = f"failed ({child.failure.reason}): {child.failure.error}" if child.failure else "was cancelled."
    calls = "".join(f"\n{it.status}: {it.tool}({one_line(it.arguments, 80)})" for it in acted[-20:])
    text = f"Task {child.id} {how}" + f" Its calls:{calls}" * bool(calls)
    yield e.ToolCallFinished(operation, Outcome.UNKNOWN if is_half_done else Outcome.FAILED, text)


async def _cancel_children(store: Store, task: str) -> bool:
    has_moved = False
    with suppress(Refused):
        for child in (await TaskLog.load(store, task)).state.children.values():
            try:
                await amend(
                    store, child, lambda state, row: transitions.cancelling(state, row.worker is not None, task)
                )
                has_moved = True
            except NotFound:  # and none is made once its parent is CANCELLING
                await amend(store, task, partial(_hearing_of, child, None))
            except Refused:  # it has ended, or is on its way there
                pass
    return has_moved


def _refusal(run: Run, agent: str, prompt: str) -> str | None:
    state = run.state
    if agent not in state.settings.delegates or agent not in run.agent.delegates:
        return f"there is no agent {agent[:80]!r}. The agents are: {', '.join(state.settings.delegates) or 'none'}"
    if len(state.children) >= MAX_AT_ONCE or state.children_started >= MAX_CHILDREN:
        return f"a task may have {MAX_AT_ONCE} children at once, and {MAX_CHILDREN} in all"
    return None if prompt.strip() else "the prompt is empty"


def _within_budget(child: Settings, parent: State) -> Settings:
    """The children that run together share what their parent has left."""
    limits, used, shares = parent.settings, parent.usage, len(parent.children)
    if limits.max_total_tokens is not None:
        tokens = max((limits.max_total_tokens - used.input_tokens - used.output_tokens) // shares, 1)
        child = msgspec.structs.replace(child, max_total_tokens=min(tokens, child.max_total_tokens or tokens))
    if limits.max_cost_usd is not None:
        usd = max((limits.max_cost_usd - (used.cost_usd or 0)) / shares, 1e-6)
        child = msgspec.structs.replace(child, max_cost_usd=min(usd, child.max_cost_usd or usd))
    return child
