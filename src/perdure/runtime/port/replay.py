"""Matches the steps that an engine's code takes with those in the log, and gives their results in the logged order.

After any stop the code runs again from its checkpoint. Code that has several steps under way may depend on the order
in which they end, so a result is held back until the code has taken every step that began before it ended, and has had
every result that came before it.
"""

import asyncio
from collections import deque
from collections.abc import Iterator

from perdure.core import events as e
from perdure.core import secrets
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.journal import Operation
from perdure.core.steps import Step
from perdure.core.text import one_line
from perdure.runtime.hold import SETTLING_PASSES, Hold
from perdure.runtime.log.task_log import Stopped

PATIENCE_S = 2  # for code to take a step that the log has, before later results go ahead without it
MAX_KEY_CHARACTERS = 1000

_Moment = tuple[str, bool]  # an operation, and whether this is its end or its beginning


class Replay:
    """It lasts for one run of an engine."""

    def __init__(self, hold: Hold) -> None:
        self._hold = hold
        state = hold.state
        steps = state.steps.recorded
        answered = {
            it.operation for it in steps if not it.is_void and not state.is_pending(state.operation(it.operation))
        }
        # The steps inside a finished one are never taken again.
        self._untaken = {it.operation: it for it in steps}
        for step in steps:
            if step.parent in answered or (step.parent is not None and step.parent not in self._untaken):
                del self._untaken[step.operation]
        self._keyed = {(it.parent, it.key): it.operation for it in steps if it.key is not None}
        self._unkeyed: dict[tuple[str | None, int], deque[Step]] = {}  # by parent, and its attempt
        self._under_way: set[str] = set()
        moments = [(it.began, (it.operation, False)) for it in self._untaken.values() if it.began]
        moments += [
            (it.ended, (it.operation, True)) for it in self._untaken.values() if it.ended and it.operation in answered
        ]
        self._order: dict[_Moment, asyncio.Future[None] | None] = dict.fromkeys(it for _, it in sorted(moments))
        self._is_settling = False
        self._impatience: asyncio.TimerHandle | None = None

    def untaken(self) -> Iterator[Step]:
        return iter(self._untaken.values())

    def take(self, tool: str, arguments: str, key: str | None) -> str:
        """The operation of the code's next step: the one in the log, or else a new one. Raises TaskFailed."""
        if key is not None and not (isinstance(key, str) and key.isprintable() and 0 < len(key) <= MAX_KEY_CHARACTERS):
            raise ConfigError(
                f"The key of a step is {key!r:.100}. Give 1 to {MAX_KEY_CHARACTERS} printable characters."
            )
        hold, state, outer = self._hold, self._hold.state, self._hold.current_activity()
        parent = outer.operation if outer else None
        step = self._next_unkeyed(parent, tool) if key is None else self._keyed_step(parent, key)
        if step is not None and not step.is_void:
            name, recorded = step.operation, state.operation(step.operation)
            if (recorded.tool, recorded.arguments) != (
                tool,
                secrets.scrub(arguments).encode(errors="replace").decode(),
            ):
                raise diverged(f"asked for {tool}({one_line(arguments, 200)})", recorded)
            self._pass((name, False))
        else:
            name = state.next_operation_id()
            hold.add(e.ToolCallAdded(e.RecordedCall(name, name, tool, arguments), key, parent))
        if step is not None:
            self._untaken.pop(step.operation, None)
        if step is not None and step.is_void:
            hold.add(e.StepsReplaced({step.operation: name}))
        if key is not None:
            self._keyed[parent, key] = name
        self._under_way.add(name)
        return name

    def ended(self, operation: str) -> None:
        """Call this as soon as a step's result is in the log, so that results queue in the log's order."""
        if len(self._under_way) > 1 or self._order:
            self._order.setdefault((operation, True))

    async def turn_of(self, operation: str) -> None:
        """Return when the code may have this step's result."""
        moment = (operation, True)
        if moment in self._order and (self._is_settling or next(iter(self._order)) != moment):
            turn = self._order[moment] = asyncio.get_running_loop().create_future()
            self._advance()
            await self._hold.until(self._hold.must_stop, turn)
            if not turn.done():
                raise Stopped

    def leave(self, operation: str) -> None:
        """The code has the step's result, or has given the step up."""
        self._under_way.discard(operation)
        if self._under_way and not self._is_settling:  # what the code does about this result comes before the next one
            self._is_settling = True
            self._settle(SETTLING_PASSES)
        self._pass((operation, True))

    def close(self) -> None:
        if self._impatience is not None:
            self._impatience.cancel()

    def _keyed_step(self, parent: str | None, key: str) -> Step | None:
        if (name := self._keyed.get((parent, key))) in self._under_way:
            raise ConfigError(f"Two steps that are under way have the key {key!r:.100}. Give each a key of its own.")
        if name is None:
            return None
        return self._untaken.get(name) or next(
            (it for it in self._hold.state.steps.recorded if it.operation == name), None
        )

    def _next_unkeyed(self, parent: str | None, tool: str) -> Step | None:
        state = self._hold.state
        scope = (parent, state.operation(parent).attempts if parent else 0)  # a tool's next attempt is a replay too
        if (steps := self._unkeyed.get(scope)) is None:
            steps = self._unkeyed[scope] = deque(
                it for it in state.steps.recorded if (it.key, it.parent) == (None, parent)
            )
        while steps and steps[0].is_void and state.operation(steps[0].operation).tool != tool:
            self._untaken.pop(steps.popleft().operation, None)  # mended code may leave out the call that failed
        return steps.popleft() if steps else None

    def _settle(self, passes: int) -> None:
        if passes:
            asyncio.get_running_loop().call_soon(self._settle, passes - 1)
        else:
            self._is_settling = False
            self._advance()

    def _pass(self, moment: _Moment) -> None:
        if moment in self._order:
            del self._order[moment]
            self.close()
            self._impatience = None
            self._advance()

    def _advance(self) -> None:
        if not self._order or self._is_settling:
            return
        (operation, _), turn = next(iter(self._order.items()))
        if turn is not None and not turn.done():
            turn.set_result(None)
        elif operation not in self._under_way and self._impatience is None and self._under_way:
            self._impatience = asyncio.get_running_loop().call_later(PATIENCE_S, self._go_on_without_untaken)

    def _go_on_without_untaken(self) -> None:
        self._impatience = None
        if any(self._order.values()):
            while (moment := next(iter(self._order)))[0] not in self._under_way:
                del self._order[moment]
            self._advance()


def diverged(what: str, recorded: Operation) -> TaskFailed:
    return TaskFailed(
        "runtime_error",
        f"The code {what}, where {recorded.id} is {recorded.tool}({one_line(recorded.arguments, 200)}). "
        "It has changed, or depends on the time or on chance. Mend it, and retry the task.",
    )
