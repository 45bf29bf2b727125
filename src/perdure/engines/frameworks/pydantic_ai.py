"""An existing Pydantic AI agent as an engine."""

import os
import uuid
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from perdure.core import checks
from perdure.core.errors import ConfigError, missing_extra
from perdure.engines.frameworks.guarded import Framework, FromContext, ToolOptions
from perdure.engines.frameworks.history import History
from perdure.runtime.port import BuiltInRun

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent

    from perdure.engines.frameworks.pydantic_tools import Listing


class PydanticAI(Framework):
    name = "pydantic-ai"
    title = "Pydantic AI"

    def __init__(
        self,
        agent: "AbstractAgent[Any, Any]",
        *,
        tools: ToolOptions | None = None,
        from_context: FromContext | None = None,
        agents: "Sequence[AbstractAgent[Any, Any]]" = (),
        on_deps_change: Literal["fail", "keep", "ignore"] = "fail",
        stream: bool = True,
        **options: Any,
    ) -> None:
        """`tools` maps a tool's name to options of `tool`, and to its `reconcile` hook. The rest go to `agent.run`.

        Args:
            from_context: Gives more options of `agent.run`, such as `deps`, from a task's context.
            agents: Those that run inside the agent's tools, if `tools` has options for theirs.
            on_deps_change: What a replay does about a field of `deps` that a tool wrote to, and that it has lost.
            stream: Whether the model's replies are asked for as streams.
        """
        if find_spec("pydantic_ai") is None:
            raise missing_extra("A Pydantic AI agent", "pydantic-ai", "pydantic-ai-slim")
        from pydantic_ai.agent import AbstractAgent

        try:
            import_module("perdure.engines.frameworks.pydantic_runs")
        except ImportError as error:
            raise ConfigError(
                f"This version of Pydantic AI lacks a hook that Perdure needs ({error}). Install pydantic-ai-slim 2.84."
            ) from error
        super().__init__(tools, from_context, options)
        self._agent = agent
        self._inner: list[Any] = list(agents) if isinstance(agents, list | tuple) else [agents]
        for each in (agent, *self._inner):
            if not isinstance(each, AbstractAgent):
                raise ConfigError(f"{each!r:.100} is not an agent of Pydantic AI.")
        self._on_deps_change: Any = checks.choice(on_deps_change, "on_deps_change", ("fail", "keep", "ignore"))
        self._unstreamed = set[str]() if checks.flag(stream, "stream") else None
        self._id = uuid.uuid4().hex
        for listing in self._listings(options):
            listing.check_once_per(self._tools)

    def check(self) -> None:
        """The names are not checked sooner, since a decorator may add a tool to an agent that is wrapped already."""
        from perdure.engines.frameworks.pydantic_tools import check_names

        own, inner = self._listings(self._options)
        if not (own.is_open or inner.is_open or self._from_context or self._options.get("capabilities")):
            check_names(self._tools, own.tools | inner.tools)

    async def run(self, run: BuiltInRun[History]) -> Any:
        from perdure.engines.frameworks.pydantic_hooks import Rules
        from perdure.engines.frameworks.pydantic_outputs import DepsRule
        from perdure.engines.frameworks.pydantic_runs import run_agent

        options = self._run_options(run)
        deps = DepsRule(self._on_deps_change, self._options.get("deps"), f"{self._id} {os.getpid()}")
        return await run_agent(
            run, self._agent, Rules(self._tools, *self._listings(options), deps, self._unstreamed), options
        )

    def _listings(self, options: Any) -> "tuple[Listing, Listing]":
        """The agent's own tools, and those of the agents inside them."""
        from perdure.engines.frameworks.pydantic_tools import Listing

        own = Listing([*self._agent.toolsets, *(options.get("toolsets") or ())])
        return own, Listing(toolset for each in self._inner for toolset in each.toolsets)
