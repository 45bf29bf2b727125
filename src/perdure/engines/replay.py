"""Runs code that knows nothing of crashes. Each of its steps is an operation, and after a stop the code is run
again from its latest checkpoint, with the steps that had finished answered from the log."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from perdure.core import events as e
from perdure.core import secrets
from perdure.core.errors import ConfigError, StoreError, TaskFailed
from perdure.core.events import Outcome
from perdure.core.operations import OPEN, Operation
from perdure.core.text import one_line
from perdure.process.waiting import outlast
from perdure.runtime.calls.invocation import Call, not_run
from perdure.runtime.log.task_log import Stopped
from perdure.runtime.run import Run
from perdure.tools.failures import ToolError
from perdure.tools.tool import BadArguments, Tool

MAX_CHECKPOINT_BYTES = 1024 * 1024


class Replay:
    """A round is the code's work on one message. The log's memory holds its `prompt`, `checkpoint` and `position`
    among the operations, how many messages have been `read`, and what is `redone`: each call whose failure failed
    the task, with the operation that a retry made in its place."""

    def __init__(self, run: Run) -> None:
        self.run = run
        if unread := self.unread():
            state = run.state
            begun = {"prompt": "\n\n".join(unread), "checkpoint": None, "previous": state.memory.get("checkpoint")}
            place = {
                "position": len(state.inherited) + len(state.operations),
                "round": state.memory.get("round", 0) + 1,
            }
            run.stage(
                e.EngineNoted({**begun, **place, "redone": {}, "read": state.memory.get("read", 0) + len(unread)})
            )
        state, redone = run.state, run.state.memory["redone"]
        every = [*state.inherited.values(), *state.operations.values()]
        self._recorded = [
            (place, each.id)
            for place, each in enumerate(every)
            if place >= state.memory["position"]
            and each.id not in redone.values()
            and (each.told or each.id in state.operations)
        ][::-1]
        self._lock = asyncio.Lock()
        self._halt: BaseException | None = None
        self._failed: dict[BaseException, str] = {}

    def unread(self) -> list[str]:
        said = [it.message.text for it in self.run.state.conversation.entries if it.kind == "user"]
        return said[self.run.state.memory.get("read", 0) :]

    async def drive(self, code: Callable[[], Awaitable[object]]) -> Any:
        """A stop reaches the code as a cancellation, which no `except Exception` of its own can hide."""
        import pydantic_core

        async def contained() -> object:
            try:
                return await code()
            except SystemExit as error:  # asyncio would let it end the worker
                raise TaskFailed("runtime_error", f"The code called sys.exit({error.code!r}).") from None

        run, work = self.run, asyncio.ensure_future(contained())
        try:
            await run.wait(lambda: self._halt or (run.must_stop() and not self._lock.locked()), work)
        finally:
            if work.cancel():
                self._halt = self._halt or Stopped()
                await outlast(work)
            async with self._lock:  # a step that the code left running
                pass
        error = None if work.cancelled() else work.exception()
        if self._halt is not None:
            raise self._halt
        if work.cancelled():
            raise TaskFailed(
                "runtime_error", "The code let out a CancelledError, from something that it had cancelled."
            )
        if error is not None and error in self._failed:
            # So that a retry makes the call again, and does not replay its failure.
            run.stage(e.EngineNoted({"redone": {**run.state.memory["redone"], self._failed[error]: None}}))
            raise TaskFailed("runtime_error", f"{run.state.find(self._failed[error]).tool} failed: {error}")
        result = pydantic_core.to_jsonable_python(work.result(), inf_nan_mode="strings")
        if left := next(filter(None, (self._standing(name) for _, name in reversed(self._recorded))), None):
            raise _diverged("returned", left)
        return result

    @asynccontextmanager
    async def step(self, *calls: tuple[str, object]) -> AsyncIterator[list[Operation]]:
        """Gives the operations of these tools and arguments. Steps run one at a time, so that their order is fixed."""
        texts = [(tool, as_json(arguments, f"The arguments of {tool}")) for tool, arguments in calls]
        try:
            async with self._lock:
                await asyncio.sleep(0)  # as a step that is not replayed would, or branches would take other turns
                if self._halt is not None or self.run.must_stop():
                    raise Stopped
                yield [self._take(*call) for call in texts]
                await self.run.log.commit()
        except (Stopped, TaskFailed, StoreError) as halt:
            self._halt = self._halt or halt
            raise asyncio.CancelledError from None
        finally:
            self.run.notify()

    async def call(self, name: str, tool: Tool | None, arguments: object) -> str:
        async with self.step((name, arguments)) as [operation]:
            if operation.status in OPEN:
                try:
                    if tool is None:
                        raise BadArguments(f"Not executed: the task has no tool {name}.")
                    await Call(self.run, operation.id, tool, tool.validate(operation.arguments)).perform()
                except BadArguments as error:
                    self.run.stage(not_run(operation, str(error)))
                except asyncio.CancelledError:
                    # The code has given up on it, as `wait_for` does, and may ask again.
                    if self._halt is None and (left := self.run.state.find(operation.id)).status in OPEN:
                        self.run.stage(not_run(left, "the code that made the call cancelled it"))
                    raise
        return self.result(operation)

    def result(self, operation: Operation) -> str:
        """What the code was told the first time, whatever has been found out since."""
        told = self.run.state.find(operation.id).told
        assert told is not None
        if told.outcome is Outcome.SUCCEEDED:
            return told.output
        error = ToolError(told.output, may_have_acted=told.outcome is Outcome.UNKNOWN)
        self._failed[error] = operation.id
        raise error

    async def save(self, value: object) -> None:
        text = as_json(value, "The checkpoint")
        if (size := len(text.encode(errors="replace"))) > MAX_CHECKPOINT_BYTES:
            raise ConfigError(f"The checkpoint has {size:,} bytes. The limit is {MAX_CHECKPOINT_BYTES:,}.")
        if json.loads(text) != value:
            raise ConfigError("The checkpoint is not JSON: it has a tuple, or a key that is no string.")
        async with self.step():
            state = self.run.state
            position = self._recorded[-1][0] if self._recorded else len(state.inherited) + len(state.operations)
            self.run.stage(e.EngineNoted({"checkpoint": json.loads(text), "position": position}))

    def _take(self, tool: str, text: str) -> Operation:
        run, state, replaced = self.run, self.run.state, None
        while self._recorded and replaced is None:
            name = self._recorded[-1][1]
            if (operation := self._standing(name)) is not None:
                if (operation.tool, operation.arguments) != (
                    tool,
                    secrets.scrub(text).encode(errors="replace").decode(),
                ):
                    raise _diverged(f"asked for {tool}({one_line(text, 200)})", operation)
                self._recorded.pop()
                return operation
            self._recorded.pop()
            replaced = self._latest(name) if state.find(name).tool == tool else None  # mended code may leave it out
        name = state.operation_id()
        run.stage(e.ToolCallAdded(e.Call(name, name, tool, text)))
        if replaced is not None:
            run.stage(e.EngineNoted({"redone": {**state.memory["redone"], replaced: name}}))
        return state.operations[name]

    def _latest(self, name: str) -> str:
        while successor := self.run.state.memory["redone"].get(name):
            name = successor
        return name

    def _standing(self, name: str) -> Operation | None:
        """The operation in this place of the code's order, unless a retry is to make it again."""
        state = self.run.state
        operation = state.find(self._latest(name))
        is_usable = operation.told or operation.id in state.operations
        return operation if is_usable and operation.id not in state.memory["redone"] else None


def _diverged(what: str, recorded: Operation) -> TaskFailed:
    return TaskFailed(
        "runtime_error",
        f"The code {what}, where {recorded.id} is {recorded.tool}({one_line(recorded.arguments, 200)}). "
        "It has changed, or depends on the time or on chance. Mend it, and retry the task.",
    )


def as_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{what} is not JSON: {error}.") from error
