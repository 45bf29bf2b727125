"""The capability that takes a Pydantic AI agent's model requests and tool calls through the log."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import pydantic_core
from pydantic_ai import DeferredToolRequests, DeferredToolResults, FunctionToolset, RunContext, exceptions
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolReturn,
    UserPromptPart,
)

from perdure.core.content import Content
from perdure.core.effects import Effect
from perdure.core.errors import ConfigError, TaskFailed
from perdure.core.messages import Usage
from perdure.core.shapes import Json
from perdure.engines.frameworks.history import History
from perdure.engines.frameworks.providers import budgeted
from perdure.engines.frameworks.pydantic_files import Files, without_bytes
from perdure.engines.frameworks.pydantic_streams import Streamed, can_stream
from perdure.engines.replayed import as_result
from perdure.models.errors import refusal
from perdure.models.protocol import FailureKind, ModelError
from perdure.runtime.port import ATTEMPTS, REPEATED, BuiltInRun, OneAtATime, as_json, is_same_call
from perdure.tools.context import ToolContext
from perdure.tools.failures import ToolError, describe, is_transient, may_have_acted
from perdure.tools.once import EffectKey
from perdure.tools.signature import hook
from perdure.tools.tool import BadArguments, Tool, expect_wait

_WANTS_APPROVAL, _WANTS_RETRY = "Not executed: it asks for approval first.", "Try again: "
_OUTPUT = "The output: "
_REPEATS_A_FAILURE = "Not executed: an earlier call of this turn was the same, and it did not succeed."


class _Journaled(AbstractCapability[Any]):
    def __init__(self, run: BuiltInRun[History], tools: Mapping[str, Mapping[str, Any]], waiting: Set[str]) -> None:
        self._run = run
        self._in_turn = OneAtATime(run)
        self._tools = tools
        self._waiting = waiting  # the tools that may return WaitFor
        self._made: list[tuple[str, str, str]] = []  # this reply's calls: tool, arguments, and what a repeat is told

    def get_instructions(self) -> str | None:
        return self._run.instructions or None

    def get_wrapper_model(self, model: Any) -> Streamed | None:
        return Streamed(model, self._run) if can_stream(model) else None

    async def wrap_model_request(self, ctx: RunContext[Any], *, request_context: Any, handler: Any) -> ModelResponse:
        fresh: list[ModelResponse] = []
        self._made.clear()

        async def ask() -> tuple[str, Usage, str]:
            try:
                fresh.append(reply := await handler(request_context))
            except exceptions.ModelAPIError as error:
                raise _model_error(error) from error
            return reply.text or "", _usage(self._run, reply), ModelMessagesTypeAdapter.dump_json([reply]).decode()

        record = await self._in_turn.own_model(request_context.model.model_name, {"turn": ctx.run_step}, ask)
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
        if (once_per := options.get("once_per")) is not None:
            options["once_per"] = _on_validated(tool_def.name, once_per, schema, call.args_as_dict() | args)
        try:
            return without_bytes(await self._call(tool_def.name, schema, call.args_as_dict(), execute, options))
        except ToolError as error:
            raise exceptions.ToolFailed(str(error)) from None

    async def wrap_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any, handler: Any) -> Any:
        """An output function may have side effects, so it is recorded as a tool call."""

        async def execute() -> str:
            return _OUTPUT + pydantic_core.to_json(await handler(output), inf_nan_mode="strings").decode()

        if not output_context.has_function:
            return await handler(output)
        try:
            text = (await self._call("output", {}, {"output": output}, execute, {})).text
        except ToolError as error:
            if str(error) not in (REPEATED, _REPEATS_A_FAILURE):
                raise
            raise exceptions.ModelRetry(str(error)) from None
        return json.loads(text.removeprefix(_OUTPUT)) if text.startswith(_OUTPUT) else text

    async def _call(
        self, name: str, schema: Json, arguments: object, execute: Callable[[], Awaitable[object]], options: Json
    ) -> Content:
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
        reconciler = options.pop("reconcile", None)
        tool = Tool.from_schema(name, "", schema, attempt, stoppable=options.get("effect") == "read", **options)
        if reconciler is not None:
            tool.reconcile(reconciler)
        if name in self._waiting:
            expect_wait(tool)
        try:
            return await self._once_a_reply(tool, pydantic_core.to_jsonable_python(arguments))
        except ToolError as error:
            if str(error) == _WANTS_APPROVAL:
                raise exceptions.ApprovalRequired from None
            if str(error).startswith(_WANTS_RETRY):
                raise exceptions.ModelRetry(str(error).removeprefix(_WANTS_RETRY)) from None
            raise

    async def _once_a_reply(self, tool: Tool, arguments: Json) -> Content:
        """Models write a call twice by mistake, so a reply's second copy of an unsafe one is not run."""
        text = as_json(arguments, f"The arguments of {tool.name}")
        with suppress(BadArguments):
            for name, earlier, why in self._made if tool.effect is Effect.UNSAFE else ():
                if name == tool.name and is_same_call(earlier, tool, tool.validate(text)):
                    return await self._in_turn.refused_call(tool, arguments, why)
        try:
            result = await self._in_turn.call(tool, arguments)
        except ToolError as error:
            if str(error) != _WANTS_APPROVAL:  # that call is yet to be made
                self._made.append((tool.name, text, _REPEATS_A_FAILURE))
            raise
        self._made.append((tool.name, text, REPEATED))
        return result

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
    files = Files(run)
    prompt, history = await files.prompt(), list(_earlier_messages(run.own))
    capabilities = [_Journaled(run, tools, _waiting_tools(agent)), files, *options.get("capabilities", ())]
    # An agent that has an output type of its own keeps it, and its result is checked against ours afterwards.
    output = run.output if agent.output_type is str and "output_type" not in options else None
    if output is not None:  # a retry of the task replays the bad answers, so it needs more tries
        tries = ATTEMPTS * (1 + run.task.lifecycle.retries)
        options = {"output_type": output.kind, "retries": {"output": tries - 1}, **options}
    try:
        with agent.parallel_tool_call_execution_mode("sequential"):
            result = await agent.run(prompt, message_history=history, **{**options, "capabilities": capabilities})
    except exceptions.OutputRetriesExceeded as error:
        if run.output is None:
            raise
        raise TaskFailed("bad_output", f"The model's answer did not fit its type: {describe(error)}") from error
    messages = files.to_store(result.new_messages())
    run.report(run.own.noting(ModelMessagesTypeAdapter.dump_python(messages, mode="json")))
    return output.to_json(result.output) if output else as_result(result.output)


