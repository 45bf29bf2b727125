"""What a follow-up or a fork takes over from its parent. It refers to the parent's log, and copies none of it."""

from perdure.core.effects import Effect
from perdure.core.events import Outcome
from perdure.core.messages import Turn
from perdure.core.operations import given_up
from perdure.core.state import State


def inherit(state: State, parent: State) -> None:
    """`parent` is used up. Plans, requests, queues and counters stay behind."""
    for operation in parent.operations.values():
        if operation.status is Outcome.RUNNING:
            operation.effect = operation.effect or Effect.UNSAFE  # a delegation has none, and its child may act
            parent.finish(given_up(operation, "it was still running at the point where this task was forked"))
    parent.inherited |= parent.operations
    state.inherited, state.doubts, state.call_ids = parent.inherited, parent.doubts, parent.call_ids
    state.memory, state.conversation = parent.memory, parent.conversation
    state.conversation.window = state.settings.max_context_tokens
    state.title = state.title or parent.title
    last = state.conversation.messages[-1]
    if not state.prompt and isinstance(last, Turn) and not last.calls:
        state.conversation.say("note", "Go on from here.")
