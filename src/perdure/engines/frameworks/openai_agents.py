"""An existing agent of the OpenAI Agents SDK as an engine."""

import asyncio
import os
import uuid
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, get_args

from perdure.core.checks import choice
from perdure.core.errors import missing_extra
from perdure.engines.frameworks.guarded import Framework, FromContext, ToolOptions
from perdure.engines.frameworks.history import History
from perdure.engines.frameworks.openai_agents_scope import Scope
from perdure.engines.frameworks.writes import OnChange, Writes
from perdure.runtime.port import BuiltInRun

if TYPE_CHECKING:
    from agents import Agent


class OpenAIAgents(Framework):
    name = "openai-agents"
    title = "the OpenAI Agents SDK"

    def __init__(
        self,
        agent: "Agent[Any]",
        *,
        tools: ToolOptions | None = None,
        from_context: FromContext | None = None,
        agents: "Sequence[Agent[Any]]" = (),
        on_context_change: OnChange = "fail",
        **options: Any,
    ) -> None:
        """`tools` maps a tool's name to options of `tool`, and to its `reconcile` hook. The rest go to `Runner.run`.

        Args:
            from_context: Gives more options of `Runner.run`, such as its `context`, from a task's context.
            agents: Those that a tool or a handoff picks only as it runs, so that their tools are known.
            on_context_change: What a replay does about a field of `context` that a tool wrote to, and that it has lost.
        """
        if find_spec("agents") is None:
            raise missing_extra("An agent of the OpenAI Agents SDK", "openai-agents", "openai-agents")
        super().__init__(tools, from_context, options)
        from perdure.engines.frameworks.openai_agents_hooks import install

        install()  # first, since the other modules import what it looks for
        from perdure.engines.frameworks import openai_agents_checks as checks

        checks.check_options(options)
        self._agents = [agent, *(agents if isinstance(agents, list | tuple) else [agents])]
        self._on_change: Any = choice(on_context_change, "on_context_change", get_args(OnChange))
        self._id = uuid.uuid4().hex
        family = checks.family_of(self._agents)
        if not any(each.mcp_servers for each in family):  # else its tools are known only once a task has connected
            self._check_tools(checks.parameters_of(family, self._tools))

    async def run(self, run: BuiltInRun[History]) -> Any:
        from perdure.engines.frameworks import openai_agents_checks as checks
        from perdure.engines.frameworks.openai_agents_rounds import run_round
        from perdure.engines.frameworks.openai_agents_servers import connected, tools_of

        options, family = self._run_options(run), checks.family_of(self._agents)
        checks.check_options(options)
        writes = Writes(run, self._on_change, self._options.get("context"), f"{self._id} {os.getpid()}")
        async with connected(family):
            self._check_tools(checks.parameters_of(family, self._tools, await tools_of(family, options.get("context"))))
            return await run_round(Scope(run, self._tools, writes, asyncio.get_running_loop()), family[0], options)
