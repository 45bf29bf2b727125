"""The fold: a task's state is its events, applied in order."""

from collections.abc import Callable
from typing import Any, TypeVar

from perdure.core import events as e
from perdure.core.codec import BadLog
from perdure.core.conversation import Conversation
from perdure.core.events import Outcome
from perdure.core.lineage import inherit
from perdure.core.notes import task_state
from perdure.core.operations import OPEN, Operation, Request
from perdure.core.state import ON_THE_CLOCK, State, Step
from perdure.core.status import WORKING, Status, allows
from perdure.core.text import shorten

TITLE_CHARACTERS = 80
_RECENT_TURNS = 10

E = TypeVar("E", bound=e.Event)
_Rule = Callable[[State, E, float], None]
_RULES: dict[type[e.Event], _Rule[Any]] = {}


def begin(task: str, event: e.Event, at: float, parent: State | None = None) -> State:
    """`parent` is the state at the event's `parent_seq`, if it has one."""
    if not isinstance(event, e.TaskCreated):
        raise BadLog("it does not begin with task_created")
    title = shorten(next(iter(event.prompt.strip().splitlines()), "").strip(), TITLE_CHARACTERS)
    title = title.replace("\0", "\ufffd")  # it goes into a text column
    conversation = Conversation(event.config.max_context_tokens)
    state = State(task, event.agent, event.user, event.prompt, title, event.config, at, at, conversation)
    state.parent, state.relation, state.status_since = event.parent, event.relation, at
    state.start_at = state.wake_at = event.start_at
    if parent is not None:
        inherit(state, parent)
    if event.prompt:
        state.conversation.say("user", event.prompt)
    return state


def apply(state: State, event: e.Event, at: float) -> None:
    if event.to is not None:
        _move(state, event.to, at)
    if rule := _RULES.get(type(event)):
        try:
            rule(state, event, at)
        except LookupError as error:
            raise BadLog(f"it refers to {error}, which the log does not have") from error
    state.seq += 1
    state.updated_at = at


def _move(state: State, status: Status, at: float) -> None:
    if not allows(state.status, status):
        raise BadLog(f"a task cannot go from {state.status} to {status}")
    if state.status in ON_THE_CLOCK:
        state.worked_s += max(at - state.clock_since, 0)
    state.status, state.status_since, state.parked = status, at, None
    state.wake_at = state.start_at if status in WORKING and (state.start_at or 0) > at else None
    if status not in WORKING and status is not Status.RECOVERING:
        state.pause_requested = False
    if status in (Status.CANCELLING, Status.CANCELLED, Status.COMPLETED):
        state.open_requests.clear()


def _on(kind: type[E]) -> Callable[[_Rule[E]], _Rule[E]]:
    return lambda rule: _RULES.setdefault(kind, rule)


# Status


@_on(e.Completed)
def _completed(state: State, event: e.Completed, at: float) -> None:
    state.result = event.result


@_on(e.Failed)
def _failed(state: State, event: e.Failed, at: float) -> None:
    state.failure = event


@_on(e.Recovered)
def _recovered(state: State, event: e.Recovered, at: float) -> None:
    state.recoveries += 1
    state.crashes += 1


@_on(e.RetryStarted)
def _retry_started(state: State, event: e.RetryStarted, at: float) -> None:
    state.failure, state.wake_at = None, event.wake_at
    if event.automatic:
        state.automatic_retries += 1
        return
    # A person's retry renews every allowance but tokens and money, or it would fail again at once.
    state.retries += 1
    state.automatic_retries = state.crashes = state.stage_turns = state.corrections = 0
    state.worked_s = 0
    if state.stage == "stopped":  # to retry a plan that was stopped is to try again what had failed
        state.stage = "between"
        if state.step and state.steps[state.step - 1].status == "FAILED":
            state.steps[state.step - 1].status = "PENDING"
    _forget_loops(state)


# Waiting


@_on(e.PauseRequested)
def _pause_requested(state: State, event: e.PauseRequested, at: float) -> None:
    state.pause_requested = True


