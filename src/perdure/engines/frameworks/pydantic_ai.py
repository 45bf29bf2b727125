"""An existing Pydantic AI agent as an engine."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from perdure.core.errors import ConfigError, missing_extra
from perdure.engines.frameworks.guarded import Framework, FromContext, ToolOptions
from perdure.engines.frameworks.history import History
from perdure.runtime.port import BuiltInRun

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent


class PydanticAI(Framework):
    name = "pydantic-ai"
    title = "Pydantic AI"

    def __init__(
        self,
        agent: "AbstractAgent[Any, Any]",
        *,
        tools: ToolOptions | None = None,
        from_context: FromContext | None = None,
        **options: Any,
    ) -> None:
        """`tools` maps a tool's name to options of `tool`, and to its `reconcile` hook. The rest go to `agent.run`."""
        if find_spec("pydantic_ai") is None:
            raise missing_extra("A Pydantic AI agent", "pydantic-ai", "pydantic-ai-slim")
        from pydantic_ai.agent import AbstractAgent

        from perdure.engines.frameworks.pydantic_hooks import check_once_per

        if not isinstance(agent, AbstractAgent):
            raise ConfigError(f"{agent!r:.100} is not an agent of Pydantic AI.")
        super().__init__(tools, from_context, options)
        check_once_per(agent, self._tools)
        self._agent = agent

    async def run(self, run: BuiltInRun[History]) -> Any:
        from perdure.engines.frameworks.pydantic_hooks import run_agent

        return await run_agent(run, self._agent, self._tools, self._run_options(run))
