"""The events that take a task from one status to the next. These are pure: `amend` and `commit` store them."""

from collections.abc import Iterator

from perdure.core import events as e
from perdure.core.errors import Refused
from perdure.core.events import Event, Outcome
from perdure.core.notes import resume_note, retry_note
from perdure.core.operations import Operation, given_up
from perdure.core.state import State
from perdure.core.status import ENDED, WORKING, Status
from perdure.core.text import one_line

MAX_RETRIES = 3
MAX_CRASHES = 5
MAX_QUEUED = 100

_BEFORE_WORK = (Status.PENDING, Status.RETRYING, Status.RECOVERING)


def starting(state: State, now: float) -> Iterator[Event]:
    if state.open_requests or state.awaits_children or (state.wake_at or now) > now:
        return
    if state.status is Status.PENDING and state.drafting:
        yield e.Planning()
    elif state.status in _BEFORE_WORK:
        yield e.Running()
    elif state.status in WORKING and state.wake_at is not None:
        yield e.Woke()


def pausing(state: State, is_held: bool, by: str | None) -> Iterator[Event]:
    if state.pause_requested:
        raise Refused(f"Task {state.id} is {state.status}, and pauses already, as soon as its running call ends.")
    if state.status in (*ENDED, Status.PAUSED, Status.CANCELLING) or awaits_recovery(state):
        raise refusal(state, "paused")
    if state.status in _BEFORE_WORK:
        yield e.Running()
    yield e.PauseRequested(by)
    if not is_held or state.status is Status.WAITING_USER:
        yield e.Paused()


def resuming(state: State, by: str | None) -> Iterator[Event]:
    if request := awaits_recovery(state):
        yield e.RequestSettled(request, "approve", by=by)
        yield resume_note(state, "The task's worker was lost, and a person has told it to go on.")
    elif state.status is Status.PAUSED:
        yield resume_note(state, "The task was paused, and has been resumed.")
    else:
        raise refusal(state, "resumed")
    yield e.Running()
    if state.open_requests:
        yield e.WaitingUser()


def cancelling(state: State, is_held: bool, by: str | None) -> Iterator[Event]:
    if state.status in (Status.CANCELLING, Status.COMPLETED, Status.CANCELLED):
        raise refusal(state, "cancelled again" if state.status is not Status.COMPLETED else "cancelled")
    if state.status is Status.FAILED and is_held:
        raise Refused(f"Task {state.id} is FAILED, but a call of it still runs. Cancel it when that has ended.")
    if is_held and state.status is Status.PENDING:
        yield e.Running()
    if is_held or state.status not in (Status.PENDING, Status.PLANNING, Status.FAILED):
        yield e.Cancelling(by)
    if not is_held:
        yield from cancelled(state, by=by)


def cancelled(state: State, *, unconfirmed: bool = False, by: str | None = None) -> Iterator[Event]:
    if state.children and state.status is Status.CANCELLING:  # the last of them to end finishes the change
        return
    for operation in _running(state):
        unconfirmed |= operation.interruption is None
        yield given_up(operation, "the task was cancelled")
    unconfirmed |= any(operation.may_be_alive for operation in state.operations.values())
    yield e.Cancelled(unconfirmed, by)


def retrying(state: State) -> Iterator[Event]:
    if state.status is not Status.FAILED or state.failure is None:
        raise refusal(state, "retried")
    if state.relation == "child":  # it would work on where its parent's cancel and budget no longer reach
        raise Refused(f"Task {state.id} is FAILED, and its parent {state.parent} goes on from that. Fork it instead.")
    if state.retries >= MAX_RETRIES:
        raise Refused(f"Task {state.id} is FAILED, and has had its {MAX_RETRIES} retries. Cancel it, or fork it.")
    error = state.failure.error
    yield e.RetryStarted()
    yield retry_note(state, error)
    if state.open_requests:
        yield from (e.Running(), e.WaitingUser())


