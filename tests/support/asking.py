"""One request to a model object, with no task around it."""

from types import SimpleNamespace

import pytest

from perdure.core.messages import ModelRequest, ToolCall, ToolResult, ToolSpec, Turn, UserMessage
from perdure.models.protocol import ModelError
from perdure.ports import Content

GO = UserMessage(Content("go"))
LOOK = ToolSpec("look", "Look.", {"type": "object", "properties": {}})


def turn_of(reply):
    return Turn(reply.text, reply.calls, tuple(ToolResult(Content("seen")) for _ in reply.calls), reply.native)


def foreign_turn(*ids):
    """A turn with calls that another model made."""
    return Turn("", tuple(ToolCall(id, "look", "{}") for id in ids), tuple(ToolResult(Content("seen")) for _ in ids))


async def ask(chosen, *messages, instructions="", number=0, shown=None, **fields):
    """`shown` collects the pieces of text and of reasoning."""
    shown = shown or viewer()
    request = ModelRequest(
        "t", None, number, instructions, [GO, *messages], on_thinking=shown.thinking.append, **fields
    )
    try:
        reply = await chosen.reply(request, shown.text.append)
    finally:
        await chosen.aclose()
    assert "".join(shown.text) == reply.text
    return reply


def viewer():
    return SimpleNamespace(text=[], thinking=[])


async def failure(chosen, *messages, **fields):
    with pytest.raises(ModelError) as raised:
        await ask(chosen, *messages, **fields)
    return raised.value
