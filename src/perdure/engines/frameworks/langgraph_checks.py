"""What is refused before any task: a graph that cannot be run safely, and options that do not fit it."""

import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel

from perdure.core.errors import ConfigError
from perdure.core.shapes import Json
from perdure.engines.frameworks.langgraph_calls import parameters_of

MAX_OBJECTS = 100_000
_OPTIONS = ("input", "config", "context")
_LIBRARIES = ("langgraph", "langchain", "langchain_core")


def tools_of(graph: Any) -> dict[str, Json]:
    """The parameters of each tool that the graph's code can reach."""
    if not isinstance(graph, CompiledStateGraph):
        raise ConfigError(f"{graph!r:.100} is not a compiled graph. Give what `compile()` or `create_agent` returns.")
    if graph.checkpointer:
        raise ConfigError(
            "The graph has a checkpointer of its own, but Perdure keeps its checkpoints, with the record of its calls. "
            "Compile it without `checkpointer=`."
        )
    if "messages" not in graph.channels:
        raise ConfigError("The graph's state has no `messages`, for the prompt and the answer. Use MessagesState.")
    found = {}
    for each in _reachable(graph):
        if isinstance(each, Pregel) and (each.interrupt_before_nodes or each.interrupt_after_nodes):
            raise ConfigError(
                f"The graph {each.name} has interrupt_before or interrupt_after, which ask nobody. In their place, "
                'call interrupt() in a node, or give a tool {"approval": True}.'
            )
        if isinstance(each, BaseTool):
            _check_guardable(each)
            found[each.name] = dict.fromkeys(parameters_of(each))
    return found


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in _OPTIONS:
            raise ConfigError(f"LangGraph has no option {name}. Those for the graph's run are {', '.join(_OPTIONS)}.")
        if name != "context" and not isinstance(options[name], Mapping):
            raise ConfigError(f"LangGraph has {name}={options[name]!r:.100}. Give a dict.")


def _check_guardable(tool: BaseTool) -> None:
    for name in ("invoke", "ainvoke", "run", "arun"):
        method = getattr(type(tool), name)
        leads_on = {"super", "invoke", "run", "arun"} & set(_names(inspect.unwrap(method).__code__))
        if not leads_on and not method.__module__.startswith("langchain_core."):
            raise ConfigError(
                f"Tool {tool.name} overrides `{name}`, so its calls cannot be guarded. Put its work in `_run`."
            )


def _reachable(graph: object) -> Iterator[object]:
    """A node may invoke a tool or a graph by itself, so this follows the variables that functions use, too."""
    seen: dict[int, object] = {}
    left = deque([graph])
    while left and len(seen) < MAX_OBJECTS:
        if type(each := left.popleft()) not in (str, int, float, bool, bytes) and id(each) not in seen:
            seen[id(each)] = each
            with suppress(Exception):  # a proxy may raise anything when it is looked at
                left.extend(_parts(each))
                if isinstance(each, Pregel | BaseTool):
                    yield each


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, dict | list | tuple | set):
        yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        yield from (value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ()))
        if value.__module__.partition(".")[0] not in (*_LIBRARIES, *sys.stdlib_module_names, "perdure"):
            names = set(_names(value.__code__))
            for used in map(value.__globals__.get, names):
                yield from map(vars(used).get, names) if inspect.ismodule(used) else [used]
    elif type(value).__name__ == "cell":
        yield value.cell_contents
    elif not (inspect.ismodule(value) or isinstance(value, type | BaseLanguageModel)):
        package = type(value).__module__.partition(".")[0]
        if package not in (*sys.stdlib_module_names, "perdure"):
            yield from getattr(value, "__dict__", {}).values()
            yield from () if package in _LIBRARIES else filter(inspect.isfunction, vars(type(value)).values())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
