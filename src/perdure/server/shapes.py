"""What the routes take and give, for validation and for the OpenAPI schema."""

from typing import Annotated, Any, Generic, Literal, NotRequired, TypeVar

from msgspec import Meta
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from perdure.core.events import Outcome, RequestKind, StepStatus
from perdure.core.status import Status

T = TypeVar("T")
Id = Annotated[str, Meta(pattern="^[a-z0-9]{1,64}$")]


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


class Page(TypedDict, Generic[T]):
    items: list[T]
    next: str | None


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


class Step(TypedDict):
    title: str
    status: StepStatus


class Operation(TypedDict):
    id: str
    tool: str
    call_id: str
    effect: str | None
    status: Outcome
    attempts: int
    arguments: str
    output: str | None
    turn: int
    started_at: str | None
    finished_at: str | None


class Request(TypedDict):
    id: str
    task: str
    kind: RequestKind
    text: str
    options: list[str]
    operation: str | None
    arguments: Any
    created_at: str
    expires_at: str | None
    agent: NotRequired[str]
    title: NotRequired[str]


class Task(TypedDict):
    id: str
    agent: str
    user: str | None
    title: str
    status: Status
    phase: str
    reason: str | None
    error: str | None
    result: Any
    seq: int
    retries: int
    recoveries: int
    unknowns: int
    created_at: str
    updated_at: str
    finished_at: str | None
    wake_at: str | None
    worker: str | None
    parent: str | None
    relation: str | None
    quarantined: bool
    usage: Usage
    requests: list[Request]
    config: NotRequired[dict[str, Any] | None]
    steps: NotRequired[list[Step]]
    operations: NotRequired[list[Operation]]
    queued: NotRequired[list[dict[str, Any]]]
    warnings: NotRequired[list[str]]


class Stream(TypedDict):
    id: int
    cursor: int


class Check(TypedDict):
    status: Status
    seq: int
    asking: bool
    stream: Stream | None
