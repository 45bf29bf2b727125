"""The places where the SDK is made to go through the log. Its own `RunHooks` can watch a call, but not answer it.

Each is private to the SDK, so each is checked before any is replaced. Outside a task, all do what they did before.
"""

import asyncio
import inspect
import json
import pkgutil
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Any

from perdure.core.errors import ConfigError
from perdure.core.secrets import scrub
from perdure.engines.frameworks.openai_agents_scope import Scope, current, digest

_LOOP, _TOOLS = "agents.run_internal.run_loop", "agents.run_internal.tool_execution"
_CHAT_STREAM = "agents.models.chatcmpl_stream_handler.ChatCmplStreamHandler.handle_stream"

# Each name, with a function that must still call it by that name, or else with None.
_NEEDED = {
    "agents.run.AgentRunner.run": None,
    "agents.run.AgentRunner.run_streamed": None,
    f"{_LOOP}.get_model": f"{_LOOP}.get_new_response",
    f"{_LOOP}.get_handoffs": f"{_LOOP}._prepare_turn",
    f"{_LOOP}.get_response_with_retry": f"{_LOOP}.get_new_response",
    f"{_LOOP}.stream_response_with_retry": f"{_LOOP}.run_single_turn_streamed",
    f"{_TOOLS}.evaluate_function_tool_approval": f"{_TOOLS}.function_needs_approval",
    f"{_TOOLS}._invoke_function_tool_with_metadata": (
        f"{_TOOLS}._FunctionToolBatchExecutor._invoke_tool_and_run_post_invoke"
    ),
    _CHAT_STREAM: None,
    "agents._function_tool_arguments.FunctionToolApproval": None,
    "agents.tool._FailureHandlingFunctionToolInvoker.prepare_arguments": None,
    "agents.util._approvals.evaluate_function_tool_approval": None,
    "agents.tool._FunctionToolInvocationResult": None,
    "agents.tool.set_function_tool_failure_error_function": None,
    "agents.tool.maybe_invoke_function_tool_failure_error_function": None,
    "agents.FunctionTool._is_agent_tool": None,
    "agents.FunctionTool._agent_instance": None,
    "agents.FunctionTool._mcp_tool_binding": None,
    "agents.FunctionTool._use_default_failure_error_function": None,
    "agents.Handoff._agent_ref": None,
    "agents.ItemHelpers._convert_tool_output_as_structured": None,
    "agents.ModelResponse._from_provider_output": None,
    "agents.ModelResponse._ordered_output": None,
}


def install() -> None:
    for name, caller in _NEEDED.items():
        if not _is_there(name, caller):
            raise ConfigError(
                f"Perdure cannot guard the calls of openai-agents {version('openai-agents')}, which does not use "
                f"{name}. Upgrade Perdure, or run: pip install 'openai-agents==0.30.*'"
            )
    from perdure.engines.frameworks import openai_agents_calls as calls
    from perdure.engines.frameworks import openai_agents_replies as replies

    _replace("agents.run.AgentRunner.run", _run)
    _replace("agents.run.AgentRunner.run_streamed", _run_streamed)
    _replace(f"{_LOOP}.get_model", replies.model)
    _replace(f"{_LOOP}.get_response_with_retry", replies.reply)
    _replace(f"{_LOOP}.stream_response_with_retry", replies.streamed_reply)
    _replace(_CHAT_STREAM, replies.to_its_end)
    _replace(f"{_LOOP}.get_handoffs", calls.handoffs)
    _replace(f"{_TOOLS}._invoke_function_tool_with_metadata", calls.call)
    _replace(f"{_TOOLS}.evaluate_function_tool_approval", calls.let_through)


def _is_there(name: str, caller: str | None) -> bool:
    try:
        pkgutil.resolve_name(name)
        return not caller or name.rpartition(".")[2] in inspect.unwrap(pkgutil.resolve_name(caller)).__code__.co_names
    except (ImportError, AttributeError):
        return False


def _replace(name: str, hook: Callable[..., Any]) -> None:
    place, _, attribute = name.rpartition(".")
    original = getattr(owner := pkgutil.resolve_name(place), attribute)

    @wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        if (scope := current.get()) is None:
            return original(*arguments, **options)
        return hook(scope, original, *arguments, **options)

    if not hasattr(original, "is_perdure_hook"):
        vars(hooked)["is_perdure_hook"] = True
        setattr(owner, attribute, staticmethod(hooked) if inspect.ismethod(original) else hooked)


async def _run(scope: Scope, run: Any, runner: object, starting_agent: Any, input: object, **options: Any) -> Any:
    if asyncio.get_running_loop() is not scope.loop:  # a sync tool has a loop of its own, and the log is not on it
        work = _run(scope, run, runner, starting_agent, input, **options)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, scope.loop))
    with _run_of(scope, starting_agent, input):
        return await run(runner, starting_agent, input, **options)


def _run_streamed(scope: Scope, run: Any, runner: object, starting_agent: Any, input: object, **options: Any) -> Any:
    with _run_of(scope, starting_agent, input):
        return run(runner, starting_agent, input, **options)


def _run_of(scope: Scope, agent: Any, input: object) -> Any:
    """Two runs of one agent are told apart by their order, so a replay that swaps them must not get their replies."""
    label = {"input": digest(scrub(json.dumps(input, default=lambda _: None)))} if scope.depth else {}
    return scope.entered(scope.key(f"run {agent.name}"), label=label)
