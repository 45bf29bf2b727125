"""The rows of workers, and the claims that give them tasks."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from perdure.core.views import Row
from perdure.store import kin
from perdure.store.dialect import Connection
from perdure.store.tasks import COLUMNS, lane_of

_READY = "ready_at IS NOT NULL AND worker IS NULL"
# One index probe for each lane, however long its backlog is.
_LANES = f"""
    WITH RECURSIVE lanes(name) AS (
        SELECT min(lane) FROM perdure_tasks WHERE {_READY}
        UNION ALL
        SELECT (SELECT min(lane) FROM perdure_tasks WHERE {_READY} AND lane > name) FROM lanes WHERE name IS NOT NULL
    )
    SELECT name, (SELECT min(ready_at) FROM perdure_tasks WHERE {_READY} AND lane = name)
    FROM lanes WHERE name IS NOT NULL"""
_CLAIM = f"""
    WITH chosen AS MATERIALIZED (
        SELECT id FROM perdure_tasks WHERE {_READY} AND lane = ? AND ready_at <= ? {{only}}
        ORDER BY ready_at LIMIT ? FOR UPDATE SKIP LOCKED
    )
    UPDATE perdure_tasks SET worker = ?, epoch = epoch + 1 WHERE id IN (SELECT id FROM chosen) RETURNING {COLUMNS}"""


class WorkerRow(Struct):
    id: str
    host: str
    pid: int
    agents: str  # their names, with spaces between; or "#" and the one task that it runs
    concurrency: int
    lease_s: float
    started_at: float
    beat_at: float = 0
    session_lock: bool = False


class Lane(NamedTuple):
    """The tasks of one user for one agent."""

    agent: str
    user: str


def beat(connection: Connection, worker: WorkerRow, now: float) -> None:
    worker.beat_at = now
    with connection.transaction(durable=False):
        connection.run(
            "INSERT INTO perdure_workers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET beat_at = excluded.beat_at, session_lock = excluded.session_lock",
            *msgspec.structs.astuple(worker),
        )


def every(connection: Connection) -> list[WorkerRow]:
    return [WorkerRow(*row) for row in connection.run("SELECT * FROM perdure_workers ORDER BY started_at, id")]


def remove(connection: Connection, worker: str) -> None:
    connection.run("DELETE FROM perdure_workers WHERE id = ?", worker)


def touch(connection: Connection) -> None:
    """A write that changes nothing: it returns only while others can write too."""
    connection.run("DELETE FROM perdure_workers WHERE id = ''")


def has_chores(connection: Connection, now: float) -> bool:
    """One cheap question for all the sweeps, since the answer is nearly always no."""
    places = [f"perdure_tasks WHERE {it}" for it in ("expires_at <= ?", kin.UNREPORTED, kin.CANCELLING)]
    exists = " OR ".join(f"EXISTS (SELECT 1 FROM {it})" for it in (*places, "perdure_schedules WHERE next_at <= ?"))
    return bool(connection.run(f"SELECT {exists}", now, now)[0][0])


def load(connection: Connection) -> dict[str, int]:
    """How many tasks each holder has."""
    return dict(connection.run("SELECT worker, count(*) FROM perdure_tasks WHERE worker IS NOT NULL GROUP BY worker"))


def held_by(connection: Connection, worker: str) -> list[Row]:
    return [Row(*row) for row in connection.run(f"SELECT {COLUMNS} FROM perdure_tasks WHERE worker = ?", worker)]


def lanes(connection: Connection, only: list[str] | None) -> dict[Lane, float]:
    """When the first task of each lane can be claimed, among all tasks or `only` these."""
    some = f"SELECT lane, min(ready_at) FROM perdure_tasks WHERE {_READY} AND id = ANY(?) GROUP BY lane"
    rows = connection.run(_LANES) if only is None else connection.run(some, only)
    return {Lane(*name.split("\n")): ready_at for name, ready_at in rows}


def busy_lanes(connection: Connection) -> Counter[Lane]:
    rows = connection.run("SELECT lane, count(*) FROM perdure_tasks WHERE worker IS NOT NULL GROUP BY lane")
    return Counter({Lane(*name.split("\n")): count for name, count in rows})


def claim(
    connection: Connection,
    worker: str,
    now: float,
    allot: Callable[[Counter[Lane]], Mapping[Lane, int]],
    is_limited: bool,
    only: list[str] | None,
) -> list[Row]:
    """Take from each lane what `allot` gives it. Where limits hold across workers, one counts and claims at a time."""
    sql, among = (_CLAIM.format(only=""), []) if only is None else (_CLAIM.format(only="AND id = ANY(?)"), [only])
    with connection.transaction(exclusive="claim" if is_limited else None):
        return [
            Row(*row)
            for lane, count in allot(busy_lanes(connection)).items()
            for row in connection.run(sql, lane_of(*lane), now, *among, count, worker)
        ]
