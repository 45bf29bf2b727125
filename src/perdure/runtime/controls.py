"""What people do to tasks, from any process. Each control is an event, so it outlives whoever gave it."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from perdure.core import requests, transitions
from perdure.core.content import Content
from perdure.core.errors import Refused, StopTimeout
from perdure.core.events import Decision, Event
from perdure.core.state import State
from perdure.core.status import WORKING, Status
from perdure.runtime.log import history
from perdure.runtime.log.task_log import TaskLog, amend
from perdure.runtime.upkeep import children
from perdure.runtime.upkeep.recovery import Recovery
from perdure.store import tasks
from perdure.store.store import Store
from perdure.store.tasks import Mark

STOP_S = 10.0


async def pause(store: Store, task: str, by: str | None, wait_s: float | None = None) -> None:
    wait_s = wait_s or STOP_S
    log = await _control(store, task, lambda state, is_held: transitions.pausing(state, is_held, by))
    if not await _takes_effect(log, lambda mark: mark.status not in WORKING or mark.epoch > log.row.epoch, wait_s):
        raise StopTimeout(
            f"Task {task} is still in a call, and pauses when that ends (pause_timeout).", "pause_timeout"
        )


async def cancel(store: Store, task: str, by: str | None, wait_s: float | None = None) -> None:
    wait_s = wait_s or STOP_S
    if (row := await store.read(tasks.get, task)) and row.status == Status.FAILED:  # it has no way through CANCELLING
        for child in (await history.load(store, task, history.Reading())).state.journal.children.values():
            with suppress(Refused):
                await cancel(store, child, by, wait_s)
        await children.sweep(store)
    log = await _control(store, task, lambda state, is_held: transitions.cancelling(state, is_held, by))
    if not await _takes_effect(log, lambda mark: mark.status != Status.CANCELLING, wait_s):
        raise StopTimeout(
            f"Task {task} is CANCELLING: its work has not stopped after {wait_s:g} s (cancel_timeout). "
            "It becomes CANCELLED when it has.",
            "cancel_timeout",
        )


async def resume(store: Store, task: str, by: str | None) -> None:
    row = await store.read(tasks.get, task)
    if row is not None and row.quarantine:  # any write to a log that can be read again lifts the quarantine
        await amend(store, task, lambda state, row: ())
    else:
        await _control(store, task, lambda state, _: transitions.resuming(state, by))


async def retry(store: Store, task: str) -> None:
    await _control(store, task, lambda state, _: transitions.retrying(state))


async def send(store: Store, task: str, text: Content, steer: bool, by: str | None) -> None:
    await _control(store, task, lambda state, _: transitions.sending(state, text, steer, by))


async def settle(
    store: Store, task: str, request: str | None, decision: Decision, text: str | None, by: str | None
) -> None:
    await _control(
        store, task, lambda state, is_held: requests.settling(state, is_held, store.now(), request, decision, text, by)
    )


async def _control(store: Store, task: str, decide: Callable[[State, bool], Iterable[Event]]) -> TaskLog:
    row = await store.read(tasks.get, task)
    if row is not None and row.worker is not None:  # with no worker left, nobody else would notice a death
        await Recovery(store).sweep(only=row.worker)
    return await amend(store, task, lambda state, row: decide(state, row.worker is not None))


async def _takes_effect(log: TaskLog, has: Callable[[Mark], bool], wait_s: float) -> bool:
    row, recovery = log.row, Recovery(log.store)
    if has(Mark(row.seq, row.epoch, log.state.status, row.worker)):
        return True
    with log.store.poller.of(row.id, viewer=True) as watched, suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            while True:
                while log.state.journal.children and await children.sweep(log.store):
                    pass
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.25):
                        await watched.until(lambda: watched.mark.seq >= row.seq and has(watched.mark))
                    return True
                await recovery.sweep(only=None if log.state.journal.children else row.worker)
    return False
