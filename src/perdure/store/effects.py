"""The SQL for effects that happen once. Each key's row names the call that holds it, and what came of that call.

A key can be taken anew only when its status is FAILED. The row outlives its task, and holds nothing but ids.
"""

from typing import NamedTuple

from perdure.core.events import Outcome
from perdure.store import waiters
from perdure.store.dialect import Connection, Declined

TOPIC = "effect "


class Claim(NamedTuple):
    effect_key: str
    task: str
    operation: str
    status: Outcome
    attempt: int = 1
    decided_by: str | None = None  # the person who settled it, if its outcome was unknown


def get(connection: Connection, effect_key: str) -> Claim | None:
    rows = connection.run(
        "SELECT task, operation, status, attempt, decided_by FROM perdure_effects WHERE effect_key = ?", effect_key
    )
    return next((Claim(effect_key, task, name, Outcome(status), *rest) for task, name, status, *rest in rows), None)


def take(claim: Claim, connection: Connection) -> None:
    """Raises Declined if another call holds the key, or if this call is known to have had its effect."""
    if not put(claim, connection):
        raise Declined


def put(claim: Claim, connection: Connection) -> bool:
    """Store the claim if the key is free, or is held by the same call and not settled."""
    connection.lock(TOPIC + claim.effect_key)
    return bool(
        connection.run(
            "INSERT INTO perdure_effects AS held VALUES (?, ?, ?, ?, ?, NULL) ON CONFLICT (effect_key) DO UPDATE SET "
            "task = excluded.task, operation = excluded.operation, status = excluded.status, "
            "attempt = excluded.attempt, decided_by = NULL "
            "WHERE held.status = 'FAILED' OR (held.operation = excluded.operation AND held.status <> 'SUCCEEDED') "
            "RETURNING 1",
            *(claim.effect_key, claim.task, claim.operation, claim.status.value, claim.attempt),
        )
    )


def update(claim: Claim, connection: Connection) -> None:
    """Record what came of the call that holds the key. What is settled stays so, unless the call has succeeded."""
    waiters.wake(connection, TOPIC + claim.effect_key)
    connection.run(
        "UPDATE perdure_effects SET status = ?, decided_by = ? WHERE effect_key = ? AND operation = ? "
        "AND (status IN ('RUNNING', 'UNKNOWN') OR (status = 'FAILED' AND ?))",
        *(claim.status.value, claim.decided_by, claim.effect_key, claim.operation, claim.status is Outcome.SUCCEEDED),
    )


def orphan(connection: Connection, task: str) -> None:
    """The task is being deleted, so nobody will learn what came of its running calls."""
    for key, name in connection.run(
        "SELECT effect_key, operation FROM perdure_effects WHERE task = ? AND status = 'RUNNING'", task
    ):
        update(Claim(key, task, name, Outcome.UNKNOWN), connection)
