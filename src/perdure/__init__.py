"""Perdure: a durable task runtime for LLM agents."""

from perdure.api.agent import Agent
from perdure.api.blocking import BlockingRuntime
from perdure.api.runtime import Runtime
from perdure.api.task import Task
from perdure.core.errors import (
    ConfigError,
    NotFound,
    PerdureError,
    Quarantined,
    Refused,
    StopTimeout,
    StoreError,
    TaskCancelled,
    TaskFailed,
)
from perdure.core.files import File
from perdure.engines.function import TaskContext
from perdure.tools.context import ToolContext
from perdure.tools.failures import ToolError
from perdure.tools.tool import NOT_HAPPENED, tool
from perdure.tools.waiting import WaitFor

__all__ = [
    "NOT_HAPPENED",
    "Agent",
    "BlockingRuntime",
    "ConfigError",
    "File",
    "NotFound",
    "PerdureError",
    "Quarantined",
    "Refused",
    "Runtime",
    "StopTimeout",
    "StoreError",
    "Task",
    "TaskCancelled",
    "TaskContext",
    "TaskFailed",
    "ToolContext",
    "ToolError",
    "WaitFor",
    "tool",
]
