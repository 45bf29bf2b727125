"""A graph's interrupts: a question for a person, or an approval of the calls that its middleware holds back."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pydantic_core

from perdure.core import events as e
from perdure.engines.frameworks.guarded import guarded
from perdure.engines.frameworks.langgraph_scope import Scope
from perdure.engines.frameworks.langgraph_values import digest
from perdure.tools.failures import ToolError

AGAIN = "That answer did not fit. "


def as_asked(interrupt: Any) -> dict[str, Any]:
    value = pydantic_core.to_jsonable_python(interrupt.value, fallback=str, inf_nan_mode="strings")
    return {"id": interrupt.id, "value": value, "schema": interrupt.response_schema}


def mark_of(arguments: object) -> str:
    return digest(json.dumps(pydantic_core.to_jsonable_python(arguments, fallback=str), sort_keys=True))


async def answer_to(scope: Scope, asked: Mapping[str, Any], key: str, preface: str = "") -> Any:
    """Raises ToolError if a person declines to answer."""
    match value := asked["value"]:
        case {"action_requests": [*actions], "review_configs": [*reviews]}:
            decisions = [
                await _decision(scope, action, "approve" in review["allowed_decisions"], f"{key}-{place}")
                for place, (action, review) in enumerate(zip(actions, reviews, strict=True))
            ]
            return {"decisions": decisions}
        case {"type": "tool_approval", "name": _, "args": _}:
            return await _decision(scope, value, '"approve"' in json.dumps(asked["schema"] or "approve"), key)
    question, schema = value if isinstance(value, str) and value.strip() else _shown(value), asked["schema"]
    is_text = not schema or schema.get("type") == "string"
    if not is_text:
        question += f"\nAnswer with JSON that fits this schema: {_shown(schema)}"
    answer = await _ask(scope, preface + question, key)
    with suppress(ValueError):
        return answer if is_text else json.loads(answer)
    return answer


async def _decision(scope: Scope, action: Mapping[str, Any], may_approve: bool, key: str) -> dict[str, Any]:
    name, arguments, run = action["name"], action["args"], scope.run
    try:
        if not may_approve:
            return {"type": "respond", "message": await _ask(scope, f"{name}: {_shown(arguments)}", key)}
        if name in scope.names:  # this only lets the call through to its hook, which then waits for a person
            if key not in scope.run.own.outputs:
                held = [*run.own.held.get(name, ()), mark_of(arguments)]
                run.report(e.EngineNoted({"held": {name: held}, "outputs": {key: None}}))
        else:  # no hook may ever see its call
            await run.call(guarded(name, {}, _approved, {"effect": "read", "approval": True}), arguments, key=key)
    except ToolError as error:
        return {"type": "reject", "message": str(error)}
    return {"type": "approve"}


async def _ask(scope: Scope, question: str, key: str) -> str:
    told = scope.inherited(key)
    if told is not None and told.outcome is e.Outcome.SUCCEEDED:
        return told.output.text
    return await scope.run.ask(question, key=key)


async def _approved() -> str:
    return "Approved."


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
