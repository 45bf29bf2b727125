"""The types of what Python's API returns. Those of JSON are TypedDicts, so the values are plain dicts."""

from perdure.api.blocking import BlockingSchedules, BlockingTask
from perdure.core.shapes import (
    Erased,
    Event,
    FileInfo,
    Message,
    Operation,
    QueuedMessage,
    Request,
    Schedule,
    Signal,
    Step,
    TaskDetails,
    TaskSummary,
    Usage,
    WaitsFor,
    Worker,
)

__all__ = [
    "BlockingSchedules",
    "BlockingTask",
    "Erased",
    "Event",
    "FileInfo",
    "Message",
    "Operation",
    "QueuedMessage",
    "Request",
    "Schedule",
    "Signal",
    "Step",
    "TaskDetails",
    "TaskSummary",
    "Usage",
    "WaitsFor",
    "Worker",
]
