"""The SQL for signals. A name fires once, and keeps its first value."""

from typing import NamedTuple

from perdure.store import waiters
from perdure.store.dialect import Connection

KEPT_S = 30 * 86400
TOPIC = "signal "


class Signal(NamedTuple):
    name: str
    at: float
    value: bytes  # JSON


def fire(connection: Connection, signal: Signal) -> Signal:
    """Gives the signal that stands: this one, or an earlier one of its name."""
    expired = signal.at - KEPT_S
    with connection.transaction():
        waiters.wake(connection, TOPIC + signal.name)
        if (first := get(connection, signal.name, expired)) is not None:
            return first
        connection.run("DELETE FROM perdure_signals WHERE name = ?", signal.name)
        connection.run("INSERT INTO perdure_signals (name, at, value) VALUES (?, ?, ?)", *signal)
        forget(connection, expired, limit=10)  # more than one, so that the table shrinks again after a busy month
    return signal


def get(connection: Connection, name: str, since: float) -> Signal | None:
    rows = connection.run("SELECT name, at, value FROM perdure_signals WHERE name = ? AND at >= ?", name, since)
    return Signal(*rows[0]) if rows else None


def forget(connection: Connection, before: float, limit: int) -> None:
    """Delete old signals, but none that a task has yet to hear of."""
    connection.run(
        "DELETE FROM perdure_signals WHERE name IN (SELECT name FROM perdure_signals WHERE at < ? AND NOT EXISTS "
        f"(SELECT 1 FROM perdure_waiters WHERE topic = '{TOPIC}' || name AND due IS NOT NULL) "
        "ORDER BY at LIMIT ? FOR UPDATE SKIP LOCKED)",
        *(before, limit),
    )
