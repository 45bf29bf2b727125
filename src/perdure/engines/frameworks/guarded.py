"""What the engines that wrap a framework have in common: the user's options, and a guarded tool for each call."""

import copy
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, ClassVar

from perdure.core.errors import ConfigError
from perdure.core.shapes import Json
from perdure.engines.frameworks.history import History
from perdure.runtime.port import BuiltInRun
from perdure.tools.tool import Tool

ToolOptions = Mapping[str, Mapping[str, Any]]
FromContext = Callable[[dict[str, Any]], Mapping[str, Any]]


class Framework:
    """`tools` maps a tool's name to options of `tool`, and to its `reconcile` hook. Other options go to the framework's
    own run. `from_context` gives more of those for each task, such as the object that its tools are handed."""

    name: ClassVar[str]
    title: ClassVar[str] = "the framework"  # as messages name it
    state: ClassVar[type[Any]] = History

    def __init__(self, tools: ToolOptions | None, from_context: FromContext | None, options: Mapping[str, Any]) -> None:
        if not isinstance(tools := tools or {}, Mapping) or not all(isinstance(it, Mapping) for it in tools.values()):
            raise ConfigError(f'tools is {tools!r:.100}. Give options by name, as {{"refund": {{"approval": True}}}}.')
        if from_context is not None and not callable(from_context):
            raise ConfigError(f"from_context is {from_context!r:.100}. Give a function of the task's context.")
        self._tools, self._from_context, self._options = tools, from_context, options

    def options(self) -> dict[str, Any]:
        return {}

    def check(self) -> None:
        """Raises ConfigError for what could still have changed after the engine was made. A runtime calls this."""

    def _run_options(self, run: BuiltInRun[Any]) -> dict[str, Any]:
        made = self._from_context(copy.deepcopy(run.task.context)) if self._from_context else {}
        if not isinstance(made, Mapping):
            raise ConfigError(f"from_context gave a {type(made).__name__}. Return the run's options as a dict.")
        return {**self._options, **made}

    def _check_tools(self, known: Mapping[str, Json]) -> None:
        """`known` has the parameters of each tool. A name that matches none is refused: it would waive an approval."""
        for name, options in self._tools.items():
            if name not in known:
                raise ConfigError(
                    f"{type(self).__name__} has options for a tool {name}, which the agent does not have. "
                    f"Its tools are: {', '.join(known) or 'none'}."
                )
            guarded(name, known[name], _never, options)


def guarded(name: str, parameters: Json, attempt: Callable[[], Awaitable[object]], options: Mapping[str, Any]) -> Tool:
    """The tool for one call. `parameters` are the properties of its schema, which the framework has validated by.

    Give the call the arguments as the function will get them, so that rules, keys and people see what will run.
    """
    # The framework's own timeouts apply. A sync tool's thread cannot be stopped, so only a read may be abandoned.
    chosen = {"timeout": "24h", **options}
    reconciler = chosen.pop("reconcile", None)
    schema: Json = {"properties": {each: {} for each in parameters}}
    tool = Tool.from_schema(name, "", schema, lambda *_: attempt(), stoppable=chosen.get("effect") == "read", **chosen)
    if reconciler is not None:
        tool.reconcile(reconciler)
    return tool


async def _never() -> None:
    raise AssertionError("This tool is made only to check its options.")
