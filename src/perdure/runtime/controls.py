"""What people do to tasks, from any process. Each control is an event, so it outlives whoever gave it."""

import asyncio
import random
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec

from perdure.core import codec, fold
from perdure.core.errors import StopTimeout
from perdure.core.events import Decision, Event, TaskCreated
from perdure.core.state import State
from perdure.core.status import WORKING, Status
from perdure.core.views import Row, index_of, summary_of
from perdure.runtime import requests, transitions
from perdure.runtime.log import TaskLog, amend
from perdure.runtime.recovery import Recovery
from perdure.store import tasks
from perdure.store.dialect import StoredEvent
from perdure.store.store import Store
from perdure.store.tasks import Mark, NewTask

STOP_S = 10.0
ID_LENGTH = 12
_ID_LETTERS = "23456789abcdefghjkmnpqrstuvwxyz"  # none that is easily taken for another


def new_id(chance: random.Random) -> str:
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in chance.randbytes(ID_LENGTH))


def new_row(state: State) -> Row:
    index, summary = index_of(state), msgspec.json.encode(summary_of(state))
    place = (state.id, state.agent, state.user, state.title, None, None, state.created_at)
    return Row(*place, state.status.value, index.finished_at, state.seq, 0, None, None, summary)


async def submit(store: Store, chance: random.Random, created: TaskCreated, key: str | None) -> str:
    event, data = codec.storable(created)
    while True:
        state = fold.begin(new_id(chance), event, store.now())
        stored = StoredEvent(state.id, 1, state.created_at, state.status.value, codec.EVENT_VERSION, data)
        if task := await store.create(NewTask(new_row(state), index_of(state), key, [stored])):
            return task


async def pause(store: Store, task: str, by: str | None, wait_s: float = STOP_S) -> None:
    log = await _control(store, task, lambda state, is_held: transitions.pausing(state, is_held, by))
    if not await _takes_effect(log, lambda mark: mark.status not in WORKING or mark.epoch > log.row.epoch, wait_s):
        raise StopTimeout(
            f"Task {task} is still in a call, and pauses when that ends (pause_timeout).", "pause_timeout"
        )


async def cancel(store: Store, task: str, by: str | None, wait_s: float = STOP_S) -> None:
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


async def send(store: Store, task: str, text: str, steer: bool, by: str | None) -> None:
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
    with log.store.watch.of(row.id, viewer=True) as watched, suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.25):
                        await watched.until(lambda: watched.mark.seq >= row.seq and has(watched.mark))
                    return True
                await recovery.sweep(only=row.worker)
    return False