@_on(e.Parked)
def _parked(state: State, event: e.Parked, at: float) -> None:
    state.wake_at, state.parked = event.wake_at, event
    if event.wakes_after is not None:
        state.recent_turns = []  # to look again after a sleep is no loop
    _wake_if_steered(state)


def _wake_if_steered(state: State) -> None:
    if state.parked and state.parked.wakes_after is not None and state.is_steered(state.parked.wakes_after):
        state.wake_at = state.parked = None


@_on(e.Woke)
def _woke(state: State, event: e.Woke, at: float) -> None:
    state.wake_at = state.parked = None


@_on(e.RequestOpened)
def _request_opened(state: State, event: e.RequestOpened, at: float) -> None:
    request = state.requests[event.request] = Request(event, at)
    if state.status is not Status.CANCELLING:
        state.open_requests[event.request] = request
    if event.operation:
        operation = state.operations[event.operation]
        operation.requests += (request,)
        if operation.status is Outcome.RUNNING and operation.interruption is None:  # it asks before it acts
            operation.status, operation.attempts = Outcome.NOT_STARTED, operation.attempts - 1


@_on(e.RequestSettled)
def _request_settled(state: State, event: e.RequestSettled, at: float) -> None:
    request = state.open_requests.pop(event.request)
    request.settled = event
    if event.decision not in ("happened", "not_happened") or not request.opened.about:
        return
    doubt = state.doubts.pop(request.opened.about, None)
    if doubt is None or doubt.status is not Outcome.UNKNOWN:  # its real result came first
        state.conversation.show_result(state.find(request.opened.about))
        return
    doubt.interruption = None
    if event.decision == "happened":
        doubt.status, doubt.output = (
            Outcome.SUCCEEDED,
            f"A person confirmed that it happened. {event.text or ''}".strip(),
        )
    elif doubt.id == request.opened.operation:
        doubt.status = Outcome.NOT_STARTED
    else:
        doubt.status, doubt.output = Outcome.FAILED, "A person confirmed that it did not happen."
    if doubt.id == request.opened.operation:  # its engine has waited for this
        doubt.told = (
            e.ToolCallFinished(doubt.id, doubt.status, doubt.output or "") if event.decision == "happened" else None
        )
    state.conversation.show_result(doubt)


# The conversation


@_on(e.ModelReplied)
def _model_replied(state: State, event: e.ModelReplied, at: float) -> None:
    all_failed = state.batch and all(each.status is not Outcome.SUCCEEDED for each in state.batch)
    state.failed_turns = state.failed_turns + 1 if all_failed else 0
    turn = state.conversation.turns + 1
    state.batch = [Operation(call.operation, call.call_id, call.tool, call.arguments, turn) for call in event.calls]
    for operation in state.batch:
        state.operations[operation.id] = operation
        state.call_ids.add(operation.call_id)
    state.conversation.add_turn(event, state.batch)
    state.recent_turns.append((event.text, state.batch))
    del state.recent_turns[:-_RECENT_TURNS]
    state.cut_off = event.finish == "length"
    state.answer = None if event.calls or state.cut_off else event.text
    state.usage += event.usage
    state.token_counts = (event.estimate, event.usage.input_tokens)
    state.replies += 1
    state.stage_turns += 1
    state.crashes = state.automatic_retries = 0


@_on(e.NoteAdded)
def _note_added(state: State, event: e.NoteAdded, at: float) -> None:
    state.conversation.say("note", event.text)
    if event.kind == "loop":
        state.loop_notes += 1
        state.recent_turns = []
    elif event.kind == "correction":
        state.corrections += 1
        state.answer, state.cut_off = None, False


@_on(e.MessageQueued)
def _message_queued(state: State, event: e.MessageQueued, at: float) -> None:
    state.queue[event.message] = event
    state.messages_sent = event.message
    _wake_if_steered(state)


@_on(e.MessageDelivered)
def _message_delivered(state: State, event: e.MessageDelivered, at: float) -> None:
    state.conversation.say("user", state.queue.pop(event.message).text)
    state.answer, state.stage_turns = None, 0
    _forget_loops(state)


