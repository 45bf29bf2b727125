"""What the model is offered at each stage: the instructions, the agent's tools, and the orchestrator's own."""

import json
from collections.abc import Mapping, Sequence

from perdure.core.state import State
from perdure.core.text import one_line, tokens_in
from perdure.engines.orchestrator import plans, references
from perdure.runtime.agent import AgentSpec
from perdure.runtime.calls.actions import Action, ask_user, read_result, sleep
from perdure.runtime.run import Run
from perdure.tools.tool import Tool, tool

RESERVED = {action.name for action in (ask_user, read_result, *plans.ACTIONS)}
DELEGATE = "delegate"


class Offer:
    def __init__(self, state: State, tools: Mapping[str, Tool], actions: tuple[Action, ...]) -> None:
        self.actions = {action.name: action for action in actions}
        self.tools = {**tools, **{action.name: action.tool for action in actions}}
        self.specs = [tool.spec for tool in self.tools.values()]
        parts = (state.settings.instructions, references.EXPLANATION if state.settings.references else "")
        self.instructions = "\n\n".join(filter(None, parts))
        described = [[spec.name, spec.description, spec.schema] for spec in self.specs]
        # Schemas are mostly punctuation, which tokenizers pack well and the estimate does not.
        self.tokens = tokens_in(self.instructions) + tokens_in(json.dumps(described, ensure_ascii=False)) * 2 // 3


class Offers:
    def __init__(self, run: Run, tools: Mapping[str, Tool]) -> None:
        self.polling = {name for name, tool in tools.items() if tool.polling}
        if agents := [it for name, it in run.agent.delegates.items() if name in run.state.settings.delegates]:
            tools = {**tools, DELEGATE: _delegation(agents)}
        self._tools = tools
        self._made: dict[tuple[Action, ...], Offer] = {}

    def at(self, state: State) -> Offer:
        actions = (
            *([ask_user] if state.settings.ask_user else []),
            *([read_result] if state.conversation.has_cuts else []),
            *([sleep] if state.settings.sleep else []),
            *plans.actions_at(state),
        )
        if actions not in self._made:
            self._made[actions] = Offer(state, self._tools, actions)
        return self._made[actions]


def _delegation(agents: Sequence[AgentSpec]) -> Tool:
    """Only its schema is used: a batch starts the children itself."""

    def delegate(agent: str, prompt: str) -> None: ...

    listed = "".join(f"\n- {it.name}: {one_line(it.snapshot().instructions, 200)}" for it in agents)
    delegate.__doc__ = (
        "Give another agent a task, and wait for its result. It sees only your prompt. "
        f"Several of these calls in a row run side by side. The agents:{listed}"
    )
    return tool(delegate)
