"""The statements on how tasks are related."""

from perdure.core.views import Row
from perdure.store import tasks
from perdure.store.dialect import Connection

UNREPORTED = "is_unreported AND (finished_at IS NOT NULL OR quarantine IS NOT NULL)"
CANCELLING = "status = 'CANCELLING' AND worker IS NULL AND quarantine IS NULL"  # so it waits for its children


def descendants(connection: Connection, task: str) -> list[str]:
    """Its children, theirs and so on, the nearest first."""
    found, level = [], [task]
    while level:
        rows = connection.run("SELECT id FROM perdure_tasks WHERE parent = ANY(?) AND relation = 'child'", level)
        found += (level := [child for (child,) in rows])
    return found


def family(connection: Connection, task: str) -> list[str]:
    """The tasks whose history it builds on, the oldest first; itself; and its descendants."""
    line = [task]
    while (row := tasks.get(connection, line[-1])) and row.parent and row.relation != "child":
        line.append(row.parent)
    return [*reversed(line), *descendants(connection, task)]


def unreported(connection: Connection) -> list[Row]:
    """Children that have ended, and whose parents may not have heard."""
    return tasks.where(connection, f"{UNREPORTED} LIMIT 100")


def mark_reported(connection: Connection, task: str) -> None:
    connection.run("UPDATE perdure_tasks SET is_unreported = FALSE WHERE id = ?", task)


def cancelling(connection: Connection) -> list[str]:
    return [task for (task,) in connection.run(f"SELECT id FROM perdure_tasks WHERE {CANCELLING}")]
