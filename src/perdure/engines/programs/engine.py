"""The engine that Claude Code and Codex share: when to start the program, and what to tell it after a restart."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from perdure.core import events as e
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError
from perdure.core.events import Outcome
from perdure.core.notes import latest_calls, resume_note
from perdure.core.state import State
from perdure.core.text import one_line
from perdure.core.transitions import delivering
from perdure.engines.programs.talk import Session, Talk
from perdure.runtime.port import BuiltInRun

Command = str | os.PathLike[str] | Sequence[str]


class Program:
    name: ClassVar[str]
    _talk: ClassVar[type[Talk]]
    state = Session

    def __init__(self, command: Command, timeout: Duration, patience: Duration, **options: Any) -> None:
        words = [command] if isinstance(command, str | os.PathLike) else command
        self._options = {
            "command": strings([os.path.expanduser(words[0]), *words[1:]] if words else [""], "command"),
            "timeout": seconds(timeout, "timeout"),
            "patience": seconds(patience, "patience"),
            "can_fork": False,  # a session cannot be cut back to an earlier event
            **options,
        }

    def options(self) -> dict[str, Any]:
        return self._options

    async def run(self, run: BuiltInRun[Session]) -> str:
        await run.wait_for_people()
        calls = run.reported_calls()
        calls.cut_off("its program was lost", ended=False)
        await run.decide(lambda task: _events_before_start(task, run.own))
        if (answer := run.own.answer) is None:
            run.check_budget()
            async with run.supervising():
                answer = await self._talk(run).converse()
                calls.drop_unused()
                run.report(e.EngineNoted({"answer": answer}, position=run.task.journal.total))
                await calls.commit()
        await run.wait_for_people()
        if _has_unread_message(run.task, run.own):
            await run.stop()
        return answer


def strings(given: object, setting: str) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Sequence) or not all(it and isinstance(it, str) for it in given):
        raise ConfigError(f"{setting} is {given!r:.100}. Give a list of strings, none of them empty.")
    return list(given)


def _events_before_start(task: State, session: Session) -> Iterator[e.Event]:
    if session.answer is None and session.told:
        note = resume_note(task, "You were stopped, and so was all that you had running in the background.")
        yield e.NoteAdded("resume", "\n".join([note.text, *_missed_by_program(task)]))
    yield from delivering(task, answer_has_ended=session.answer is not None and not _has_unread_message(task, session))
    if session.answer is not None and _has_unread_message(task, session):
        yield e.EngineNoted({"answer": None})


def _missed_by_program(task: State) -> Iterator[str]:
    """What the program's own session may lack: finished calls, and what people decided while it was not running."""
    calls = [task.operation(step.operation) for step in task.steps.recorded if step.position >= task.journal.inherited]
    if done := [each for each in calls if each.status is Outcome.SUCCEEDED]:
        yield f"The latest calls that succeeded: {latest_calls(done)}"
    for operation in task.journal.with_status(Outcome.NOT_STARTED):
        yield f"This call did not run: {operation.tool}({one_line(operation.arguments, 2000)})"
        for request in task.requests_of(operation):
            if settled := request.settled:
                ways = {"approve": "It is approved: make exactly the same call again.", "answer": "The answer:"}
                how = ways.get(settled.decision, f"A person's decision: {settled.decision.replace('_', ' ')}.")
                yield f"{request.opened.text} {how} {settled.text or ''}"


def _has_unread_message(task: State, session: Session) -> bool:
    return any(entry.kind == "user" for entry in task.conversation.entries[session.told :])
