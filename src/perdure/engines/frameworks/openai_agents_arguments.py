"""A call's arguments as an SDK tool will get them, so that rules, keys and people see what will run."""

import inspect
from typing import Any, NamedTuple

import agents
import pydantic
from agents.tool import _FailureHandlingFunctionToolInvoker

from perdure.tools.arguments import SchemaArguments, wrong_arguments
from perdure.tools.failures import describe


class Checked(NamedTuple):
    values: dict[str, Any]
    prepared: Any = None  # the SDK's own form of them, for a decorated function


def checked(tool: agents.FunctionTool, text: str, *, has_rule: bool) -> Checked:
    """Raises BadArguments."""
    values = SchemaArguments(tool.name, {}, text.strip() or "{}").values
    invoker = tool.on_invoke_tool
    if isinstance(invoker, _FailureHandlingFunctionToolInvoker) and (
        first := invoker.prepare_arguments(text, tool.name)
    ):
        return _validated(tool, first.owner, text)
    properties = tool.params_json_schema.get("properties", {})
    if has_rule:  # whoever carries the call out may read "false" as false, where the rule would not
        _check_types(tool, values)
    defaults = {name: it["default"] for name, it in properties.items() if isinstance(it, dict) and "default" in it}
    return Checked(defaults | values)


def _validated(tool: agents.FunctionTool, prepare: Any, text: str) -> Checked:
    try:
        prepared = prepare(text, tool.name)
    except Exception as error:  # a validator may raise anything
        if isinstance(cause := error.__cause__, pydantic.ValidationError):
            raise wrong_arguments(tool.name, [f"{it['loc']}: {it['msg']}" for it in cause.errors()]) from None
        raise wrong_arguments(tool.name, [describe(error)]) from None
    signature = inspect.signature(tool.__wrapped__)
    first = next(iter(signature.parameters), None)
    context = [None] if first and first not in tool.params_json_schema.get("properties", {}) else []
    bound = list(signature.bind(*context, *prepared.args, **prepared.kwargs).arguments.items())
    return Checked(dict(bound[len(context) :]), prepared)


def _check_types(tool: agents.FunctionTool, values: dict[str, Any]) -> None:
    import jsonschema  # type: ignore[import-untyped]
    import referencing

    # With a registry of its own, it fetches no schema that this one refers to.
    validator = jsonschema.Draft202012Validator(tool.params_json_schema, registry=referencing.Registry())
    if problems := [f"{it.json_path}: {it.message}" for it in validator.iter_errors(values)]:
        raise wrong_arguments(tool.name, problems)
