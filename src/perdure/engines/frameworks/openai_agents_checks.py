"""Finds the agents that an SDK agent can reach, and refuses what could act without a guard."""
# ruff: noqa: SLF001

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import agents
from agents.sandbox import SandboxAgent

from perdure.core.errors import ConfigError
from perdure.core.shapes import Json
from perdure.engines.frameworks.guarded import ToolOptions
from perdure.tools.tool import MAX_NAME

# A list of what may pass, so that a kind of tool that a later SDK adds is refused until somebody has looked at it.
_HOSTED = (
    *(agents.WebSearchTool, agents.FileSearchTool, agents.CodeInterpreterTool, agents.ImageGenerationTool),
    *(agents.HostedMCPTool, agents.ToolSearchTool, agents.ProgrammaticToolCallingTool),
)
_OWN_MEMORY = ("session", "conversation_id", "previous_response_id", "auto_previous_response_id")


def name_of(tool: agents.FunctionTool | agents.Handoff[Any, Any]) -> str:
    """As its operations and its options have it. A namespace, or an MCP server, may put a dot in a name."""
    name = tool.tool_name if isinstance(tool, agents.Handoff) else tool.qualified_name
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_NAME]


def has_callback(handoff: Any) -> bool:
    """Whether it has an `on_handoff`, which only a closure knows. Where that cannot be told, it may have one."""
    if not (isinstance(handoff, agents.Handoff) and handoff._agent_ref):
        return False
    try:
        return inspect.getclosurevars(handoff.on_invoke_handoff.args[0]).nonlocals["on_handoff"] is not None  # type: ignore[attr-defined]
    except (AttributeError, LookupError, TypeError):
        return True


def check_options(options: Mapping[str, Any]) -> None:
    parameters = inspect.signature(agents.Runner.run).parameters.values()
    known = [it.name for it in parameters if it.kind is it.KEYWORD_ONLY and it.name not in _OWN_MEMORY]
    for name, value in options.items():
        if name in _OWN_MEMORY and value not in (None, False):
            raise ConfigError(
                f"OpenAIAgents was given {name}, but Perdure keeps the conversation, and a replay would add to it "
                "twice. Leave it out, and submit tasks with thread=."
            )
        if name not in (*known, *_OWN_MEMORY):
            raise ConfigError(f"OpenAIAgents has an unknown option, {name}. Those of Runner.run: {', '.join(known)}.")
    config = options.get("run_config")
    if config.get("input_queue") if isinstance(config, dict) else getattr(config, "input_queue", None):
        raise ConfigError("A replay would lose what comes through an input_queue. Leave it out, and use task.send.")


def check_agent(agent: agents.Agent[Any]) -> None:
    if isinstance(agent, SandboxAgent):
        raise ConfigError(
            f"Agent {agent.name} is a SandboxAgent, whose workspace a replay would not bring back. "
            "Use a plain Agent, with function tools that work in a lasting folder."
        )
    for tool in agent.tools:
        is_hosted = isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and tool.executor is None)
        if not (is_hosted or isinstance(tool, agents.FunctionTool)):
            raise ConfigError(
                f"Agent {agent.name} has a {type(tool).__name__}, whose calls Perdure cannot guard, so a replay "
                "would repeat them. Give it a function_tool that does the same work."
            )
    for server in agent.mcp_servers:
        if getattr(server, "max_retry_attempts", 0):
            raise ConfigError(
                f"An MCP server of agent {agent.name} has max_retry_attempts, which repeats calls that may have "
                'acted. Leave it out, and give the tools that are safe to repeat {"effect": "idempotent"}.'
            )


def family_of(given: Sequence[Any]) -> list[agents.Agent[Any]]:
    """These agents and all that they can reach, each of them checked."""
    for each in given:
        if not isinstance(each, agents.Agent):
            raise ConfigError(f"{each!r:.100} is not an agent of the OpenAI Agents SDK. Give an agents.Agent.")
    family = list(given)
    for agent in family:
        check_agent(agent)
        for other in _named_by(agent):
            if isinstance(other, agents.Agent) and not any(other is it for it in family):
                family.append(other)
    return family


def _named_by(agent: agents.Agent[Any]) -> Iterator[object]:
    for handoff in agent.handoffs:
        yield handoff._agent_ref() if isinstance(handoff, agents.Handoff) and handoff._agent_ref else handoff
    for tool in agent.tools:
        yield getattr(tool, "_agent_instance", None)
        with suppress(AttributeError, TypeError, ValueError):  # a function may run an agent that it names
            names = inspect.getclosurevars(inspect.unwrap(tool))  # type: ignore[arg-type]
            yield from (*names.nonlocals.values(), *names.globals.values())


def parameters_of(family: Sequence[Any], options: ToolOptions, served: Iterable[object] = ()) -> dict[str, Json]:
    """`served` are the tools of the family's MCP servers."""
    handoffs = filter(has_callback, [it for agent in family for it in agent.handoffs])
    known = {name_of(it): it.input_json_schema.get("properties", {}) for it in handoffs}
    for tool in (*(it for agent in family for it in agent.tools), *served):
        if isinstance(tool, agents.FunctionTool):
            known[name := name_of(tool)] = tool.params_json_schema.get("properties", {})
            if tool._is_agent_tool and (others := sorted(options.get(name, {}).keys() - {"approval"})):
                raise ConfigError(
                    f"Tool {name} is an agent, which takes only the option approval. "
                    f"Give {others[0]} to the tools that it calls."
                )
    return known
