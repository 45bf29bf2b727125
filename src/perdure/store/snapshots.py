"""The statements on snapshots. They are a cache: deleting any or all of them changes no answer."""

from typing import NamedTuple

from perdure.store.dialect import Connection


class Snapshot(NamedTuple):
    task: str
    is_full: bool
    seq: int  # the last event that it has
    operations: int  # how many the task had by then
    version: int
    data: bytes


_OF_TASK = "FROM perdure_snapshots WHERE task = ? AND is_full = ? AND version = ? AND seq <= ?"


def newest(connection: Connection, task: str, is_full: bool, version: int, last: int, lag: int = 0) -> Snapshot | None:
    """The newest up to the event `last`; or, with a `lag`, the newest that is that many operations older than it."""
    values = (task, is_full, version, last)
    found = connection.run(f"SELECT * {_OF_TASK} ORDER BY seq DESC LIMIT 1", *values)
    if found and lag and (operations := Snapshot(*found[0]).operations):
        most = max(operations - lag, 0)
        found = connection.run(f"SELECT * {_OF_TASK} AND operations <= ? ORDER BY seq DESC LIMIT 1", *values, most)
    return Snapshot(*found[0]) if found else None


def put(snapshot: Snapshot, connection: Connection) -> None:
    connection.run(
        "INSERT INTO perdure_snapshots VALUES (?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (task, is_full, seq) DO UPDATE SET version = excluded.version, data = excluded.data",
        *snapshot,
    )


def remove_full(task: str, connection: Connection) -> None:
    connection.run("DELETE FROM perdure_snapshots WHERE task = ? AND is_full", task)
