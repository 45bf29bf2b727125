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
from perdure.runtime.calls import Call, not_run
from perdure.runtime.log import Stopped
from perdure.runtime.run import Run
from perdure.tools.failures import ToolError
from perdure.tools.futures import outlast
from perdure.tools.tool import BadArguments, Tool

MAX_CHECKPOINT_BYTES = 1024 * 1024


class Replay:
    """A round is the code's work on one message. The log's memory holds its `prompt`, `checkpoint` and `position`
    among the operations, how many messages have been `read`, and the operations that are `void`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        if unread := self.unread():
            state = run.state
            begun = {"prompt": "\n\n".join(unread), "checkpoint": None, "previous": state.memory.get("checkpoint")}
            place = {
                "position": len(state.inherited) + len(state.operations),
                "round": state.memory.get("round", 0) + 1,
            }
            run.stage(e.EngineNoted({**begun, **place, "void": [], "read": state.memory.get("read", 0) + len(unread)}))
        state = run.state
        every = [*state.inherited.values(), *state.operations.values()]
        self._recorded = [
            (place, each.id)
            for place, each in enumerate(every)
            if place >= state.memory["position"]
            and each.id not in state.memory["void"]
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

        run, work = self.run, asyncio.ensure_future(code())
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
        if error is not None and error in self._failed:
            # So that a retry makes the call again, and does not replay its failure.
            run.stage(e.EngineNoted({"void": [*run.state.memory["void"], self._failed[error]]}))
            raise TaskFailed("runtime_error", f"{run.state.find(self._failed[error]).tool} failed: {error}")
        result = pydantic_core.to_jsonable_python(work.result(), inf_nan_mode="strings")
        if self._recorded:
            raise self._diverged("returned")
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
        run = self.run
        if not self._recorded:
            name = run.state.operation_id()
            run.stage(e.ToolCallAdded(e.Call(name, name, tool, text)))
            return run.state.operations[name]
        operation = run.state.find(self._recorded[-1][1])
        if (operation.tool, operation.arguments) != (tool, secrets.scrub(text).encode(errors="replace").decode()):
            raise self._diverged(f"asked for {tool}({one_line(text, 200)})")
        self._recorded.pop()
        return operation

    def _diverged(self, what: str) -> TaskFailed:
        recorded = self.run.state.find(self._recorded[-1][1])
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
