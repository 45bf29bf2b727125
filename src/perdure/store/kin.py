"""The SQL for how tasks are related: children, follow-ups and forks."""

from perdure.core.views import Row, summary_in
from perdure.store import tasks, threads
from perdure.store.dialect import Connection

UNREPORTED = "is_unreported AND (finished_at IS NOT NULL OR quarantine IS NOT NULL)"
CANCELLING = "status = 'CANCELLING' AND worker IS NULL AND quarantine IS NULL"  # waiting for its children


def descendants(connection: Connection, task: str) -> list[str]:
    """The task's children, their children and so on, the nearest first."""
    found, level = [], [task]
    while level:
        rows = connection.run("SELECT id FROM perdure_tasks WHERE parent = ANY(?) AND relation = 'child'", level)
        found += (level := [child for (child,) in rows if child != task])  # imported tasks could form a ring
    return found


def awaited_by(connection: Connection, task: str) -> list[str]:
    """Its descendants or, while it is queued, the task at the front of its thread with the descendants of that."""
    row = tasks.get(connection, task)
    is_queued = row is not None and (summary_in(row).waits_for or [""])[0] == "thread"
    if is_queued and (front := threads.front(connection, task)) and front.id != task:
        return [front.id, *descendants(connection, front.id)]
    return descendants(connection, task)


def family(connection: Connection, task: str) -> list[str]:
    """The tasks whose history it builds on, the oldest first; itself; and its descendants."""
    line = [task]
    while (row := tasks.get(connection, line[-1])) and row.parent and row.relation != "child":
        line.append(row.parent)
    return [*reversed(line), *descendants(connection, task)]


def unreported(connection: Connection) -> list[Row]:
    """Tasks that have ended, and whose end their parent, or the task queued behind them, may not have heard of yet."""
    return tasks.where(connection, f"{UNREPORTED} LIMIT 100")


def mark_unreported(task: str, connection: Connection) -> None:
    connection.run("UPDATE perdure_tasks SET is_unreported = TRUE WHERE id = ?", task)


def mark_reported(connection: Connection, row: Row, followers: int) -> None:
    """Unless the task has changed since it was looked at, or has got another follower."""
    with connection.transaction(durable=False):  # if this is lost, it is only reported again
        tasks.get(connection, row.id, lock=True)
        connection.run(
            "UPDATE perdure_tasks SET is_unreported = FALSE WHERE id = ? AND seq = ? "
            "AND (SELECT count(*) FROM perdure_tasks WHERE parent = ? AND relation = 'follow_up') = ?",
            *(row.id, row.seq, row.id, followers),
        )


def cancelling(connection: Connection) -> list[str]:
    return [task for (task,) in connection.run(f"SELECT id FROM perdure_tasks WHERE {CANCELLING}")]
