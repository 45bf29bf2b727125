"""An existing LangGraph graph as an engine."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from perdure.core.errors import ConfigError, missing_extra
from perdure.engines.frameworks.guarded import Framework, FromContext, ToolOptions
from perdure.engines.frameworks.langgraph_state import GraphState
from perdure.runtime.port import BuiltInRun


class LangGraph(Framework):
    """Other options go to the graph's `ainvoke`, but for two. `input` has more fields for the graph's state, beside the
    prompt. `late_tools` names tools that have options and are made only while the graph runs."""

    name = "langgraph"
    title = "LangGraph"
    state = GraphState

    def __init__(
        self,
        graph: Any,
        *,
        tools: ToolOptions | None = None,
        from_context: FromContext | None = None,
        late_tools: Sequence[str] = (),
        **options: Any,
    ) -> None:
        if find_spec("langgraph") is None:
            raise missing_extra("A LangGraph graph", "langgraph", "langgraph")
        super().__init__(tools, from_context, options)
        if not isinstance(late_tools, list | tuple) or not all(isinstance(it, str) for it in late_tools):
            raise ConfigError(f"late_tools is {late_tools!r:.100}. Give a list of names.")
        from perdure.engines.frameworks.langgraph_hooks import install

        install()  # first, since the other modules import what it looks for
        from perdure.engines.frameworks.langgraph_checks import check_options, tools_of

        known = tools_of(graph)
        check_options(options)
        self._tools = {name: it for name, it in self._tools.items() if name not in late_tools}
        self._check_tools(known)
        self._graph, self._tools, self._names = graph, tools or {}, {*known, *late_tools}

    async def run(self, run: BuiltInRun[GraphState]) -> Any:
        from perdure.engines.frameworks.langgraph_rounds import run_graph

        return await run_graph(run, self._graph, self._tools, self._names, self._run_options(run))
