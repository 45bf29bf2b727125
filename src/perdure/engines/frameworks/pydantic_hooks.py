"""The capability that takes a Pydantic AI agent's model requests and tool calls through the log."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import pydantic_core
from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, exceptions
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolReturn,
)

from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.messages import Usage
from perdure.core.shapes import Json
from perdure.engines.frameworks.history import History
from perdure.engines.replayed import as_result
from perdure.runtime.port import BuiltInRun, OneAtATime, PassingFailure
from perdure.tools.failures import ToolError, describe, is_transient, may_have_acted
from perdure.tools.tool import Tool

_WANTS_APPROVAL, _WANTS_RETRY = "Not executed: it asks for approval first.", "Try again: "
_OUTPUT = "The output: "


class _Journaled(AbstractCapability[Any]):
    def __init__(self, run: BuiltInRun[History], tools: Mapping[str, Mapping[str, Any]]) -> None:
        self._run = run
        self._in_turn = OneAtATime(run)
        self._tools = tools

    async def wrap_model_request(self, ctx: RunContext[Any], *, request_context: Any, handler: Any) -> ModelResponse:
        fresh: list[ModelResponse] = []

        async def ask() -> tuple[str, Usage, str]:
            try:
                fresh.append(reply := await handler(request_context))
            except exceptions.ModelAPIError as error:
                passes = is_transient(error) or isinstance(error, exceptions.ModelConnectionError)
                raise (PassingFailure if passes else TaskFailed)("model_error", describe(error)) from error
            return reply.text or "", _usage(self._run, reply), ModelMessagesTypeAdapter.dump_json([reply]).decode()

        record = await self._in_turn.own_model({"turn": ctx.run_step}, ask)
        [reply] = fresh or ModelMessagesTypeAdapter.validate_json(record)
        assert isinstance(reply, ModelResponse)
        return reply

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
        """An output function may have side effects, so it is recorded as a tool call."""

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
                if not may_have_acted(retry.__context__):
                    raise ToolError(_WANTS_RETRY + retry.message) from None
                if retry.__cause__ is None:  # the library's own timeout leaves a thread running, unseen by any hook
                    tool.reconcile(lambda: None)
                raise ToolError(retry.message.rstrip("."), may_have_acted=True) from None

        # The agent's own timeouts apply. A sync tool's thread cannot be stopped, so only a read may be abandoned.
        options = {"timeout": "24h", **options}
        hook = options.pop("reconcile", None)
        tool = Tool.from_schema(name, "", schema, attempt, stoppable=options.get("effect") == "read", **options)
        if hook is not None:
            tool.reconcile(hook)
        try:
            return (await self._in_turn.call(tool, pydantic_core.to_jsonable_python(arguments))).text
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
    run: BuiltInRun[History],
    agent: AbstractAgent[Any, Any],
    tools: Mapping[str, Mapping[str, Any]],
    options: Mapping[str, Any],
) -> Any:
    _check_names(agent, tools)
    prompt, capabilities = run.prompt.text, [_Journaled(run, tools), *options.get("capabilities", ())]
    with agent.parallel_tool_call_execution_mode("sequential"):
        result = await agent.run(
            prompt, message_history=list(_earlier_messages(run.own)), **{**options, "capabilities": capabilities}
        )
    run.report(run.own.noting(ModelMessagesTypeAdapter.dump_python(result.new_messages(), mode="json")))
    return as_result(result.output)


def _earlier_messages(history: History) -> Iterator[ModelMessage]:
    for number in range(1, history.round):
        if number in history.messages:
            yield from ModelMessagesTypeAdapter.validate_python(history.messages[number])
        else:
            prompt, calls = history.unfinished[number]
            yield from (ModelRequest.user_text_prompt(prompt), ModelResponse([TextPart(calls)]))


def _check_names(agent: AbstractAgent[Any, Any], tools: Mapping[str, object]) -> None:
    """Refuse options for an unknown tool, since a typo would waive its approval. Only function toolsets list theirs."""
    known = [getattr(toolset, "tools", None) for toolset in agent.toolsets]
    if all(isinstance(each, dict) for each in known):
        for name in set(tools).difference(*filter(None, known)):
            raise ConfigError(f"PydanticAI has options for a tool {name}, which the agent does not have.")


def _usage(run: BuiltInRun[History], reply: ModelResponse) -> Usage:
    cost = None
    with suppress(LookupError, AssertionError):
        cost = float(reply.cost().total_price)
    if cost is None and run.task.settings.max_cost_usd is not None:
        raise TaskFailed("budget", f"The task has max_cost_usd, but the price of {reply.model_name} is unknown.")
    return Usage(reply.usage.input_tokens, reply.usage.output_tokens, cost, reply.usage.cache_read_tokens)
