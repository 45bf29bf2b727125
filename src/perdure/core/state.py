"""Everything that is known of a task. Only the fold changes it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from perdure.core.conversation import Conversation
from perdure.core.effects import Effect
from perdure.core.events import Failed, MessageQueued, Outcome, Parked, Relation, Stage, StepStatus, ToolCallFinished
from perdure.core.messages import Usage
from perdure.core.operations import OPEN, Operation, Request
from perdure.core.settings import Settings
from perdure.core.status import WORKING, Status

ON_THE_CLOCK = WORKING | {Status.RETRYING}


@dataclass(slots=True)
class Step:
    title: str
    status: StepStatus = "PENDING"


@dataclass(slots=True)
class State:
    id: str
    agent: str
    user: str | None
    prompt: str
    title: str
    settings: Settings
    created_at: float
    updated_at: float
    conversation: Conversation
    parent: str | None = None
    relation: Relation | None = None
    start_at: float | None = None
    seq: int = 1

    status: Status = Status.PENDING
    status_since: float = 0
    worked_s: float = 0  # up to `status_since`
    wake_at: float | None = None
    parked: Parked | None = None
    pause_requested: bool = False
    result: Any = None
    failure: Failed | None = None
    memory: dict[str, Any] = field(default_factory=dict)  # the engine's
    warnings: dict[str, str] = field(default_factory=dict)

    retries: int = 0
    recoveries: int = 0
    automatic_retries: int = 0  # in a row
    crashes: int = 0  # since the last progress

    operations: dict[str, Operation] = field(default_factory=dict)
    inherited: dict[str, Operation] = field(default_factory=dict)  # from the tasks that it goes on from
    children: dict[str, str] = field(default_factory=dict)  # those that have not ended, by operation
    children_started: int = 0
    call_ids: set[str] = field(default_factory=set)
    batch: list[Operation] = field(default_factory=list)  # the calls of the stage's latest turn
    doubts: dict[str, Operation] = field(default_factory=dict)  # unsafe calls that the model last heard were UNKNOWN
    requests: dict[str, Request] = field(default_factory=dict)
    open_requests: dict[str, Request] = field(default_factory=dict)
    queue: dict[int, MessageQueued] = field(default_factory=dict)
    messages_sent: int = 0

    usage: Usage = field(default_factory=Usage)
    replies: int = 0
    token_counts: tuple[int, int] = (0, 0)  # of the latest request: as estimated, and as reported
    answer: str | None = None  # the reply that ended the stage, if one has
    cut_off: bool = False  # the latest reply hit the output limit

    stage: Stage = "work"
    stages: Counter[Stage] = field(default_factory=Counter)
    instruction: str | None = None  # what the model was told when the stage began
    stage_turns: int = 0
    corrections: int = 0  # in this stage
    goal: str | None = None
    steps: list[Step] = field(default_factory=list)
    step: int | None = None  # the latest that started, counted from 1
    criteria: tuple[str, ...] = ()

    recent_turns: list[tuple[str, list[Operation]]] = field(default_factory=list)  # a few, since the last loop note
    loop_notes: int = 0
    failed_turns: int = 0  # in a row before the latest

    @property
    def drafting(self) -> bool:
        return self.stage in ("draft", "redraft") or (self.goal is None and self.settings.mode in ("plan", "spec"))

    @property
    def has_open_calls(self) -> bool:
        return not OPEN.isdisjoint([operation.status for operation in self.batch])

    @property
    def deadline(self) -> float | None:
        """When the task's time is up, if its clock is running."""
        if self.settings.timeout is None or self.status not in ON_THE_CLOCK:
            return None
        return self.clock_since + self.settings.timeout - self.worked_s

    @property
    def clock_since(self) -> float:
        """A task that is resumed before its start is RUNNING, but has not begun."""
        return max(self.status_since, self.start_at or 0)

    @property
    def awaits_children(self) -> bool:
        return bool(self.children) and self.parked is not None

    def is_steered(self, after: int) -> bool:
        return any(message.steer and number > after for number, message in self.queue.items())

    def find(self, operation: str) -> Operation:
        return self.operations.get(operation) or self.inherited[operation]

    def finish(self, result: ToolCallFinished) -> None:
        operation = self.operations[result.operation]
        operation.status, operation.output, operation.told = result.outcome, result.output, result
        self.conversation.show_result(operation)
        self.doubts.pop(result.same_as or "", None)
        self.children.pop(operation.id, None)
        if result.outcome is Outcome.UNKNOWN and operation.effect is Effect.UNSAFE:
            self.doubts[operation.id] = operation

    def request_id(self) -> str:
        """The id that the next request gets."""
        return f"{self.id}-r{len(self.requests) + 1}"

    def operation_id(self, offset: int = 0) -> str:
        """The id that the next operation gets."""
        return f"{self.id}-op{len(self.operations) + 1 + offset}"
