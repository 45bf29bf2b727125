"""A tool's schema in a form that every provider takes. Calls are still checked against the original."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from perdure.core.messages import ToolSpec
from perdure.models.wire import Json

_UNIONS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_TOP = {*_UNIONS, "enum", "const", "not"}
_HOLD_SCHEMAS = {*_UNIONS, "items", "prefixItems", "additionalProperties", "contains", "not", "if", "then", "else"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_mended: WeakKeyDictionary[ToolSpec, Json] = WeakKeyDictionary()


def parameters_of(tool: ToolSpec) -> Json:
    if (schema := _mended.get(tool)) is None:
        properties, required = _fields(tool.schema, tool.schema, set())
        flat = {name: rules for name, rules in tool.schema.items() if name not in _NOT_AT_THE_TOP}
        flat |= {"type": "object", "properties": properties} | ({"required": required} if required else {})
        schema = _mended[tool] = _with_items(flat)
    return schema


def _fields(schema: Any, root: Json, above: set[str]) -> tuple[Json, list[str]]:
    """The properties of a schema and of all the branches of its unions, and those that no choice can leave out."""
    if not isinstance(schema, dict):
        return {}, []
    branches = {name: [_fields(it, root, above) for it in schema.get(name) or ()] for name in _UNIONS}
    if isinstance(link := schema.get("$ref"), str) and link.count("/") == 2 and link not in above:
        _, section, name = link.split("/")
        branches["allOf"].append(_fields(root.get(section, {}).get(name), root, above | {link}))
    required = [*(schema.get("required") or ()), *(name for _, names in branches["allOf"] for name in names)]
    for choices in filter(None, (branches["anyOf"], branches["oneOf"])):
        required += [name for name in choices[0][1] if all(name in names for _, names in choices)]
    offered = [properties for each in branches.values() for properties, _ in each]
    joined = {name: _any_of(it[name] for it in offered if name in it) for each in offered for name in each}
    return joined | (schema.get("properties") or {}), list(dict.fromkeys(required))


def _any_of(schemas: Iterable[Any]) -> Any:
    distinct = list({repr(it): it for it in schemas}.values())
    return {"anyOf": distinct} if len(distinct) > 1 else distinct[0] if distinct else {}


def _with_items(schema: Any) -> Any:
    """OpenAI refuses an array that has no schema for its items, as that of a tuple has not."""
    if isinstance(schema, list):
        return [_with_items(it) for it in schema]
    if not isinstance(schema, dict):
        return schema
    mended = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            mended[keyword] = _with_items(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            mended[keyword] = {name: _with_items(it) for name, it in value.items()}
    if isinstance(mended.get("items"), list):  # a tuple, as older drafts write it
        mended["prefixItems"] = mended.pop("items")
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind]
    if "array" in kinds and not isinstance(mended.get("items"), dict):
        mended["items"] = _any_of(mended.get("prefixItems") or ())
    return mended
