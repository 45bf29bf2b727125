"""The capability that takes a Pydantic AI agent's model requests and tool calls through the log."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import pydantic_core
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, exceptions
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest, ModelResponse, TextPart, ToolReturn

from perdure.core import events as e
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.messages import Usage
from perdure.core.operations import OPEN
from perdure.core.shapes import Json
from perdure.core.text import one_line
from perdure.engines.replay import Replay
from perdure.runtime.calls.failures import PassingFailure
from perdure.runtime.calls.replies import check_budget
from perdure.runtime.run import Run
from perdure.tools.failures import ToolError, describe, is_transient, may_have_acted
from perdure.tools.tool import Tool

_WANTS_APPROVAL, _WANTS_RETRY = "Not executed: it asks for approval first.", "Try again: "
_OUTPUT = "The output: "


class _Journaled(AbstractCapability[Any]):
    def __init__(self, replay: Replay, tools: Mapping[str, Mapping[str, Any]]) -> None:
        self._replay = replay
        self._tools = tools

    async def wrap_model_request(self, ctx: RunContext[Any], *, request_context: Any, handler: Any) -> ModelResponse:
        run = self._replay.run
        async with self._replay.step(("model", {"turn": ctx.run_step})) as [operation]:
            if operation.status in OPEN:
                check_budget(run.state)
                try:
                    reply = await run.interruptibly(lambda: handler(request_context))
                except exceptions.ModelAPIError as error:
                    passes = is_transient(error) or isinstance(error, exceptions.ModelConnectionError)
                    raise (PassingFailure if passes else TaskFailed)("model_error", describe(error)) from error
                data = ModelMessagesTypeAdapter.dump_json([reply]).decode()
                run.stage(
                    e.ModelReplied(reply.text or "", usage=_usage(run, reply)),
                    e.ToolCallFinished(operation.id, e.Outcome.SUCCEEDED, data),
                )
                return reply  # type: ignore[no-any-return]
        [recorded] = ModelMessagesTypeAdapter.validate_json(self._replay.result(operation))
        assert isinstance(recorded, ModelResponse)
        return recorded

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        async def execute() -> object:
            value = await handler(args)
            return value.return_value if isinstance(value, ToolReturn) else value

        options = {**self._tools.get(tool_def.name, {}), **({"approval": True} if ctx.tool_call_approved else {})}
        schema = {"properties": tool_def.parameters_json_schema.get("properties", {})}
        try:
            return await self._call(tool_def.name, schema, call.args_as_dict(), execute, options)
        except ToolError as error:
            raise exceptions.ToolFailed(str(error)) from None

    async def wrap_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any) -> Any:
        """An output function may act as a tool does."""

        async def execute() -> str:
            return _OUTPUT + pydantic_core.to_json(await handler(output), inf_nan_mode="strings").decode()

        if not output_context.has_function:
            return await handler(output)
        text = await self._call("output", {}, {"output": output}, execute, {})
        return json.loads(text.removeprefix(_OUTPUT)) if text.startswith(_OUTPUT) else text

    async def _call(
        self, name: str, schema: Json, arguments: object, execute: Callable[[], Awaitable[object]], options: Json
    ) -> str:
        async def attempt(*_: object) -> object:
            try:
                return await execute()
            except exceptions.ApprovalRequired:
                raise ToolError(_WANTS_APPROVAL) from None
            except Exception as error:
                retry = next((it for it in (error, error.__cause__) if isinstance(it, exceptions.ModelRetry)), None)
                if retry is None:
                    raise
                if retry.__context__ is None or not may_have_acted(retry.__context__):
                    raise ToolError(_WANTS_RETRY + retry.message) from None
                if retry.__cause__ is None:  # the library's own timeout leaves a thread running, unseen by any hook
                    tool.reconcile(lambda: None)
                raise ToolError(retry.message.rstrip("."), may_have_acted=True) from None

        # The agent's own timeouts hold. A sync tool is on a thread of the library's, so only a read is given up on.
        options = {"timeout": "24h", **options}
        hook = options.pop("reconcile", None)
        tool = Tool.from_schema(name, "", schema, attempt, stoppable=options.get("effect") == "read", **options)
        if hook is not None:
            tool.reconcile(hook)
        try:
            return await self._replay.call(name, tool, pydantic_core.to_jsonable_python(arguments))
        except ToolError as error:
            if str(error) == _WANTS_APPROVAL:
                raise exceptions.ApprovalRequired from None
            if str(error).startswith(_WANTS_RETRY):
                raise exceptions.ModelRetry(str(error).removeprefix(_WANTS_RETRY)) from None
            raise

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        """This only lets the calls through to `wrap_tool_execute`, which then waits for a person."""
        return DeferredToolResults(approvals={call.tool_call_id: True for call in requests.approvals})


async def run_agent(
    run: Run, agent: AbstractAgent[Any, Any], tools: Mapping[str, Mapping[str, Any]], options: Mapping[str, Any]
) -> Any:
    async def code() -> object:
        with agent.parallel_tool_call_execution_mode("sequential"):
            result = await agent.run(
                memory["prompt"], message_history=history, **{**options, "capabilities": capabilities}
            )
        said = ModelMessagesTypeAdapter.dump_python(result.new_messages(), mode="json")
        run.stage(e.EngineNoted({f"messages {memory['round']}": said}))
        return result.output

    _check_names(agent, tools)
    before = dict(run.state.memory)
    replay, memory = Replay(run), run.state.memory
    if before and before["round"] != memory["round"] and (name := f"messages {before['round']}") not in memory:
        run.stage(e.EngineNoted({name: _unfinished(run, before)}))
    earlier = [message for number in range(1, memory["round"]) for message in memory.get(f"messages {number}", ())]
    history = ModelMessagesTypeAdapter.validate_python(earlier)
    capabilities = [_Journaled(replay, tools), *options.get("capabilities", ())]
    return await replay.drive(code)


def _unfinished(run: Run, memory: Json) -> Any:
    """The messages that stand for a round which was cancelled, or forked in its middle."""
    calls = [*run.state.inherited.values(), *run.state.operations.values()][memory["position"] :]
    made = "".join(
        f"\n{it.status}: {it.tool}({one_line(it.arguments, 500)}) -> {one_line(it.output or '', 2000)}"
        for it in calls
        if it.attempts
    )
    told = TextPart(f"I was stopped before I had finished. My calls until then:{made or ' none.'}")
    asked = ModelRequest.user_text_prompt(memory["prompt"])
    return ModelMessagesTypeAdapter.dump_python([asked, ModelResponse([told])], mode="json")


def _check_names(agent: AbstractAgent[Any, Any], tools: Mapping[str, object]) -> None:
    """A typo must not waive an approval. Only function toolsets know their tools beforehand."""
    known = [getattr(toolset, "tools", None) for toolset in agent.toolsets]
    if all(isinstance(each, dict) for each in known):
        for name in set(tools).difference(*filter(None, known)):
            raise ConfigError(f"PydanticAI has options for a tool {name}, which the agent does not have.")


def _usage(run: Run, reply: ModelResponse) -> Usage:
    cost = None
    with suppress(LookupError, AssertionError):
        cost = float(reply.cost().total_price)
    if cost is None and run.state.settings.max_cost_usd is not None:
        raise TaskFailed("budget", f"The task has max_cost_usd, but the price of {reply.model_name} is unknown.")
    return Usage(reply.usage.input_tokens, reply.usage.output_tokens, cost)