def _earlier_messages(history: History) -> Iterator[ModelMessage]:
    def said(is_reply: bool, content: Content) -> ModelMessage:
        return (
            ModelResponse([TextPart(content.text)])
            if is_reply
            else ModelRequest([UserPromptPart(without_bytes(content))])
        )

    for number in range(1, history.round + 1):
        yield from (said(*each) for each in history.skipped.get(number, ()))
        if number in history.unfinished:
            prompt, calls = history.unfinished[number]
            yield from (said(False, prompt), said(True, Content(calls)))
        elif number < history.round:
            yield from ModelMessagesTypeAdapter.validate_python(history.messages[number])


def _listed_tools(agent: AbstractAgent[Any, Any]) -> Iterator[tuple[str, Any]]:
    for toolset in agent.toolsets:
        if isinstance(toolset, FunctionToolset):
            yield from toolset.tools.items()


def _waiting_tools(agent: AbstractAgent[Any, Any]) -> set[str]:
    returns = {name: inspect.signature(it.function).return_annotation for name, it in _listed_tools(agent)}
    return {name for name, annotation in returns.items() if "WaitFor" in str(annotation)}  # it may be a string


def check_once_per(agent: AbstractAgent[Any, Any], tools: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a wrong `once_per` now, where the tool is known already, and not only when a task calls it."""
    for name, tool in _listed_tools(agent):
        if (once_per := tools.get(name, {}).get("once_per")) is not None:
            EffectKey(name, once_per, tool.function_schema.json_schema.get("properties", {}))


def _on_validated(tool: str, once_per: Any, schema: Json, values: Json) -> Callable[[ToolContext], object]:
    """A key must come from what the tool gets. From what the model wrote, 7 and "7" would be two effects."""

    def key(ctx: ToolContext) -> object:
        if callable(once_per):
            return hook(once_per, f"The once_per of tool {tool}", schema["properties"])(values, ctx)
        return [values.get(name) for name in ([once_per] if isinstance(once_per, str) else once_per)]

    EffectKey(tool, once_per, schema["properties"])  # it refuses a wrong one
    return key


def _check_names(agent: AbstractAgent[Any, Any], tools: Mapping[str, object]) -> None:
    """Refuse options for an unknown tool, since a typo would waive its approval. Only function toolsets list theirs."""
    known = [getattr(toolset, "tools", None) for toolset in agent.toolsets]
    if all(isinstance(each, dict) for each in known):
        for name in set(tools).difference(*filter(None, known)):
            raise ConfigError(f"PydanticAI has options for a tool {name}, which the agent does not have.")


def _model_error(error: exceptions.ModelAPIError) -> ModelError:
    if isinstance(error, exceptions.ModelHTTPError):
        return refusal(error.model_name, error.status_code, error.body, error.headers)
    kinds: dict[FailureKind, tuple[type[Exception], ...]] = {
        "unreachable": (exceptions.ModelConnectionError,),
        "transient": (exceptions.ModelRateLimitError, exceptions.ModelUnavailableError, exceptions.ModelServerError),
        "quota": (exceptions.ModelQuotaExceededError,),
    }
    kind = next((kind for kind, classes in kinds.items() if isinstance(error, classes)), None)
    return ModelError(kind or ("garbled" if is_transient(error) else "fatal"), describe(error))


def _usage(run: BuiltInRun[History], reply: ModelResponse) -> Usage:
    cost, used = None, reply.usage
    with suppress(LookupError, AssertionError, ValueError):
        cost = float(reply.cost().total_price)
    usage = Usage(used.input_tokens, used.output_tokens, cost, used.cache_read_tokens, used.cache_write_tokens)
    budgeted(run.task, str(reply.model_name), None if used.unmeasured_requests else usage)
    return usage
