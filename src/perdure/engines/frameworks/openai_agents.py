"""An existing agent of the OpenAI Agents SDK as an engine."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from perdure.core.errors import missing_extra
from perdure.engines.frameworks.guarded import Framework, FromContext, ToolOptions
from perdure.engines.frameworks.history import History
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
        **options: Any,
    ) -> None:
        """`tools` maps a tool's name to options of `tool`, and to its `reconcile` hook. The rest go to `Runner.run`."""
        if find_spec("agents") is None or find_spec("agents.run") is None:  # an app may have an agents.py of its own
            raise missing_extra("An agent of the OpenAI Agents SDK", "openai-agents", "openai-agents")
        super().__init__(tools, from_context, options)
        from perdure.engines.frameworks import openai_agents_checks as checks
        from perdure.engines.frameworks.openai_agents_hooks import install

        install()
        checks.check_options(options)
        self._agent = agent
        family = checks.family_of(agent)
        if not any(each.mcp_servers for each in family):  # else its tools are known only once a task has connected
            self._check_tools(checks.parameters_of(family, self._tools))

    async def run(self, run: BuiltInRun[History]) -> Any:
        from perdure.engines.frameworks import openai_agents_checks as checks
        from perdure.engines.frameworks.openai_agents_rounds import run_round
        from perdure.engines.frameworks.openai_agents_servers import connected, tools_of

        options, family = self._run_options(run), checks.family_of(self._agent)
        checks.check_options(options)
        async with connected(family):
            self._check_tools(checks.parameters_of(family, self._tools, await tools_of(family, options.get("context"))))
            return await run_round(run, self._agent, self._tools, options)
