"""The SQL for threads. A thread is the tasks of one lane that have its name, in the order of their `place`.

A task that starts a thread under its own id has no `thread` in its row, so that a lone task costs no index entry.
"""

from perdure.core.views import Row
from perdure.store import tasks
from perdure.store.dialect import Connection


def head(connection: Connection, lane: str, thread: str) -> Row | None:
    """The thread's newest task."""
    found = tasks.where(connection, "thread = ? AND lane = ? ORDER BY place DESC LIMIT 1", thread, lane)
    return next(iter(found or tasks.where(connection, "id = ? AND lane = ? AND thread IS NULL", thread, lane)), None)


def lock_head(connection: Connection, lane: str, thread: str) -> Row | None:
    """As `head`. Until the transaction ends, that task stays the newest and gets no event."""
    connection.lock(f"thread {lane}\n{thread}")
    while row := head(connection, lane, thread):
        if locked := tasks.get(connection, row.id, lock=True):  # else it has just been deleted
            return locked
    return None


def extend(task: str, lane: str, thread: str, connection: Connection) -> None:
    """Make a new task the thread's newest. The caller has called `lock_head`."""
    connection.run(
        "UPDATE perdure_tasks SET thread = ?, "
        "place = (SELECT coalesce(max(place), 0) + 1 FROM perdure_tasks WHERE thread = ? AND lane = ?) WHERE id = ?",
        *(thread, thread, lane, task),
    )


def name_of(connection: Connection, task: str) -> str:
    found = connection.run("SELECT thread FROM perdure_tasks WHERE id = ? AND thread IS NOT NULL", task)
    return found[0][0] if found else task


def followers(connection: Connection, task: str) -> list[Row]:
    """The task that comes next in its thread, if any. Format 1 allowed several. The newest is last."""
    return tasks.where(connection, "parent = ? AND relation = 'follow_up' ORDER BY created_at", task)


def line(connection: Connection, task: str) -> list[str]:
    """The tasks of its thread that it builds on, the oldest first, and itself."""
    rows = connection.run(
        "WITH RECURSIVE line(id, parent, relation, depth) AS ("
        "SELECT id, parent, relation, 0 FROM perdure_tasks WHERE id = ? UNION ALL "
        "SELECT t.id, t.parent, t.relation, depth + 1 FROM line JOIN perdure_tasks t "
        "ON t.id = line.parent AND line.relation = 'follow_up') SELECT id FROM line ORDER BY depth DESC",
        task,
    )
    return [name for (name,) in rows]


def front(connection: Connection, task: str) -> Row | None:
    """The first task of this one's thread that has not ended, which all the queued ones wait for."""
    [(lane, thread)] = connection.run("SELECT lane, thread FROM perdure_tasks WHERE id = ?", task) or [("", "")]
    found = tasks.where(connection, "id = ? AND lane = ? AND thread IS NULL AND finished_at IS NULL", thread, lane)
    unfinished = "thread = ? AND lane = ? AND finished_at IS NULL ORDER BY place LIMIT 1"
    return next(iter(found or tasks.where(connection, unfinished, thread, lane)), None)
