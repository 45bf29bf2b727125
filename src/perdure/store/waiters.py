"""The SQL for tasks that wait for something outside their own log, such as a signal. A *topic* names that thing.

A waiter is *due* when its task should look at the topic. It is due from the start and after every `wake`, and both of
those hold the topic's lock. So whichever commits second makes the task look, and no wake-up can be lost.
"""

import random
from typing import NamedTuple

from perdure.core.codec import EVENT_VERSION
from perdure.store.dialect import Connection

AT_ONCE = 100
# A task with events of a newer release is left to that release.
DUE = f"due IS NOT NULL AND (SELECT format FROM perdure_tasks WHERE id = task) <= {EVENT_VERSION}"


class Waiter(NamedTuple):
    task: str
    topic: str
    due: int  # differs for each wake-up, so that a look which began before the latest does not count for it


def add(task: str, topic: str, connection: Connection) -> None:
    connection.lock(topic)
    connection.run(
        "INSERT INTO perdure_waiters VALUES (?, ?, ?) ON CONFLICT (task, topic) DO UPDATE SET due = excluded.due",
        *(task, topic, _stamp()),
    )


def wake(connection: Connection, topic: str) -> None:
    """Call this in the transaction that changes what the topic names."""
    connection.lock(topic)
    connection.run("UPDATE perdure_waiters SET due = ? WHERE topic = ?", _stamp(), topic)


def wake_task(connection: Connection, task: str) -> None:
    connection.run("UPDATE perdure_waiters SET due = ? WHERE task = ?", _stamp(), task)


def due(connection: Connection, topic: str | None = None) -> list[Waiter]:
    only, values = ("", []) if topic is None else ("topic = ? AND", [topic])
    rows = connection.run(
        f"SELECT task, topic, due FROM perdure_waiters WHERE {only} {DUE} ORDER BY due LIMIT {AT_ONCE}", *values
    )
    return sorted(map(Waiter._make, rows))  # not by their random stamps, so that a seed reproduces a simulation


def looked(connection: Connection, waiter: Waiter, *, is_done: bool) -> None:
    change = "DELETE FROM perdure_waiters" if is_done else "UPDATE perdure_waiters SET due = NULL"
    with connection.transaction(durable=False):  # if this is lost, the task only looks again
        connection.run(f"{change} WHERE task = ? AND topic = ? AND due = ?", *waiter)


def _stamp() -> int:
    return random.SystemRandom().getrandbits(62)
