"""An SDK agent's tool calls, each as an operation. Its MCP tools are function tools too."""
# ruff: noqa: SLF001

import copy
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_type_hints

import agents
import pydantic
from agents import tool as sdk
from agents._function_tool_arguments import FunctionToolApproval
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval

from perdure.core.content import Content, Data
from perdure.core.effects import Effect
from perdure.core.errors import ConfigError
from perdure.core.events import Outcome
from perdure.core.journal import Operation
from perdure.engines.frameworks.guarded import guarded
from perdure.engines.frameworks.openai_agents_arguments import Checked
from perdure.engines.frameworks.openai_agents_checks import has_callback, name_of
from perdure.engines.frameworks.openai_agents_files import as_output, with_files
from perdure.engines.frameworks.openai_agents_scope import Scope
from perdure.tools.arguments import BadArguments
from perdure.tools.failures import ToolError, describe, is_transient, may_have_acted
from perdure.tools.tool import Tool, expect_wait

# The SDK keeps an exception from the model, so what follows _CAUSE is for the journal alone. Stored results have both.
_CAUSE, _ENDS_THE_RUN = "\n\nThe cause: ", "It has no failure_error_function."
_MCP_REFUSALS = (-32600, -32601, -32602)  # the server has turned the request down unrun


async def let_through(scope: Scope, _: object, tool: Any, context: object, text: str, *rest: Any, **more: Any) -> Any:
    """The SDK would end its run to ask for an approval. `call` asks in its place, and holds only that call."""
    return FunctionToolApproval("invoke", tool, tool.on_invoke_tool, text)


async def call(
    scope: Scope,
    invoke: Any,
    *,
    function_tool: agents.FunctionTool,
    context: ToolContext[Any],
    arguments: str,
    **rest: Any,
) -> Any:
    tool, name, key = function_tool, name_of(function_tool), scope.key(f"call {context.tool_call_id}")
    asked = await evaluate_function_tool_approval(tool, context, arguments, context.tool_call_id)
    options = {**scope.tools.get(name, {}), **({} if asked.outcome == "invoke" else {"approval": True})}
    try:
        given = await _checked(scope, key, tool, arguments, options)
        if tool._is_agent_tool:  # it only starts an agent, which a replay starts again and whose calls are guarded
            start = guarded(name, given.parameters, _started, given.options | {"effect": "read"})
            await scope.run.call(start, given.recorded, key=key)
            with scope.entered(key):
                return await invoke(function_tool=tool, context=context, arguments=arguments, **rest)
        step = _Step(scope, key, context.context, partial(_outcome, invoke, tool, context, arguments))
        ours = guarded(name, given.parameters, step.attempt, given.options)
        if "WaitFor" in str(_returns(tool)):
            expect_wait(ours)
        result = await step.take(ours, given.recorded)
    except ToolError as error:
        told = str(error) if error.may_have_acted else str(error).partition(_CAUSE)[0]
        if told == _ENDS_THE_RUN:
            raise
        return sdk._FunctionToolInvocationResult(told, is_sdk_generated_error=True)
    # A note in place of the value, as for a call that was done before, cannot fit the schema of the output.
    is_note = tool.output_json_schema is not None and not result.text.startswith("{")
    return sdk._FunctionToolInvocationResult(_value(tool, result), is_sdk_generated_error=is_note)


async def handoffs(scope: Scope, get_handoffs: Any, *arguments: Any) -> list[agents.Handoff[Any, Any]]:
    return [
        replace(it, on_invoke_handoff=partial(_hand_off, scope, it)) if has_callback(it) else it
        for it in await get_handoffs(*arguments)
    ]


async def _hand_off(scope: Scope, handoff: Any, context: Any, text: str) -> Any:
    """An `on_handoff` may act, so it is a call. If it does not succeed, the SDK takes the handoff to have failed."""

    async def hand_off() -> str:
        await handoff.on_invoke_handoff(context, text)
        return f"Handed over to {handoff.agent_name}."

    name, step = name_of(handoff), _Step(scope, scope.key("handoff"), context.context, hand_off)
    tool = guarded(name, handoff.input_json_schema.get("properties", {}), step.attempt, scope.tools.get(name, {}))
    await step.take(tool, json.loads(text or "{}"))
    return handoff._agent_ref()


