"""A plain async function as an engine."""

import copy
import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import msgspec

from perdure.core import events as e
from perdure.core.durations import Duration, seconds
from perdure.core.errors import ConfigError
from perdure.core.events import Outcome
from perdure.core.messages import Message, Native, ToolCall, ToolResult, Turn, UserMessage
from perdure.core.operations import OPEN, parse_arguments
from perdure.core.shapes import Json
from perdure.core.text import one_line, tokens_in
from perdure.core.transitions import delivering
from perdure.engines.replay import Replay, as_json
from perdure.runtime.calls import actions
from perdure.runtime.calls.replies import get_reply, request_for
from perdure.runtime.run import Run
from perdure.runtime.upkeep import children
from perdure.tools.tool import Tool


class TaskContext:
    """All that may differ from one run of the function to the next must come through these methods."""

    def __init__(self, replay: Replay, tools: dict[str, Tool]) -> None:
        memory = replay.run.state.memory
        self.task_id = replay.run.state.id
        self.prompt: str = memory["prompt"]
        self.checkpoint: Any = copy.deepcopy(memory["checkpoint"])  # the latest that was saved for this prompt
        self.previous: Any = copy.deepcopy(memory["previous"])  # the last that was saved for the prompt before
        self._replay = replay
        self._run = replay.run
        self._tools = tools

    async def call(self, tool: str | Callable[..., Any], /, **arguments: Any) -> str:
        """The result, as text. Raises ToolError, with `may_have_acted` where the outcome is UNKNOWN."""
        name = tool if isinstance(tool, str) else tool.__name__
        return await self._replay.call(name, self._tools.get(name), arguments)

    async def model(self, messages: str | Sequence[Json], *, tools: bool = False) -> Json:
        """The agent's model's reply, as {"role": "assistant", "text", "calls": [{"id", "tool", "arguments"}]}.

        A message is such a reply, {"role": "user", "text"} or {"role": "tool", "id", "text"}. With `tools`, the model
        is offered the agent's; making the calls is left to the function.
        """
        given = [{"role": "user", "text": messages}] if isinstance(messages, str) else messages
        run, text, history = self._run, as_json(given, "A message"), list(_history(given))
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        async with self._replay.step(("model", {"last": one_line(given[-1]["text"], 100), "sha": digest})) as [
            operation
        ]:
            if operation.status in OPEN:
                specs = [tool.spec for tool in self._tools.values()] if tools else []
                reply = await get_reply(
                    run, request_for(run.state, run.state.settings.instructions, history, specs, tokens_in(text))
                )
                calls = [
                    {"id": call.id or f"{operation.id}-{place}", "tool": call.name, "arguments": arguments}
                    for place, call in enumerate(reply.calls)
                    if (arguments := parse_arguments(call.arguments or "{}")) is not None
                ]
                is_whole = reply.finish == "stop" and len(calls) == len(reply.calls)
                found = {"role": "assistant", "text": reply.text, "calls": calls, "native": reply.native}
                outcome = (Outcome.SUCCEEDED, msgspec.json.encode(found).decode()) if is_whole else _BROKEN
                run.stage(e.ModelReplied(reply.text, usage=reply.usage), e.ToolCallFinished(operation.id, *outcome))
        return dict(json.loads(self._replay.result(operation)))

    async def ask(self, question: str, options: Sequence[str] = ()) -> str:
        """A person's answer. Raises ToolError if they decline, or the deadline passes."""
        return await self._act(actions.ask_user, question=question, options=list(options))

    async def sleep(self, duration: Duration) -> None:
        """Wait at no cost. A steering message ends the wait early."""
        await self._act(actions.sleep, duration=f"{seconds(duration, 'duration'):f}s")

    async def delegate(self, *jobs: tuple[Any, str]) -> list[str]:
        """Run a child task for each agent and prompt, side by side. Raises ToolError for the first that fails."""
        jobs = tuple((getattr(agent, "name", agent), prompt) for agent, prompt in jobs)
        calls = [("delegate", {"agent": agent, "prompt": prompt}) for agent, prompt in jobs]
        async with self._replay.step(*calls) as operations:
            if left := [(it.id, *job) for it, job in zip(operations, jobs, strict=True) if it.status in OPEN]:
                await children.delegate(self._run, left)
        return list(map(self._replay.result, operations))

    async def messages(self) -> list[str]:
        """The steering messages that have come. Any other message is the prompt of a new run, after this one."""
        async with self._replay.step(("messages", {})) as [operation]:
            if operation.status in OPEN:
                await self._run.decide(lambda _: self._reading(operation.id))
        return list(json.loads(self._replay.result(operation)))

    async def save(self, checkpoint: Any) -> None:
        """After any later stop, the function starts with this as `checkpoint`, and must go on from just here."""
        await self._replay.save(checkpoint)

    def _reading(self, operation: str) -> Iterator[e.Event]:
        yield from delivering(self._run.state, answer_has_ended=False)
        yield e.ToolCallFinished(operation, Outcome.SUCCEEDED, json.dumps(unread := self._replay.unread()))
        yield e.EngineNoted({"read": self._run.state.memory["read"] + len(unread)})

    async def _act(self, action: actions.Action, **arguments: Any) -> str:
        checked = action.tool.validate(as_json(arguments, "An argument"))
        async with self._replay.step((action.name, arguments)) as [operation]:
            if operation.status in OPEN:
                action.perform(self._run, operation, checked)
        return self._replay.result(operation)


class Function:
    name = "function"

    def __init__(self, function: Callable[[TaskContext], Awaitable[Any]]) -> None:
        self._function = function

    def options(self) -> dict[str, Any]:
        return {}

    async def run(self, run: Run) -> Any:
        tools = await run.tools()
        replay = Replay(run)
        return await replay.drive(lambda: self._function(TaskContext(replay, tools)))


_BROKEN = (Outcome.FAILED, "The reply was cut off at the output limit, or has a call whose arguments are not JSON.")


def _history(given: Sequence[Json]) -> Iterator[Message]:
    try:
        results = {it["id"]: ToolResult(it["text"]) for it in given if it["role"] == "tool"}
        for it in given or [{}]:
            if it["role"] == "assistant":
                calls = tuple(
                    ToolCall(call["id"], call["tool"], json.dumps(call["arguments"])) for call in it.get("calls", ())
                )
                answers = tuple(results.get(call.id, ToolResult("Not executed.", True)) for call in calls)
                yield Turn(it["text"], calls, answers, it.get("native") and Native(**it["native"]))
            elif it["role"] != "tool":
                yield UserMessage(it["text"])
    except (KeyError, TypeError) as error:
        raise ConfigError(f'A message lacks a field ({error}). Write {{"role": "user", "text": "..."}}.') from error
