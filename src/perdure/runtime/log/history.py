"""Reading a stored log, with those that it builds on, and quarantining one that cannot be read."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from perdure.core import codec, fold
from perdure.core.codec import BadLog
from perdure.core.errors import Quarantined
from perdure.core.events import Record, TaskCreated
from perdure.core.state import State
from perdure.core.status import Status
from perdure.core.views import Row
from perdure.store import tasks
from perdure.store.dialect import Connection, StoredEvent
from perdure.store.store import Store

Span = tuple[str, int, Sequence[StoredEvent]]  # a task, and its events up to a seq

_log = logging.getLogger("perdure.task")


async def state_at(store: Store, task: str, seq: int) -> State:
    _, logs = await store.read(with_history, task)
    try:
        return folded_line([*logs[:-1], (task, seq, logs[-1][2][:seq] if logs else ())])
    except BadLog as error:
        raise Quarantined(f"Task {task} cannot be built on: {error}.") from error


def with_history(connection: Connection, task: str) -> tuple[Row | None, list[Span]]:
    row, stored = tasks.get_with_events(connection, task)
    if row is None:
        return None, []
    return row, history_of((task, row.seq, stored), lambda name, seq: tasks.events(connection, name, 0, seq))


def history_of(log: Span, fetch: Callable[[str, int], Sequence[StoredEvent]]) -> list[Span]:
    """The log, after the parts of those that it builds on."""
    logs = {log[0]: log}
    with suppress(BadLog, IndexError):  # the fold says what is wrong
        while (first := log[2][0]) and isinstance(event := codec.decode(first.version, first.data), TaskCreated):
            if not event.parent or not event.parent_seq or event.parent in logs:
                break
            logs[event.parent] = log = (event.parent, event.parent_seq, fetch(event.parent, event.parent_seq))
    return list(logs.values())[::-1]


def folded_line(logs: Sequence[Span]) -> State:
    state = None
    for log in logs:
        try:
            state = folded(*log, parent=state)
        except BadLog as error:
            raise error if log is logs[-1] else BadLog(f"in task {log[0]}, which it builds on, {error}") from None
    assert state is not None
    return state


def folded(
    task: str, seq: int, stored: Sequence[StoredEvent], state: State | None = None, parent: State | None = None
) -> State:
    """The state after these events, which must reach to `seq`. Raises BadLog."""
    for each in stored:
        expected = state.seq + 1 if state else 1
        if each.seq != expected:
            raise BadLog(f"event {expected} is missing")
        try:
            event = codec.decode(each.version, each.data)
            if state is None:
                state = fold.begin(task, event, each.at, parent)
            else:
                fold.apply(state, event, each.at)
        except (BadLog, TypeError) as error:
            raise BadLog(f"event {each.seq} is unusable: {error}") from error
    if state is None or state.seq != seq:
        raise BadLog(f"event {state.seq + 1 if state else 1} is missing")
    return state


async def records(store: Store, task: str, after: int, last: int) -> list[Record]:
    found = []
    for each in await store.read(tasks.events, task, after, last):
        try:
            found.append(Record(each.seq, each.at, Status(each.status), codec.decode(each.version, each.data)))
        except (BadLog, ValueError) as error:
            if found:  # what comes before the damage can still be read
                break
            raise await quarantine(store, task, BadLog(f"event {each.seq} is unusable: {error}")) from error
    return found


async def quarantine(store: Store, task: str, error: BadLog) -> Quarantined:
    cause = f"Quarantined, because its log cannot be read: {str(error)[:300]}".replace("\0", "")
    _log.error("Task %s: %s", task, cause, extra={"task": task})
    await store.write(tasks.quarantine, task, cause, store.now())
    return Quarantined(f"Task {task}: {cause}. It is kept as it is. Once the log is mended: perdure resume {task}")