def sending(state: State, text: str, steer: bool, by: str | None) -> Iterator[Event]:
    if state.status in (*ENDED, Status.CANCELLING):
        raise refusal(state, "sent a message")
    if len(state.queue) >= MAX_QUEUED:
        raise Refused(f"Task {state.id} has {MAX_QUEUED} messages queued already. Wait until it has read some.")
    answered = [name for name, request in state.open_requests.items() if request.opened.is_async]
    yield e.MessageQueued(state.messages_sent + 1, text, steer or bool(answered), by)
    yield from (e.RequestSettled(name, "answer", text, by) for name in answered)
    if answered and state.status is Status.WAITING_USER and not state.open_requests:
        yield e.Running()


def delivering(state: State, *, answer_has_ended: bool) -> Iterator[Event]:
    """All steering messages; or, when there are none and the answer has ended, the next that waits."""
    due = [number for number, message in state.queue.items() if message.steer]
    yield from map(e.MessageDelivered, due or list(state.queue)[: int(answer_has_ended)])


def recovering(state: State, worker: str, is_gone: bool) -> Iterator[Event]:
    """What follows the loss of a task's holder. `is_gone` says that its processes were seen to have ended."""
    for operation in list(state.operations.values()):
        before = operation.interruption
        if before is None and operation.status is Outcome.RUNNING and operation.effect is not None:
            yield e.ToolCallInterrupted(operation.id, "its worker was lost", is_gone, worker)
        elif before and not before.ended and before.worker == worker and is_gone:
            yield e.ToolCallInterrupted(operation.id, before.cause, True, worker)
    if state.status is Status.CANCELLING:
        yield from cancelled(state, unconfirmed=not is_gone)
    elif state.status in WORKING:
        yield e.Recovered(worker)
        yield from _applying_policy(state)


def _applying_policy(state: State) -> Iterator[Event]:
    if state.pause_requested:
        yield from (e.Running(), e.Paused())
    elif state.settings.recovery == "fail":
        yield e.Failed("worker_lost", f"Its worker was lost {_place(state)}.")
    elif state.crashes >= MAX_CRASHES:
        yield e.Failed("crash_loop", f"Its worker was lost {MAX_CRASHES} times in a row, last {_place(state)}.")
    elif state.settings.recovery == "manual":
        text = f"The task's worker was lost {_place(state)}. Should it go on?"
        operation = next((each.id for each in _running(state)), None)
        yield e.RequestOpened(state.request_id(), "recovery", text, ("continue", "cancel"), operation)
    else:
        yield resume_note(state, "The task's worker was lost, and another has taken over.")
        if state.open_requests:
            yield from (e.Running(), e.WaitingUser())


def awaits_recovery(state: State) -> str | None:
    """The request that holds a task under the manual policy."""
    if state.status is not Status.RECOVERING:
        return None
    return next((name for name, each in state.open_requests.items() if each.opened.kind == "recovery"), None)


def refusal(state: State, done: str) -> Refused:
    task = state.id
    advice = {
        Status.COMPLETED: f'To go on from it: perdure send {task} "..."',
        Status.CANCELLED: f'To go on from it: perdure send {task} "..."',
        Status.FAILED: f"To try again: perdure retry {task}",
        Status.PAUSED: f"To go on: perdure resume {task}",
        Status.WAITING_USER: "To see what it waits for: perdure inbox",
        Status.CANCELLING: "It ends as soon as its work has stopped.",
    }.get(state.status, f"To go on: perdure {'resume' if awaits_recovery(state) else 'attach'} {task}")
    return Refused(f"Task {task} is {state.status}, so it cannot be {done}. {advice}")


def _running(state: State) -> list[Operation]:
    return [operation for operation in state.operations.values() if operation.status is Outcome.RUNNING]


def _place(state: State) -> str:
    step = f" in step {state.step}" if state.stage == "step" else ""
    calls = ", ".join(f"{each.tool}({one_line(each.arguments, 80)})" for each in _running(state))
    return f"during {calls}{step}" if calls else f"between calls{step}"
