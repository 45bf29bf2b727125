"""The four modes, as stages that follow one another. Every stage that the model takes part in is a build loop.

    build     work
    reflect   work, review (N times)
    plan      draft, step (each), summary
    spec      draft, step (each), check, summary; with one rework and a second check if criteria are unmet

The first step that fails leads to a redraft. After that, and after the rework, a person decides.
"""

from collections.abc import Callable, Iterator

from perdure.core import events as e
from perdure.core.errors import TaskFailed
from perdure.core.events import Event, Outcome, Stage
from perdure.core.operations import Request
from perdure.core.requests import opening
from perdure.core.state import State
from perdure.core.status import Status
from perdure.engines.orchestrator import plans
from perdure.runtime.calls.actions import Action

MAX_CORRECTIONS = 3
WAYS_OUT = ("try again", "skip", "stop")

_DRAFT = (
    "[PLAN] Change nothing yet: only tools that read will run. Find out what you need, then call {}. "
    "A person must approve it before the work begins."
)
_REDRAFT = "[REPLAN] Step {} failed: {}. Call propose_plan with the work that is left. Do not repeat finished steps."
_STEP = (
    "[STEP {}] {}\nDo this step and no other. When it is done, say in text what you did. "
    "If it cannot be done, call give_up_step."
)
_CHECK = "[CHECK] Verify each acceptance criterion. If all are met, say so in text; if not, call report_unmet.\n- {}"
_REWORK = "[REWORK] These criteria are not met: {}. Mend that, then say in text what you changed."
_SUMMARY = "[SUMMARY] The steps are over. Give the final answer: what was done, and anything that was not."
_REVIEW = (
    "[REVIEW {} of {}] Review your answer against the task: look for errors, gaps and claims that you did not check. "
    "Then give the whole answer again, revised where it needs to be, and nothing else."
)
_CUT_OFF = "Your reply was cut off at the output limit, so it does not count. Give a shorter one, or split the work."


def advancing(state: State, now: float) -> Iterator[Event]:
    """Go from stage to stage until the model or a person has the next move, or the task has its answer."""
    seq = 0
    while state.seq != seq and not state.open_requests:
        seq = state.seq
        yield from _NEXT.get(state.stage, _stay)(state, now)
    if state.cut_off and not state.batch:
        yield e.NoteAdded("correction", _CUT_OFF)
    if state.drafting != (state.status is Status.PLANNING):
        yield e.Planning() if state.drafting else e.Running()


def check(state: State) -> None:
    """Raise TaskFailed if the stage may take no further turn."""
    if state.stage == "stopped":
        raise TaskFailed(
            "plan_failed", f"The plan was stopped. {_trouble(state).opened.text.partition(' What now?')[0]}"
        )
    if state.corrections > MAX_CORRECTIONS and state.drafting:
        raise TaskFailed("plan_failed", f"The model was asked {MAX_CORRECTIONS + 1} times, and proposed no plan.")
    if state.corrections > MAX_CORRECTIONS:
        raise TaskFailed("model_error", "The model's replies keep being cut off. Raise its max_output_tokens.")
    if state.stage_turns >= state.settings.max_iterations:
        raise TaskFailed(
            "max_iterations", f"The model took {state.stage_turns} turns (max_iterations) and did not finish."
        )


def _stay(state: State, now: float) -> Iterator[Event]:
    yield from ()


def _work(state: State, now: float) -> Iterator[Event]:
    rounds, done = state.settings.reflection_rounds, state.stages["review"]
    if state.drafting:
        yield e.StageStarted("draft", _DRAFT.format(plans.proposer(state).name))
    elif state.answer is not None and state.settings.mode == "reflect" and done < rounds:
        yield e.StageStarted("review", _REVIEW.format(done + 1, rounds))


def _draft(state: State, now: float) -> Iterator[Event]:
    if plan := plans.approved(state):
        yield plan
    elif state.answer is not None:
        yield e.NoteAdded("correction", f"Text is no proposal. Call {plans.proposer(state).name}.")


def _between(state: State, now: float) -> Iterator[Event]:
    number = next((number for number, step in enumerate(state.steps, 1) if step.status == "PENDING"), None)
    if number is not None:
        yield _start(state, number)
    elif state.criteria:
        yield e.StageStarted("check", _CHECK.format("\n- ".join(state.criteria)))
    else:
        yield e.StageStarted("summary", _SUMMARY)


def _step(state: State, now: float) -> Iterator[Event]:
    number, why = state.step or 0, _reported(state, plans.give_up_step)
    if state.answer is not None:
        yield e.StepFinished(number, "DONE")
    elif why or state.stage_turns >= state.settings.max_iterations:
        why = (why or f"it was not done in {state.stage_turns} turns").rstrip(".")
        yield e.StepFinished(number, "FAILED", why)
        if state.stages["redraft"]:
            yield from _stuck_on(state, now, f"Step {number} ({state.steps[number - 1].title}) failed: {why}.")
        else:
            yield e.StageStarted("redraft", _REDRAFT.format(number, why))


def _check(state: State, now: float) -> Iterator[Event]:
    unmet = _reported(state, plans.report_unmet)
    if state.answer is not None:
        yield e.StageStarted("summary", _SUMMARY)
    elif unmet and state.stages["rework"]:
        yield from _stuck_on(state, now, f"Acceptance criteria are still not met: {unmet.rstrip('.')}.")
    elif unmet:
        yield e.StageStarted("rework", _REWORK.format(unmet.rstrip(".")))


def _rework(state: State, now: float) -> Iterator[Event]:
    if state.answer is not None:
        yield e.StageStarted("between")


def _stuck_on(state: State, now: float, trouble: str) -> Iterator[Event]:
    yield e.StageStarted("stuck")
    yield opening(state, now, "recovery", f"{trouble} What now?", options=WAYS_OUT)


def _stuck(state: State, now: float) -> Iterator[Event]:
    settled, number = _trouble(state).settled, state.step or 0
    decision = settled.decision if settled else "expired"
    is_step = state.steps[number - 1].status == "FAILED"
    if decision == "approve":
        yield _start(state, number) if is_step else e.StageStarted("rework", _REWORK.format("those you reported"))
    elif decision == "answer" and is_step:
        yield e.StepFinished(number, "SKIPPED")
    elif decision == "answer":
        yield e.StageStarted("summary", f"{_SUMMARY} A person has accepted that some criteria are not met.")
    else:
        yield e.StageStarted("stopped")


def _trouble(state: State) -> Request:
    return next(each for each in reversed(state.requests.values()) if each.opened.options == WAYS_OUT)


def _start(state: State, number: int) -> e.StepStarted:
    return e.StepStarted(number, _STEP.format(number, state.steps[number - 1].title))


def _reported(state: State, action: Action) -> str | None:
    return next((it.output for it in state.batch if it.tool == action.name and it.status is Outcome.SUCCEEDED), None)


_NEXT: dict[Stage, Callable[[State, float], Iterator[Event]]] = {
    "work": _work,
    "review": _work,
    "draft": _draft,
    "redraft": _draft,
    "between": _between,
    "step": _step,
    "check": _check,
    "rework": _rework,
    "stuck": _stuck,
}
