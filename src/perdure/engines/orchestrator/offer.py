"""What the model is offered at each stage: the instructions, the agent's tools, and the orchestrator's own."""

import json
from collections.abc import Mapping
from typing import Any

from perdure.core.state import State
from perdure.core.text import one_line, tokens_in
from perdure.engines.orchestrator import plans, references
from perdure.engines.orchestrator.state import LoopState
from perdure.runtime.port import (
    Action,
    BuiltInRun,
    ask_user,
    asking_for,
    read_result,
    sleep,
)
from perdure.tools.tool import Tool, tool

RESERVED = {action.name for action in (ask_user, read_result, *plans.ACTIONS)}
DELEGATE = "delegate"


class Offer:
    def __init__(
        self, task: State, tools: Mapping[str, Tool], actions: tuple[Action, ...], schema: dict[str, Any] | None
    ) -> None:
        self.actions = {action.name: action for action in actions}
        self.tools = {**tools, **{action.name: action.tool for action in actions}}
        self.specs = [tool.spec for tool in self.tools.values()]
        parts = (task.settings.instructions, references.EXPLANATION if task.settings.references else "")
        self.instructions = "\n\n".join(filter(None, (*parts, "" if schema is None else asking_for(schema))))
        described = [[spec.name, spec.description, spec.schema] for spec in self.specs]
        # Schemas are mostly punctuation, which tokenizers pack well and the estimate does not.
        self.tokens = tokens_in(self.instructions) + tokens_in(json.dumps(described, ensure_ascii=False)) * 2 // 3


class Offers:
    def __init__(self, run: BuiltInRun[LoopState], tools: Mapping[str, Tool]) -> None:
        self.polling = {name for name, tool in tools.items() if tool.polling}
        if agents := run.delegates():
            tools = {**tools, DELEGATE: _delegation(agents)}
        self._tools = tools
        self._schema = run.output.schema if run.output else run.task.settings.output  # the code's type is the judge
        self._made: dict[object, Offer] = {}

    def at(self, task: State) -> Offer:
        key = (has_cuts := task.conversation.has_cuts, *(staged := plans.actions_at(task)))
        if key not in self._made:
            own = {ask_user: task.settings.ask_user, read_result: has_cuts, sleep: task.settings.sleep}
            self._made[key] = Offer(task, self._tools, (*filter(own.get, own), *staged), self._schema)
        return self._made[key]


def _delegation(agents: Mapping[str, str]) -> Tool:
    """Only its schema is used: a batch starts the children itself."""

    def delegate(agent: str, prompt: str) -> None: ...

    listed = "".join(f"\n- {name}: {one_line(instructions, 200)}" for name, instructions in agents.items())
    delegate.__doc__ = (
        "Give another agent a task, and wait for its result. It sees only your prompt. "
        f"Several of these calls in a row run side by side. The agents:{listed}"
    )
    return tool(delegate)
