"""What the programs have in common as engines: when one is started, and what it is told of the time in between."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from perdure.core import events as e
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError
from perdure.core.notes import finished_calls, resume_note
from perdure.core.state import State
from perdure.core.transitions import delivering
from perdure.engines.programs import journal
from perdure.engines.programs.talk import Talk
from perdure.runtime.calls.replies import check_budget
from perdure.runtime.log.task_log import Stopped
from perdure.runtime.run import Run

Command = str | os.PathLike[str] | Sequence[str]


class Program:
    name: ClassVar[str]
    _talk: ClassVar[type[Talk]]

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

    async def run(self, run: Run) -> str:
        await run.decide(_taking_up)
        if (answer := run.state.memory.get("answer")) is None:
            check_budget(run.state)
            answer = await self._talk(run).hold()
            await run.record(*journal.dropped(run.state), e.EngineNoted({"answer": answer}))
        if run.state.open_requests or _has_unread_message(run.state):
            raise Stopped
        return str(answer)


def strings(given: object, setting: str) -> list[str]:
    if isinstance(given, str) or not isinstance(given, Sequence) or not all(it and isinstance(it, str) for it in given):
        raise ConfigError(f"{setting} is {given!r:.100}. Give a list of strings, none of them empty.")
    return list(given)


def _taking_up(state: State) -> Iterator[e.Event]:
    memory = state.memory
    yield from journal.cut_off(state, "its program was lost", ended=False)
    if memory.get("answer") is None and memory.get("told"):
        note = resume_note(state, "You were stopped, and so was all that you had running in the background.")
        yield e.NoteAdded("resume", "\n".join([note.text, *finished_calls(state), *journal.decisions(state)]))
    yield from delivering(state, answer_has_ended=memory.get("answer") is not None and not _has_unread_message(state))
    if memory.get("answer") is not None and _has_unread_message(state):
        yield e.EngineNoted({"answer": None})


def _has_unread_message(state: State) -> bool:
    return any(entry.kind == "user" for entry in state.conversation.entries[state.memory.get("told", 0) :])
