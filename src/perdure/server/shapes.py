"""What the routes take and give, for validation and for the OpenAPI schema."""

from typing import Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from perdure.core.shapes import Operation, Step, TaskSummary


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Submission(_Body):
    agent: str
    prompt: str
    key: str | None = None
    mode: str | None = None
    user: str | None = None
    at: str | None = None


class Timetable(_Body):
    agent: str
    prompt: str
    cron: str
    zone: str | None = None
    name: str | None = None
    mode: str | None = None
    user: str | None = None


class Fork(_Body):
    prompt: str | None = None
    at_seq: int | None = None
    model: str | None = None


class Message(_Body):
    text: str
    steer: bool = False


class Verdict(_Body):
    decision: Literal["approve", "reject", "answer", "happened", "not_happened"]
    text: str | None = None


class Problem(TypedDict):
    title: str
    status: int
    detail: str


class Task(TaskSummary):
    """A list leaves out the fields that are not required."""

    config: NotRequired[dict[str, Any] | None]
    steps: NotRequired[list[Step]]
    operations: NotRequired[list[Operation]]
    queued: NotRequired[list[dict[str, Any]]]
    warnings: NotRequired[list[str]]
