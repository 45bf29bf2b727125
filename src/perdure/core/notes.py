"""The notes that tell the model where its task stands."""

from perdure.core.events import NoteAdded, Outcome
from perdure.core.operations import Operation
from perdure.core.state import State
from perdure.core.text import one_line

_LISTED = 10


def resume_note(state: State, cause: str) -> NoteAdded:
    return NoteAdded("resume", f"[RESUME] {cause} {_progress(state)}")


def retry_note(state: State, error: str) -> NoteAdded:
    return NoteAdded(
        "retry", f"[RETRY] The task failed ({one_line(error, 200)}) and is being retried. {_progress(state)}"
    )


def task_state(state: State) -> str:
    lines = [f"[TASK STATE] Earlier turns were shortened. The task: {state.title}", *_steps(state), *_unknowns(state)]
    if state.instruction:
        lines.append(f"You are now at: {one_line(state.instruction, 1000)}")
    return "\n".join(lines)


def finished_calls(state: State) -> list[str]:
    """For a program whose own record may have been cut short."""
    done = [each for each in state.operations.values() if each.status is Outcome.SUCCEEDED]
    return [f"The latest calls that succeeded: {_list(done)}"] if done else []


def _progress(state: State) -> str:
    """Calls are counted and not spelled out: a small model takes a call in its latest message for one to make."""
    made = sum(each.status is not Outcome.NOT_STARTED for each in state.operations.values())
    advice = "Do not repeat an action that has finished. Go on with what is left, or give your answer if nothing is."
    return "\n".join([f"Calls made: {made}. {advice}", *_steps(state), *_unknowns(state)])


def _steps(state: State) -> list[str]:
    return [f"Step {number}, {step.status}: {one_line(step.title, 200)}" for number, step in enumerate(state.steps, 1)]


def _unknowns(state: State) -> list[str]:
    unknown = [each for each in state.doubts.values() if each.status is Outcome.UNKNOWN]
    return [f"Outcome UNKNOWN, to verify before any repeat: {_list(unknown)}"] if unknown else []


def _list(operations: list[Operation]) -> str:
    return ", ".join(f"{each.tool}({one_line(each.arguments, 80)})" for each in operations[-_LISTED:])
