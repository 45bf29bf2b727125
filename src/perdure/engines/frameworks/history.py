"""The conversation in a framework's own message format, kept so that every later round can be given it."""

from typing import Any

from perdure.core import events as e
from perdure.core.engine_state import EngineState
from perdure.core.state import State
from perdure.core.text import one_line


class History(EngineState):
    round: int = 0
    messages: dict[int, Any] = {}  # by round, as the framework dumps them
    # For a round that was cancelled, or forked in its middle: its prompt, and a summary in place of its answer.
    unfinished: dict[int, tuple[str, str]] = {}

    def noting(self, messages: Any) -> e.EngineNoted:
        """The event that records this round's messages."""
        return e.EngineNoted({f"messages {self.round}": messages})

    def _apply(self, event: e.Event, task: State) -> None:
        if isinstance(event, e.EngineNoted):
            self.messages |= {int(name.removeprefix("messages ")): said for name, said in event.values.items()}
        elif isinstance(event, e.MessagesRead) and event.begins_round:
            if task.steps.prompt is not None and self.round not in self.messages:
                self.unfinished[self.round] = task.steps.prompt.text, _calls_made(task)
            self.round += 1


def _calls_made(task: State) -> str:
    calls = [task.operation(step.operation) for step in task.steps.recorded]
    lines = [
        f"\n{it.status}: {it.tool}({one_line(it.arguments, 500)}) -> {one_line(it.text, 2000)}"
        for it in calls
        if it.attempts
    ]
    return f"I was stopped before I had finished. My calls until then:{''.join(lines) or ' none.'}"
