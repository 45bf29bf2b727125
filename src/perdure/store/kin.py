"""The SQL for how tasks are related: children, follow-ups and forks."""

from perdure.core.views import Row
from perdure.store import tasks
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


def family(connection: Connection, task: str) -> list[str]:
    """The tasks whose history it builds on, the oldest first; itself; and its descendants."""
    line = [task]
    while (row := tasks.get(connection, line[-1])) and row.parent and row.relation != "child":
        line.append(row.parent)
    return [*reversed(line), *descendants(connection, task)]


def unreported(connection: Connection) -> list[Row]:
    """Children that have ended, and whose end may not be in their parent's log yet."""
    return tasks.where(connection, f"{UNREPORTED} LIMIT 100")


def mark_reported(connection: Connection, task: str) -> None:
    connection.run("UPDATE perdure_tasks SET is_unreported = FALSE WHERE id = ?", task)


def cancelling(connection: Connection) -> list[str]:
    return [task for (task,) in connection.run(f"SELECT id FROM perdure_tasks WHERE {CANCELLING}")]
