"""A plain async function as an engine."""

import copy
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from perdure.core import events as e
from perdure.core.content import Content
from perdure.core.durations import Duration
from perdure.core.engine_state import EngineState
from perdure.core.errors import ConfigError
from perdure.core.messages import Message, Native, ToolCall, ToolResult, Turn, UserMessage
from perdure.core.shapes import Json
from perdure.core.state import State
from perdure.engines.replayed import OneAtATime, as_result
from perdure.runtime.port import (
    BuiltInRun,
    as_json,
)
from perdure.tools.tool import Tool

MAX_CHECKPOINT_BYTES = 1024 * 1024


class FunctionState(EngineState):
    checkpoint: Any = None
    previous: Any = None

    def _apply(self, event: e.Event, task: State) -> None:
        super()._apply(event, task)
        if isinstance(event, e.MessagesRead) and event.begins_round:
            self.checkpoint, self.previous = None, self.checkpoint


class TaskContext:
    """All that may differ from one run of the function to the next must come through these methods."""

    def __init__(self, run: BuiltInRun[FunctionState], tools: Mapping[str, Tool]) -> None:
        self.task_id = run.task_id
        self.prompt: str = run.prompt.text
        self.checkpoint: Any = copy.deepcopy(run.own.checkpoint)  # the latest that was saved for this prompt
        self.previous: Any = copy.deepcopy(run.own.previous)  # the last that was saved for the prompt before
        self._run = run
        self._tools = tools
        self._in_turn = OneAtATime(run)

    async def call(self, tool: str | Callable[..., Any], /, **arguments: Any) -> str:
        """The result, as text. Raises ToolError, with `may_have_acted` where the outcome is UNKNOWN."""
        name = tool if isinstance(tool, str) else tool.__name__
        return (await self._in_turn(lambda: self._run.call(name, arguments))).text

    async def model(self, messages: str | Sequence[Json], *, tools: bool = False) -> Json:
        """The agent's model's reply, as {"role": "assistant", "text", "calls": [{"id", "tool", "arguments"}]}.

        A message is such a reply, {"role": "user", "text"} or {"role": "tool", "id", "text"}. With `tools`, the model
        is offered the agent's; making the calls is left to the function.
        """
        given = [{"role": "user", "text": messages}] if isinstance(messages, str) else messages
        text, history = as_json(given, "A message"), list(_history(given))
        specs = [tool.spec for tool in self._tools.values()] if tools else []
        reply = await self._in_turn(lambda: self._run.model_as(history, specs, text, given[-1]["text"]))
        calls = [{"id": it.id, "tool": it.name, "arguments": json.loads(it.arguments)} for it in reply.calls]
        return {"role": "assistant", "text": reply.text, "calls": calls, "native": msgspec.to_builtins(reply.native)}

    async def ask(self, question: str, options: Sequence[str] = ()) -> str:
        """A person's answer. Raises ToolError if they decline, or the deadline passes."""
        return await self._in_turn(lambda: self._run.ask(question, options))

    async def sleep(self, duration: Duration) -> None:
        """Wait at no cost. A steering message ends the wait early."""
        await self._in_turn(lambda: self._run.sleep(duration))

    async def delegate(self, *jobs: tuple[Any, str]) -> list[str]:
        """Run a child task for each agent and prompt, side by side. Raises ToolError for the first that fails."""
        named = [(getattr(agent, "name", agent), prompt) for agent, prompt in jobs]
        return [result.text for result in await self._in_turn(lambda: self._run.delegate(*named))]

    async def messages(self) -> list[str]:
        """The steering messages that have come. Any other message is the prompt of a new run, after this one."""
        return await self._in_turn(self._run.steering)

    async def save(self, checkpoint: Any) -> None:
        """After any later stop, the function starts with this as `checkpoint`, and must go on from just here."""
        text = as_json(checkpoint, "The checkpoint")
        if (size := len(text.encode(errors="replace"))) > MAX_CHECKPOINT_BYTES:
            raise ConfigError(f"The checkpoint has {size:,} bytes. The limit is {MAX_CHECKPOINT_BYTES:,}.")
        if (value := json.loads(text)) != checkpoint:
            raise ConfigError("The checkpoint is not JSON: it has a tuple, or a key that is no string.")
        await self._in_turn(lambda: self._run.save(checkpoint=value))


class Function:
    name = "function"
    state = FunctionState

    def __init__(self, function: Callable[[TaskContext], Awaitable[Any]]) -> None:
        self._function = function

    def options(self) -> dict[str, Any]:
        return {}

    async def run(self, run: BuiltInRun[FunctionState]) -> Any:
        return as_result(await self._function(TaskContext(run, await run.tools())))


def _history(given: Sequence[Json]) -> Iterator[Message]:
    try:
        results = {it["id"]: ToolResult(Content(it["text"])) for it in given if it["role"] == "tool"}
        for it in given or [{}]:
            if it["role"] == "assistant":
                calls = tuple(
                    ToolCall(call["id"], call["tool"], json.dumps(call["arguments"])) for call in it.get("calls", ())
                )
                answers = tuple(results.get(call.id, ToolResult(Content("Not executed."), True)) for call in calls)
                yield Turn(it["text"], calls, answers, it.get("native") and Native(**it["native"]))
            elif it["role"] != "tool":
                yield UserMessage(Content(it["text"]))
    except (KeyError, TypeError) as error:
        raise ConfigError(f'A message lacks a field ({error}). Write {{"role": "user", "text": "..."}}.') from error
