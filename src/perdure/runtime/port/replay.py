"""Matches the steps that an engine's code takes with those in the log.

After any stop the code runs again from its checkpoint. A step with a key is found by that, and one without by its
place among the others that have none. Steps that a tool takes are counted apart, under that tool's operation.
"""

from collections import deque
from collections.abc import Sequence

from perdure.core import events as e
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.journal import Operation
from perdure.core.scrubbing import scrubbed
from perdure.core.steps import Step
from perdure.core.text import one_line
from perdure.runtime.hold import Hold
from perdure.runtime.port.order import Order

MAX_KEY_CHARACTERS = 1000
MAX_UNDER_WAY = 1000


class Replay:
    """It lasts for one run of an engine."""

    def __init__(self, hold: Hold) -> None:
        self._hold = hold
        self.untaken: dict[str, Step] = {}  # the steps in the log that the code has yet to take, by operation
        state = hold.state
        for step in state.steps.recorded:  # but those inside a step that has its result are never taken again
            outer = self.untaken.get(step.parent or "")
            if step.parent is None or (outer and state.is_pending(state.operation(outer.operation))):
                self.untaken[step.operation] = step
        self.order = Order(hold, self.untaken.values())
        self._keyed = {(it.parent, it.key): it for it in state.steps.recorded if it.key is not None}
        self._unkeyed: dict[tuple[str | None, int], deque[Step]] = {}  # by parent, and its attempt

    def take(self, calls: Sequence[tuple[str, str]], key: str | None) -> tuple[str, ...]:
        """The operations for these tools and arguments: those in the log, or else new ones. Raises TaskFailed."""
        if key is not None and not (isinstance(key, str) and key.isprintable() and 0 < len(key) <= MAX_KEY_CHARACTERS):
            raise ConfigError(f"A step has the key {key!r:.100}. Give 1 to {MAX_KEY_CHARACTERS} printable characters.")
        if len(self.order.under_way) + len(calls) > MAX_UNDER_WAY:
            raise ConfigError(f"A task may have {MAX_UNDER_WAY:,} steps under way. Take them in smaller groups.")
        keys = [key] if len(calls) == 1 else [key and f"{key} {place}" for place in range(len(calls))]
        names = tuple([self._take(*call, each) for call, each in zip(calls, keys, strict=True)])
        self.order.begin(names)
        return names

    def _take(self, tool: str, arguments: str, key: str | None) -> str:
        hold, state, outer = self._hold, self._hold.state, self._hold.current_activity()
        parent = outer.operation if outer else None
        step = self._next_unkeyed(parent, tool) if key is None else self._keyed.get((parent, key))
        if step is not None:
            if step.operation in self.order.under_way:
                raise ConfigError(f"Two steps that are under way have the key {key!r:.100}. Give each its own.")
            self.untaken.pop(step.operation, None)
        if step is not None and not step.is_void:
            recorded = state.operation(step.operation)
            if (recorded.tool, recorded.arguments) != (tool, scrubbed(arguments, is_content=True)):
                raise diverged(f"asked for {tool}({one_line(arguments, 200)})", recorded)
            return step.operation
        name = state.next_operation_id()
        hold.add(e.ToolCallAdded(e.RecordedCall(name, name, tool, arguments), key, parent))
        if key is not None:
            self._keyed[parent, key] = Step(name, 0, key, parent)
        if step is not None:
            hold.add(e.StepsReplaced({step.operation: name}))
        return name

    def _next_unkeyed(self, parent: str | None, tool: str) -> Step | None:
        state = self._hold.state
        scope = (parent, state.operation(parent).attempts if parent else 0)  # a tool's next attempt is a replay too
        if scope not in self._unkeyed:
            self._unkeyed[scope] = deque(it for it in state.steps.recorded if it.key is None and it.parent == parent)
        steps = self._unkeyed[scope]
        while steps and steps[0].is_void and state.operation(steps[0].operation).tool != tool:
            self.untaken.pop(steps.popleft().operation, None)  # mended code may leave out the call that failed
        return steps.popleft() if steps else None


def diverged(what: str, recorded: Operation) -> TaskFailed:
    return TaskFailed(
        "runtime_error",
        f"The code {what}, where {recorded.id} is {recorded.tool}({one_line(recorded.arguments, 200)}). "
        "It has changed, or depends on the time or on chance. Mend it, and retry the task.",
    )
