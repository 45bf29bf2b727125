"""Notices a model that goes in circles."""

from collections.abc import Collection, Iterator, Sequence

from perdure.core.errors import TaskFailed
from perdure.core.events import NoteAdded, Outcome
from perdure.core.journal import parse_arguments
from perdure.core.state import State
from perdure.engines.orchestrator.state import MadeCall, batch_of, loop_of

WINDOW = 10  # calls
REPEATS = 3
FAILED_TURNS = 5
MAX_FAILED_TURNS = 10
MAX_NOTES = 3


def warning(task: State, polling: Collection[str]) -> Iterator[NoteAdded]:
    loop = loop_of(task)
    if loop.answer is None and loop.loop_notes < MAX_NOTES and (circle := _circle(task, polling)):
        way = "call give_up_step, so that the work is planned anew" if loop.stage == "step" else "say what stops you"
        yield NoteAdded("loop", f"[LOOP] You are going in circles: {circle}. Change course, or {way}.")


def check(task: State, polling: Collection[str]) -> None:
    """Raise TaskFailed if warnings have not helped."""
    loop = loop_of(task)
    if loop.failed_turns >= MAX_FAILED_TURNS - 1 and _has_failed(task, polling):
        raise TaskFailed("loop", f"Every call has failed in {MAX_FAILED_TURNS} turns in a row.")
    if loop.loop_notes >= MAX_NOTES and (circle := _circle(task, polling)):
        raise TaskFailed("loop", f"The model goes in circles after {MAX_NOTES} warnings: {circle}.")


def _circle(task: State, polling: Collection[str]) -> str | None:
    loop = loop_of(task)
    if not (turns := loop.recent_turns):
        return None
    if loop.failed_turns == FAILED_TURNS - 1 and _has_failed(task, polling):
        return f"every call has failed in {FAILED_TURNS} turns in a row"
    if len(set(loop.checksums)) < len(loop.checksums):  # every repeat has equal results
        calls = [it for turn in turns for it in turn.calls.values() if it.tool not in polling][-WINDOW:]
        if repeat := _repeat(calls):
            return repeat
    if turns[-1].text.strip() and len(turns) >= REPEATS and len({turn.text.strip() for turn in turns[-REPEATS:]}) == 1:
        earlier = [_identity(it) for turn in turns[: 1 - REPEATS] for it in turn.calls.values()]
        later = [it for turn in turns[1 - REPEATS :] for it in turn.calls.values()]
        if all(it.tool not in polling and _identity(it) in earlier for it in later):
            return f"you have said the same thing {REPEATS} times, with no new result"
    return None


def _repeat(calls: Sequence[MadeCall]) -> str | None:
    seen = [_identity(call) for call in calls]
    for call, identity in zip(calls, seen, strict=True):
        if seen.count(identity) >= REPEATS:
            return f"{call.tool[:64]} has had the same arguments and the same result {REPEATS} times"
    for length in (2, 3):
        if len(seen) >= 2 * length and seen[-length:] == seen[-2 * length : -length]:
            return f"the calls {', '.join(call.tool[:64] for call in calls[-length:])} have come round twice, unchanged"
    return None


def _identity(call: MadeCall) -> tuple[object, ...]:
    return call.tool, call.result, parse_arguments(call.arguments) or call.arguments


def _has_failed(task: State, polling: Collection[str]) -> bool:
    """Whether every call of the latest turn has."""
    batch = batch_of(task)
    return bool(batch) and all(it.status is not Outcome.SUCCEEDED and it.tool not in polling for it in batch)