@_on(e.ContextCompressed)
def _context_compressed(state: State, event: e.ContextCompressed, at: float) -> None:
    state.conversation = state.conversation.compressed(event, task_state(state))
    state.usage += event.usage


@_on(e.UsageAdded)
def _usage_added(state: State, event: e.UsageAdded, at: float) -> None:
    state.usage += event.usage


@_on(e.EngineNoted)
def _engine_noted(state: State, event: e.EngineNoted, at: float) -> None:
    state.memory |= event.values


@_on(e.Warned)
def _warned(state: State, event: e.Warned, at: float) -> None:
    state.warnings[event.code] = event.text


def _forget_loops(state: State) -> None:
    state.recent_turns, state.loop_notes, state.failed_turns = [], 0, 0


# Operations


@_on(e.ToolCallAdded)
def _tool_call_added(state: State, event: e.ToolCallAdded, at: float) -> None:
    call = event.call
    state.operations[call.operation] = operation = Operation(call.operation, call.call_id, call.tool, call.arguments, 0)
    state.batch = [*(each for each in state.batch if each.status in OPEN), operation]


@_on(e.ToolCallStarted)
def _tool_call_started(state: State, event: e.ToolCallStarted, at: float) -> None:
    operation = state.operations[event.operation]
    operation.status, operation.effect, operation.interruption = Outcome.RUNNING, event.effect, None
    operation.arguments = event.arguments or operation.arguments
    operation.started_at, operation.finished_at = at, None
    operation.attempts += 1


@_on(e.ChildStarted)
def _child_started(state: State, event: e.ChildStarted, at: float) -> None:
    operation = state.operations[event.operation]
    operation.status, operation.started_at, operation.attempts = Outcome.RUNNING, at, 1
    state.children[event.operation], state.parked = event.child, None
    state.children_started += 1


@_on(e.ToolCallInterrupted)
def _tool_call_interrupted(state: State, event: e.ToolCallInterrupted, at: float) -> None:
    operation = state.operations[event.operation]
    operation.interruption, operation.finished_at = event, operation.finished_at or at
    operation.effect = event.effect or operation.effect


@_on(e.ToolCallFinished)
def _tool_call_finished(state: State, event: e.ToolCallFinished, at: float) -> None:
    operation = state.operations[event.operation]
    operation.status, operation.output = event.outcome, event.output
    if event.late:
        # The model still believes it UNKNOWN, so a success stays a doubt until a repeat is answered from it.
        operation.interruption, operation.finished_at = None, at
        if event.outcome is Outcome.FAILED:
            state.doubts.pop(operation.id, None)
        return
    operation.finished_at = operation.finished_at or at
    state.finish(event)
    if event.outcome is not Outcome.UNKNOWN:
        state.crashes = 0


# Plans


@_on(e.StageStarted)
def _stage_started(state: State, event: e.StageStarted, at: float) -> None:
    _enter(state, event.stage, event.text)


@_on(e.PlanConfirmed)
def _plan_confirmed(state: State, event: e.PlanConfirmed, at: float) -> None:
    for step in state.steps:
        if step.status == "PENDING":
            step.status = "SKIPPED"
    state.steps += map(Step, event.steps)
    state.goal, state.criteria = event.goal, event.criteria or state.criteria
    _enter(state, "between", None)


@_on(e.StepStarted)
def _step_started(state: State, event: e.StepStarted, at: float) -> None:
    state.steps[event.step - 1].status, state.step = "RUNNING", event.step
    _enter(state, "step", event.text)


@_on(e.StepFinished)
def _step_finished(state: State, event: e.StepFinished, at: float) -> None:
    state.steps[event.step - 1].status = event.outcome
    _enter(state, "between", None)


def _enter(state: State, stage: e.Stage, instruction: str | None) -> None:
    state.stage, state.instruction = stage, instruction
    state.stages[stage] += 1
    state.answer, state.batch, state.recent_turns = None, [], []
    state.stage_turns = state.corrections = 0
    if instruction:
        state.conversation.say("note", instruction)
