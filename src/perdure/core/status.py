"""The statuses of a task, and the one table that rules every change between them.

The fold refuses an event that takes an edge which is not here, and every write is folded before it is
stored, so no other path can change a status. CANCELLING stands between live work and CANCELLED because
"stopped" may be reported only when the work is gone; the direct edges are for a task that no worker holds.
"""

from enum import StrEnum


class Status(StrEnum):
    PENDING = "PENDING"
    PLANNING = "PLANNING"
    RUNNING = "RUNNING"
    WAITING_USER = "WAITING_USER"
    PAUSED = "PAUSED"
    CANCELLING = "CANCELLING"
    RECOVERING = "RECOVERING"
    RETRYING = "RETRYING"
    FAILED = "FAILED"
    COMPLETED = "COMPLETED"
    CANCELLED = "CANCELLED"


EDGES: dict[Status, frozenset[Status]] = {
    Status(source): frozenset(map(Status, targets.split()))
    for source, targets in {
        "PENDING": "PLANNING RUNNING FAILED CANCELLED",
        "PLANNING": "RUNNING WAITING_USER PAUSED CANCELLING RECOVERING FAILED CANCELLED",
        "RUNNING": "PLANNING WAITING_USER PAUSED CANCELLING RECOVERING COMPLETED FAILED",
        "WAITING_USER": "RUNNING PAUSED CANCELLING RECOVERING FAILED",
        "PAUSED": "RUNNING CANCELLING RECOVERING FAILED",
        "CANCELLING": "CANCELLED FAILED",
        "RECOVERING": "RUNNING CANCELLING FAILED",
        "RETRYING": "RUNNING CANCELLING FAILED",
        "FAILED": "RETRYING CANCELLED",
        "COMPLETED": "",
        "CANCELLED": "",
    }.items()
}

WORKING = frozenset({Status.PLANNING, Status.RUNNING})
CLAIMABLE = WORKING | {Status.PENDING, Status.RETRYING, Status.RECOVERING}
RUNNABLE = CLAIMABLE | {Status.WAITING_USER}  # a task that waits for a person may also wait for a time or a child
ENDED = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELLED})


def allows(source: Status, target: Status) -> bool:
    return target in EDGES[source]
