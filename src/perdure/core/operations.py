"""An operation is one tool call, over all its attempts; a request is one question to a person."""

from dataclasses import dataclass
from typing import Any

import msgspec

from perdure.core.effects import Effect
from perdure.core.events import (
    Outcome,
    RequestKind,
    RequestOpened,
    RequestSettled,
    ToolCallFinished,
    ToolCallInterrupted,
)

OPEN = frozenset({Outcome.NOT_STARTED, Outcome.RUNNING})

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(slots=True)
class Request:
    opened: RequestOpened
    at: float
    settled: RequestSettled | None = None


class Operation(msgspec.Struct, gc=False):
    id: str
    call_id: str
    tool: str
    arguments: str
    turn: int
    status: Outcome = Outcome.NOT_STARTED
    effect: Effect | None = None  # as recorded when it last started
    attempts: int = 0
    output: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    interruption: ToolCallInterrupted | None = None  # of the latest attempt
    requests: tuple[Request, ...] = ()
    told: ToolCallFinished | None = None  # the result that its engine went on from

    @property
    def may_be_alive(self) -> bool:
        return self.interruption is not None and not self.interruption.ended

    @property
    def took_s(self) -> float | None:
        return None if self.started_at is None or self.finished_at is None else self.finished_at - self.started_at

    def decision(self, kind: RequestKind) -> RequestSettled | None:
        """What was decided on its latest request of this kind."""
        return next((each.settled for each in reversed(self.requests) if each.opened.kind == kind), None)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in the text, or None if it is not one."""
    try:
        return _decode_object(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def given_up(operation: Operation, cause: str) -> ToolCallFinished:
    """The result of a call that began, and of which no more will be found out."""
    if operation.effect in (Effect.READ, None):
        return ToolCallFinished(operation.id, Outcome.FAILED, f"The call did not finish: {cause}.")
    advice = (
        "It is safe to repeat."
        if operation.effect is Effect.IDEMPOTENT
        else "Verify what happened before you do anything that depends on it, and do not simply repeat it."
    )
    text = f"The outcome of this call is UNKNOWN: {cause}. It may or may not have taken effect. {advice}"
    return ToolCallFinished(operation.id, Outcome.UNKNOWN, text)
