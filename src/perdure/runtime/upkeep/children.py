"""The sweep for child tasks: it brings their ends up to the parent, and takes a parent's cancel down to them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from perdure.core import events as e
from perdure.core import transitions
from perdure.core.content import Content, content_of
from perdure.core.effects import Effect
from perdure.core.errors import FromNewerRelease, NotFound, Quarantined, Refused
from perdure.core.events import Outcome
from perdure.core.journal import given_up, succeeded
from perdure.core.state import State
from perdure.core.status import Status
from perdure.core.text import one_line
from perdure.core.views import Row
from perdure.runtime.log import history
from perdure.runtime.log.history import Reading
from perdure.runtime.log.task_log import TaskLog, amend
from perdure.store import kin
from perdure.store.store import Store


async def sweep(store: Store) -> bool:
    """Say whether anything moved, since more may follow."""
    ended, stopping = await store.read(lambda connection: (kin.unreported(connection), kin.cancelling(connection)))
    return any([await _report(store, row) for row in ended] + [await _cancel_children(store, it) for it in stopping])


async def _report(store: Store, row: Row) -> bool:
    child = None
    try:
        with suppress(NotFound, Quarantined):
            child = (await history.load(store, row.id, Reading(is_whole=True))).state
        with suppress(NotFound, Quarantined):
            await amend(store, row.parent or "", partial(_hearing_of, row.id, child))
    except FromNewerRelease:
        return False
    await store.write(kin.mark_reported, row.id)
    return True


def _hearing_of(name: str, child: State | None, state: State, row: Row) -> Iterator[e.Event]:
    for operation in [operation for operation, each in state.journal.children.items() if each == name]:
        if child is None:
            yield e.ToolCallInterrupted(operation, f"task {name} cannot be read", True, effect=Effect.UNSAFE)
            yield given_up(state.operation(operation), f"task {name} never began, or cannot be read")
            continue
        yield e.UsageAdded(child.journal.usage)
        yield from _outcome(operation, child)
    if state.status is Status.CANCELLING and row.worker is None:
        yield from transitions.cancelled(state)
    yield from transitions.waking(state)


def _outcome(operation: str, child: State) -> Iterator[e.Event]:
    """A child that acted and then did not complete is UNKNOWN, since to start another would repeat what it did."""
    acted = [it for it in child.journal.operations.values() if it.attempts and it.effect is not Effect.READ]
    is_half_done = child.status is not Status.COMPLETED and any(
        it.effect is not Effect.IDEMPOTENT and it.status is not Outcome.FAILED for it in acted
    )
    is_alive = any(each.may_be_alive for each in child.journal.operations.values())
    if is_alive or is_half_done:
        cause = f"task {child.id} " + (
            "has a call that may still be running" if is_alive else "acted, and did not complete"
        )
        yield e.ToolCallInterrupted(operation, cause, not is_alive, effect=Effect.UNSAFE)
    if child.status is Status.COMPLETED:
        yield succeeded(operation, content_of(child.lifecycle.result))
        return
    failure = child.lifecycle.failure
    how = f"failed ({failure.reason}): {failure.error}" if failure else "was cancelled."
    calls = "".join(f"\n{it.status}: {it.tool}({one_line(it.arguments, 80)})" for it in acted[-20:])
    text = f"Task {child.id} {how}" + f" Its calls:{calls}" * bool(calls)
    yield e.ToolCallFinished(operation, Outcome.UNKNOWN if is_half_done else Outcome.FAILED, Content(text))


async def _cancel_children(store: Store, task: str) -> bool:
    has_moved = False
    with suppress(Refused):
        for child in (await TaskLog.open(store, task, Reading())).state.journal.children.values():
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
