"""Notices a model that goes in circles."""

from collections.abc import Collection, Iterator, Sequence

from perdure.core.errors import TaskFailed
from perdure.core.events import NoteAdded, Outcome
from perdure.core.operations import Operation, parse_arguments
from perdure.core.state import State
from perdure.engines.orchestrator.batches import SKIPPED

WINDOW = 10  # calls
REPEATS = 3
FAILED_TURNS = 5
MAX_FAILED_TURNS = 10
MAX_NOTES = 3


def warning(state: State, polling: Collection[str]) -> Iterator[NoteAdded]:
    if state.answer is None and state.loop_notes < MAX_NOTES and (circle := _circle(state, polling)):
        way = "call give_up_step, so that the work is planned anew" if state.stage == "step" else "say what stops you"
        yield NoteAdded("loop", f"[LOOP] You are going in circles: {circle}. Change course, or {way}.")


def check(state: State, polling: Collection[str]) -> None:
    """Raise TaskFailed if warnings have not helped."""
    if _failed_turns(state, polling) >= MAX_FAILED_TURNS:
        raise TaskFailed("loop", f"Every call has failed in {MAX_FAILED_TURNS} turns in a row.")
    if state.loop_notes >= MAX_NOTES and (circle := _circle(state, polling)):
        raise TaskFailed("loop", f"The model goes in circles after {MAX_NOTES} warnings: {circle}.")


def _circle(state: State, polling: Collection[str]) -> str | None:
    turns = state.recent_turns
    if not turns:
        return None
    if _failed_turns(state, polling) == FAILED_TURNS:
        return f"every call has failed in {FAILED_TURNS} turns in a row"
    calls = [it for _, batch in turns for it in batch if it.tool not in polling and it.output != SKIPPED][-WINDOW:]
    if len({it.output for it in calls}) < len(calls) and (repeat := _repeat(calls)):
        return repeat
    if len(turns) >= REPEATS and turns[-1][0].strip() and len({text.strip() for text, _ in turns[-REPEATS:]}) == 1:
        earlier = [_identity(it) for _, batch in turns[: 1 - REPEATS] for it in batch]
        later = [it for _, batch in turns[1 - REPEATS :] for it in batch]
        if all(it.tool not in polling and _identity(it) in earlier for it in later):
            return f"you have said the same thing {REPEATS} times, with no new result"
    return None


def _repeat(calls: Sequence[Operation]) -> str | None:
    seen = [_identity(call) for call in calls]
    for call, identity in zip(calls, seen, strict=True):
        if seen.count(identity) >= REPEATS:
            return f"{call.tool[:64]} has had the same arguments and the same result {REPEATS} times"
    for length in (2, 3):
        if len(seen) >= 2 * length and seen[-length:] == seen[-2 * length : -length]:
            return f"the calls {', '.join(call.tool[:64] for call in calls[-length:])} have come round twice, unchanged"
    return None


def _identity(call: Operation) -> tuple[object, ...]:
    return call.tool, call.output, parse_arguments(call.arguments) or call.arguments


def _failed_turns(state: State, polling: Collection[str]) -> int:
    has_failed = state.batch and all(
        it.status is not Outcome.SUCCEEDED and it.tool not in polling for it in state.batch
    )
    return state.failed_turns + 1 if has_failed else 0