@dataclass
class _Step:
    scope: Scope
    key: str
    shared: object  # the run's `context`
    work: Callable[[], Awaitable[object]]
    has_run: bool = False
    is_unsafe: bool = True

    async def take(self, tool: Tool, arguments: Mapping[str, Any]) -> Content:
        self.is_unsafe = tool.effect is Effect.UNSAFE
        if self._inner_calls():  # only this operation replays them, so a person is asked now, not at the model's repeat
            tool.on_unknown = "ask"
        try:
            result = await self.scope.run.call(tool, arguments, key=self.key)
        except ToolError:
            await self._write_again(tool)
            raise
        await self._write_again(tool)
        return result

    async def attempt(self) -> object:
        self.has_run = True
        if self.is_unsafe:
            self.scope.run.shelter()
        try:
            with self.scope.entered(self.key), self.scope.writes.noted(self.key, self.shared):
                return await self.work()
        except Exception as error:
            acts = [it.tool for it in self._inner_calls() if it.attempts and it.status is not Outcome.FAILED]
            if not acts or may_have_acted(error):
                raise
            # As a plain failure, it would be called again, and its agent would act anew.
            text = f"it failed after its agent had called {acts[-1]}: {describe(error).rpartition(_CAUSE)[2]}"
            raise ToolError(text, transient=is_transient(error), may_have_acted=True) from error

    def _inner_calls(self) -> list[Operation]:
        """Those of the agents that the tool has run, but for reads."""
        task = self.scope.run.task
        own = {step.operation for step in task.steps.recorded if step.key == self.key}
        inner = [task.operation(step.operation) for step in task.steps.recorded if step.parent in own]
        return [it for it in inner if it.tool != "model" and it.effect is not Effect.READ]

    async def _write_again(self, tool: Tool) -> None:
        if not self.has_run:
            await self.scope.writes.replay(self.key, self.shared, tool.name)


async def _checked(scope: Scope, key: str, tool: agents.FunctionTool, text: str, options: Mapping[str, Any]) -> Checked:
    try:
        return Checked(tool, text, options)
    except BadArguments as error:
        await scope.run.refused_call(guarded(name_of(tool), {}, _started, {}), {}, str(error), key=key)
        raise


async def _outcome(invoke: Any, tool: agents.FunctionTool, context: ToolContext[Any], arguments: str) -> object:
    """The SDK words every exception alike, a timeout too. So a copy is called that raises, and the words come after."""
    bare = sdk.set_function_tool_failure_error_function(copy.copy(tool), None)
    bare.timeout_behavior = "raise_exception"
    try:
        result = await invoke(function_tool=bare, context=context, arguments=arguments)
    except Exception as error:
        is_lost = tool._mcp_tool_binding is not None and getattr(error, "code", None) not in _MCP_REFUSALS
        if is_lost or may_have_acted(error):
            raise ToolError(describe(error), transient=is_transient(error), may_have_acted=True) from error
        told = await sdk.maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=error
        )
        if isinstance(error, ToolError | ConfigError) and tool._use_default_failure_error_function:
            raise  # its message was written to be shown
        text = f"{_ENDS_THE_RUN if told is None else told}{_CAUSE}{describe(error)}"
        raise ToolError(text, transient=is_transient(error), may_have_acted=False) from error
    if result.is_sdk_generated_error:  # a tool that wraps another has let the SDK swallow the exception
        raise ToolError("it failed, and its error was hidden", may_have_acted=True)
    return with_files(result.output)


def _returns(tool: agents.FunctionTool) -> Any:
    function: Any = getattr(tool, "__wrapped__", None)
    with suppress(NameError, TypeError):
        return get_type_hints(function).get("return")
    return getattr(function, "__annotations__", {}).get("return")


def _value(tool: agents.FunctionTool, result: Content) -> object:
    """As the tool gave it, as far as its return annotation tells, since guardrails and hooks look at it."""
    if result.has_files:
        return as_output(result)
    if len(result.parts) != 1 or not isinstance(data := result.parts[0], Data):
        return result.text
    with suppress(Exception):
        return pydantic.TypeAdapter(_returns(tool) or Any).validate_json(data.json, by_name=True)
    return data.value


async def _started() -> str:
    return "Started."
