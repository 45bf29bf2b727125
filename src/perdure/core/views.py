"""A task as lists and people see it: the summary that the store's index keeps, and the public JSON."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, cast, overload

import msgspec
from msgspec import Struct

from perdure.core import shapes
from perdure.core.events import Outcome, Record
from perdure.core.messages import Usage
from perdure.core.operations import Operation, Request
from perdure.core.secrets import mask
from perdure.core.state import State
from perdure.core.status import CLAIMABLE, ENDED, WORKING, Status
from perdure.core.text import shorten

JOURNAL_LENGTH = 200
ARGUMENT_CHARACTERS = 512
OUTPUT_CHARACTERS = 256


class Index(Struct, frozen=True):
    """The columns that tasks are searched by. They seldom change, so most commits leave them alone."""

    status: Status
    ready_at: float | None  # when it can be claimed
    expires_at: float | None  # its earliest deadline
    asking: bool
    finished_at: float | None


class Summary(Struct, frozen=True, omit_defaults=True):
    """What a list shows of a task, beside the columns of its row."""

    phase: str
    updated_at: float
    usage: Usage
    reason: str | None = None
    error: str | None = None
    result: Any = None
    retries: int = 0
    recoveries: int = 0
    wake_at: float | None = None
    requests: list[Any] = []  # of `shapes.Request`; a list must not fail on one that another release wrote
    unknowns: int = 0


class Row(Struct):
    """A task's row in the store."""

    id: str
    agent: str
    user: str | None
    title: str
    parent: str | None
    relation: str | None
    created_at: float
    status: str
    finished_at: float | None
    seq: int
    epoch: int
    worker: str | None
    quarantine: str | None
    summary: bytes


def index_of(state: State) -> Index:
    ended = state.status in ENDED
    asking = bool(state.open_requests) and not ended
    is_ready = state.status in CLAIMABLE and not asking and not state.awaits_children
    ready_at = (state.wake_at or state.created_at) if is_ready else None
    expires_at = state.deadline
    if asking:
        deadlines = [expires_at, *(request.opened.expires_at for request in state.open_requests.values())]
        expires_at = min(filter(None, deadlines), default=None)
    return Index(state.status, ready_at, expires_at, asking, state.status_since if ended else None)


def summary_of(state: State) -> Summary:
    failure = state.failure if state.status is Status.FAILED else None
    return Summary(
        phase_of(state),
        state.updated_at,
        state.usage,
        failure.reason if failure else None,
        failure.error if failure else None,
        state.result,
        state.retries,
        state.recoveries,
        state.wake_at,
        [] if state.status in ENDED else [request_json(state, each) for each in state.open_requests.values()],
        sum(each.status is Outcome.UNKNOWN for each in state.doubts.values()) if state.doubts else 0,
    )


def phase_of(state: State) -> str:
    if state.status in ENDED or state.status is Status.PAUSED:
        return state.status.lower()
    if state.open_requests:
        kind = next(iter(state.open_requests.values())).opened.kind
        return f"awaiting_{kind}_confirmation" if kind in ("plan", "spec") else "awaiting_user_input"
    if state.status is Status.PENDING or state.wake_at is not None:
        return "idle"
    if state.drafting:
        return "planning"
    if state.has_open_calls:
        return "acting"
    return "observing" if state.batch else "responding"


def row_json(row: Row) -> shapes.TaskSummary:
    """A task as lists give it."""
    try:
        summary = msgspec.json.decode(row.summary, type=Summary)
    except msgspec.DecodeError:  # the log is the truth, and one damaged row must not stop a list
        summary = Summary("idle", row.created_at, Usage(), error="Its summary is damaged; `show` reads its log.")
    return {
        "id": row.id,
        "agent": row.agent,
        "user": row.user,
        "title": row.title,
        "status": cast(shapes.TaskStatus, row.status),
        "phase": summary.phase,
        "reason": summary.reason,
        "error": row.quarantine or summary.error,
        "result": summary.result,
        "seq": row.seq,
        "retries": summary.retries,
        "recoveries": summary.recoveries,
        "unknowns": summary.unknowns,
        "created_at": iso(row.created_at),
        "updated_at": iso(summary.updated_at),
        "finished_at": iso(row.finished_at),
        "wake_at": iso(summary.wake_at),
        "worker": row.worker,
        "parent": row.parent,
        "relation": row.relation,
        "quarantined": row.quarantine is not None,
        "usage": cast(shapes.Usage, msgspec.structs.asdict(summary.usage)),
        "requests": [] if row.quarantine else summary.requests,
    }


def task_json(row: Row, state: State) -> shapes.TaskDetails:
    """A task in full."""
    older: Iterable[Operation] = islice(state.operations.values(), max(0, len(state.operations) - JOURNAL_LENGTH))
    latest = list(islice(reversed(state.operations.values()), JOURNAL_LENGTH))[::-1]
    older = chain((each for name, each in state.doubts.items() if name in state.inherited), older)
    unresolved = [each for each in older if each.status in (Outcome.RUNNING, Outcome.UNKNOWN)]
    summary = msgspec.json.encode(summary_of(state))
    return {
        **row_json(msgspec.structs.replace(row, status=state.status.value, seq=state.seq, summary=summary)),
        "config": _plain(state.settings),
        "steps": [{"title": step.title, "status": step.status} for step in state.steps],
        "operations": [operation_json(state, each) for each in unresolved + latest],
        "queued": [{"text": each.text, "steer": each.steer} for each in state.queue.values()],
        "warnings": list(state.warnings.values()),
    }


def operation_json(state: State, operation: Operation) -> shapes.Operation:
    # An interrupted call stays RUNNING in the fold, so that whoever runs the task next deals with it.
    is_left = operation.status is Outcome.RUNNING and operation.interruption and state.status not in WORKING
    return {
        "id": operation.id,
        "tool": operation.tool,
        "call_id": operation.call_id,
        "effect": operation.effect and operation.effect.value,
        "status": (Outcome.UNKNOWN if is_left else operation.status).value,
        "attempts": operation.attempts,
        "arguments": masked(operation.arguments, ARGUMENT_CHARACTERS),
        "output": None if operation.output is None else masked(operation.output, OUTPUT_CHARACTERS),
        "turn": operation.turn,
        "started_at": iso(operation.started_at),
        "finished_at": iso(operation.finished_at),
    }


def request_json(state: State, request: Request) -> shapes.Request:
    opened = request.opened
    return {
        "id": opened.request,
        "task": state.id,
        "kind": opened.kind,
        "text": opened.text,
        "options": list(opened.options),
        "operation": opened.operation,
        "arguments": opened.arguments,
        "created_at": iso(request.at),
        "expires_at": iso(opened.expires_at),
    }


def event_json(record: Record) -> shapes.Event:
    fields = _plain(msgspec.structs.asdict(record.event))
    fields.update((name, iso(value)) for name, value in fields.items() if name.endswith("_at"))
    kind = record.event.__struct_config__.tag
    place = {"seq": record.seq, "at": iso(record.at), "type": kind, "status": record.status.value}
    return {**place, **fields}


def masked(text: str, characters: int) -> str:
    # Mask a margin too, so that a secret which straddles the cut is still recognised.
    return shorten(mask(text[: characters + 200]), characters)


@overload
def iso(at: float) -> str: ...
@overload
def iso(at: float | None) -> str | None: ...
def iso(at: float | None) -> str | None:
    return None if at is None else datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _plain(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))
