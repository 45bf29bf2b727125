"""A Pydantic AI agent's tools: the names that the model knows them by, and the guarded tool for one call."""

import copy
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import pydantic
from pydantic_ai import exceptions, toolsets

from perdure.core.errors import ConfigError
from perdure.core.shapes import Json
from perdure.engines.frameworks.guarded import ToolOptions
from perdure.tools.arguments import SchemaArguments
from perdure.tools.context import ToolContext
from perdure.tools.once import EffectKey
from perdure.tools.tool import Tool
from perdure.tools.waiting import WaitFor


class Listing:
    """The tools that are known without a run. It `is_open` if a toolset, such as an MCP server, may bring others."""

    def __init__(self, given: Iterable[object]) -> None:
        self.is_open = False
        self.tools: dict[str, Any] = {}
        for each in given:
            self.tools |= self._tools_of(each)

    def _tools_of(self, toolset: object) -> dict[str, Any]:
        if isinstance(toolset, toolsets.FunctionToolset):
            return dict(toolset.tools)
        if isinstance(toolset, toolsets.CombinedToolset):
            return {name: it for each in toolset.toolsets for name, it in self._tools_of(each).items()}
        if not isinstance(toolset, toolsets.WrapperToolset):
            self.is_open = True
            return {}
        inner = self._tools_of(toolset.wrapped)
        if isinstance(toolset, toolsets.PrefixedToolset):
            return {f"{toolset.prefix}_{name}": it for name, it in inner.items()}
        if isinstance(toolset, toolsets.RenamedToolset):
            names = {old: new for new, old in toolset.name_map.items()}
            return {names.get(name, name): it for name, it in inner.items()}
        self.is_open |= not type(toolset).__module__.startswith("pydantic_ai.")
        return inner

    def may_wait(self, name: str) -> bool:
        """Whether the tool says that it returns `WaitFor`, or has `CallDeferred` in its code."""
        if name not in self.tools:
            return False
        function = inspect.unwrap(self.tools[name].function)
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        return "CallDeferred" in names or "WaitFor" in str(inspect.signature(function).return_annotation)

    def check_once_per(self, options: ToolOptions) -> None:
        for name, tool in self.tools.items():
            if (once_per := options.get(name, {}).get("once_per")) is not None:
                EffectKey(name, once_per, tool.function_schema.json_schema.get("properties", {}))


def check_names(options: ToolOptions, known: Iterable[str]) -> None:
    """Refuse options for a tool that is not there, since a misspelt name would waive an approval."""
    names = sorted(known)
    for name, chosen in options.items():
        if name not in names and not chosen.get("optional"):
            raise ConfigError(
                f"PydanticAI has options for a tool {name}, which the agent does not have. Its tools are: "
                f"{', '.join(names) or 'none'}. List an agent that runs inside a tool in agents=, and give a tool "
                'that is there only at times "optional": True.'
            )


class _Validated(SchemaArguments):
    given: Json

    def fresh_values(self) -> dict[str, Any]:
        return _copied(self.given)


class _Call(Tool):
    """The log has the arguments as the model wrote them, which every replay repeats. Hooks get the tool's values."""

    given: Json

    def validate(self, json_text: str) -> _Validated:
        arguments = _Validated(self.name, self.spec.schema, json_text.strip() or "{}")
        arguments.given = self.given
        return arguments


def tool_for(
    name: str, properties: Json, values: Json, attempt: Callable[[ToolContext], Awaitable[object]], options: Json
) -> Tool:
    # The agent's own timeouts apply. A sync tool's thread cannot be stopped, so only a read may be abandoned.
    chosen = {"timeout": "24h", "stoppable": options.get("effect") == "read", **options}
    reconciler, once_per = chosen.pop("reconcile", None), chosen.get("once_per")
    chosen.pop("optional", None)
    if once_per is not None and not callable(once_per):  # from what the model wrote, 1.0 and "1" would be two effects
        EffectKey(name, once_per, properties)  # it refuses a wrong one
        chosen["once_per"] = lambda: [values.get(it) for it in ([once_per] if isinstance(once_per, str) else once_per)]
    tool = _Call.from_schema(name, "", {"properties": properties}, lambda _, ctx: attempt(ctx), **chosen)
    assert isinstance(tool, _Call)
    tool.given = _copied(values)
    if reconciler is not None:
        tool.reconcile(reconciler)
    return tool


def values_of(properties: Json, written: Json, validated: Json) -> Json:
    """By the schema's names. The schema of a tool whose one parameter is a model or the like has that one's fields."""
    whole = next(iter(validated.values())) if len(validated) == 1 else None
    if isinstance(whole, pydantic.BaseModel):
        declared = type(whole).model_fields
        fields = {
            str(it.validation_alias or name) if name not in properties else name: getattr(whole, name)
            for name, it in declared.items()
        }
    elif dataclasses.is_dataclass(whole):
        fields = {it.name: getattr(whole, it.name) for it in dataclasses.fields(whole)}
    else:
        fields = whole if isinstance(whole, Mapping) else {}  # type: ignore[assignment]
    is_flattened = fields and (validated.keys() != properties.keys() or fields.keys() == properties.keys())
    return written | (fields if is_flattened and fields.keys() <= properties.keys() else validated)


def wait_for(deferred: exceptions.CallDeferred, ctx: ToolContext, *, is_due: bool) -> WaitFor:
    """A call's id is no name for a signal: some providers give the same one to many calls.

    A wait that `is_due` leaves its call UNKNOWN at once, and the signal settles that whenever it comes.
    """
    said = deferred.metadata or {}
    return WaitFor(said.get("signal") or f"{ctx.task_id}:{ctx.operation_id}", 0.001 if is_due else said.get("timeout"))


def _copied(values: Json) -> Json:
    with suppress(Exception):  # a validator may give something that cannot be copied, such as a connection
        return copy.deepcopy(values)
    return dict(values)
