"""The types of what Python's API returns. Those of JSON are TypedDicts, so the values are plain dicts."""

from perdure.api.blocking import BlockingSchedules, BlockingTask
from perdure.core.shapes import (
    Event,
    Operation,
    QueuedMessage,
    Request,
    Schedule,
    Step,
    TaskDetails,
    TaskSummary,
    Usage,
    Worker,
)

__all__ = [
    "BlockingSchedules",
    "BlockingTask",
    "Event",
    "Operation",
    "QueuedMessage",
    "Request",
    "Schedule",
    "Step",
    "TaskDetails",
    "TaskSummary",
    "Usage",
    "Worker",
]
