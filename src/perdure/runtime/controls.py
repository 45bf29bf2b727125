"""What people do to tasks, from any process. Each control is an event, so it outlives whoever gave it."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from perdure.core import requests, transitions
from perdure.core.content import Content
from perdure.core.errors import Forbidden, Refused, StopTimeout
from perdure.core.events import Decision, Event, Holder, Outcome, RequestSettled
from perdure.core.settings import Settings
from perdure.core.state import State
from perdure.core.status import WORKING, Status
from perdure.core.views import Row
from perdure.runtime.calls import once
from perdure.runtime.log import history
from perdure.runtime.log.riders import CHILDREN
from perdure.runtime.log.task_log import TaskLog, amend, amend_reading
from perdure.runtime.upkeep import children, waiters
from perdure.runtime.upkeep.recovery import Recovery
from perdure.store import effects, kin, signals, tasks, threads
from perdure.store import waiters as stored_waiters
from perdure.store.dialect import Connection, Rider
from perdure.store.effects import Claim
from perdure.store.signals import Signal
from perdure.store.store import Store
from perdure.store.tasks import Mark

STOP_S = 10.0
CHILDREN_S = 0.05  # between looks at children that have been told to pause


async def pause(store: Store, task: str, by: str | None, wait_s: float | None = None) -> None:
    wait_s = wait_s or STOP_S
    log = await _control(store, task, lambda state, is_held: transitions.pausing(state, is_held, by))
    began = store.now()
    is_paused = await _takes_effect(log, lambda mark: mark.status not in WORKING or mark.epoch > log.row.epoch, wait_s)
    if not is_paused or not await _children_pause(store, task, wait_s - (store.now() - began)):
        raise StopTimeout(
            f"Task {task} is still in a call, and pauses when that ends (pause_timeout).", "pause_timeout"
        )


async def _children_pause(store: Store, task: str, wait_s: float) -> bool:
    deadline = store.now() + wait_s
    while await store.is_current() and await _reach_children(store, task):
        if store.now() >= deadline:
            return False
        await asyncio.sleep(CHILDREN_S)
        await Recovery(store).sweep()
    return True


async def _reach_children(store: Store, task: str) -> bool:
    """Pass a pause or a resume down now, and not at a worker's next sweep. Says whether any child is still at work."""
    if not (family := await store.read(kin.descendants, task)):
        return False
    for name in (task, *family):
        await waiters.sweep(store, CHILDREN + name)
    rows = {row.id: row for row in await store.read(tasks.get_many, [task, *family])}
    is_paused = task in rows and rows[task].status == Status.PAUSED
    return is_paused and any(row.worker and row.status in WORKING for row in rows.values())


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


async def resume(store: Store, task: str, by: str | None, settings: Settings | None) -> None:
    row = await store.read(tasks.get, task)
    if row is not None and row.quarantine:  # any write to a log that can be read again lifts the quarantine
        await amend(store, task, lambda state, row: ())
        if await store.is_current():  # and it looks again at all that it missed meanwhile
            await store.write(stored_waiters.wake_task, task)
            await store.write(partial(kin.mark_unreported, row.parent or ""))
            await store.write(partial(kin.mark_unreported, task))
        return

    def resuming(state: State, _: bool) -> Iterator[Event]:
        yield from transitions.resuming(state, by)
        yield from transitions.changing(state, settings, by)

    await _control(store, task, resuming)
    if await store.is_current():
        await _reach_children(store, task)


async def retry(store: Store, task: str, by: str | None, settings: Settings | None) -> None:
    def retrying(state: State, row: Row, connection: Connection) -> Iterator[Event]:
        if state.status is Status.FAILED and (later := threads.followers(connection, task)):
            raise Refused(
                f"Task {task} is FAILED, and its thread has gone on in task {later[-1].id}, so it cannot be retried. "
                f"To try again apart from the thread: perdure fork {task}"
            )
        yield from transitions.retrying(state, by)
        yield from transitions.changing(state, settings, by)

    await _recover_holder(store, task)
    await amend_reading(store, task, retrying)


async def send(store: Store, task: str, text: Content, steer: bool, by: str | None) -> None:
    await _control(store, task, lambda state, _: transitions.sending(state, text, steer, by))


async def settle(
    store: Store, task: str, request: str | None, decision: Decision, text: str | None, by: str | None, is_admin: bool
) -> None:
    holders: list[Holder] = []

    def settling(state: State, row: Row, connection: Connection) -> Iterator[Event | Rider]:
        events = requests.settling(state, row.worker is not None, store.now(), request, decision, text, by)
        first = next(events)  # which has checked the request and the decision
        if isinstance(first, RequestSettled) and (holder := once.holder_in(state, first.request)):
            _settle_effect(connection, holder, first, is_admin)
            holders.append(holder)
        yield first
        yield from events

    await _recover_holder(store, task)
    await amend_reading(store, task, settling)
    for holder in holders[:1]:
        await waiters.sweep(store, effects.TOPIC + holder.effect_key)


def _settle_effect(connection: Connection, holder: Holder, verdict: RequestSettled, is_admin: bool) -> None:
    """Several tasks may ask about one call. The key's row takes the first verdict, and passes it on to the others."""
    if holder.is_foreign and not is_admin:
        raise Forbidden(f"Request {verdict.request} is about a call that is not yours, so only an admin may decide it.")
    connection.lock(effects.TOPIC + holder.effect_key)
    claim = effects.get(connection, holder.effect_key)
    if (known := once.verdict_on(holder.operation, claim, holder.attempt)) not in (None, verdict.decision):
        raise Refused(f"Operation {holder.operation} has just been settled otherwise: as {known}.")
    if claim is None or known is not None:
        return
    if verdict.decision == "not_happened" and _may_still_act(connection, claim):
        raise requests.still_running(holder.operation)
    status = Outcome.SUCCEEDED if verdict.decision == "happened" else Outcome.FAILED
    effects.update(claim._replace(status=status, decided_by=verdict.by), connection)


def _may_still_act(connection: Connection, claim: Claim) -> bool:
    row = tasks.get(connection, claim.task)
    if claim.status is Outcome.RUNNING or row is None or row.worker is None:
        return claim.status is Outcome.RUNNING
    operation = history.load_on(connection, claim.task, history.Reading()).journal.operations.get(claim.operation)
    return operation is not None and operation.may_be_alive


async def signal(store: Store, name: str, value: bytes) -> Signal:
    """Gives the signal that stands. Its first waiters have the value when this returns, and workers tell the rest."""
    first = await store.write(signals.fire, Signal(name, store.now(), value), announce=True)
    await waiters.sweep(store, signals.TOPIC + name)
    return first


async def _control(store: Store, task: str, decide: Callable[[State, bool], Iterable[Event]]) -> TaskLog:
    await _recover_holder(store, task)
    return await amend(store, task, lambda state, row: decide(state, row.worker is not None))


async def _recover_holder(store: Store, task: str) -> None:
    row = await store.read(tasks.get, task)
    if row is not None and row.worker is not None:  # with no worker left, nobody else would notice a death
        await Recovery(store).sweep(only=row.worker)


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
