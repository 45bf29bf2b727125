"""The capability that takes a Pydantic AI agent's model requests and tool calls through the log."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pydantic_core
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, exceptions
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, ToolReturn

from perdure.core import events as e
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.messages import Usage
from perdure.core.operations import OPEN
from perdure.engines.replay import Replay
from perdure.runtime.failures import PassingFailure
from perdure.runtime.replies import check_budget
from perdure.runtime.run import Run
from perdure.tools.context import ToolContext
from perdure.tools.failures import ToolError, describe, is_transient
from perdure.tools.tool import Tool

_WANTS_APPROVAL, _WANTS_RETRY = "Not executed: it asks for approval first.", "Try again: "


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
        async def execute(arguments: object, context: ToolContext) -> object:
            try:
                value = await handler(args)
            except exceptions.ApprovalRequired:
                raise ToolError(_WANTS_APPROVAL) from None
            except exceptions.ModelRetry as retry:
                raise ToolError(_WANTS_RETRY + retry.message) from retry
            return value.return_value if isinstance(value, ToolReturn) else value

        options = {**self._tools.get(tool_def.name, {}), **({"approval": True} if ctx.tool_call_approved else {})}
        hook, schema = (
            options.pop("reconcile", None),
            {"properties": tool_def.parameters_json_schema.get("properties", {})},
        )
        # A sync tool is on a thread of the library's, so only a read is ever given up on.
        tool = Tool.from_schema(
            tool_def.name, "", schema, execute, stoppable=options.get("effect") == "read", **options
        )
        if hook is not None:
            tool.reconcile(hook)
        try:
            return await self._replay.call(tool.name, tool, pydantic_core.to_jsonable_python(call.args_as_dict()))
        except ToolError as error:
            if str(error) == _WANTS_APPROVAL:
                raise exceptions.ApprovalRequired from None
            if str(error).startswith(_WANTS_RETRY):
                raise exceptions.ModelRetry(str(error).removeprefix(_WANTS_RETRY)) from None
            raise exceptions.ToolFailed(str(error)) from None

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
    replay, memory = Replay(run), run.state.memory
    earlier = [message for number in range(1, memory["round"]) for message in memory.get(f"messages {number}", ())]
    history = ModelMessagesTypeAdapter.validate_python(earlier)
    capabilities = [_Journaled(replay, tools), *options.get("capabilities", ())]
    return await replay.drive(code)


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
