"""A model for conversations: it makes the calls that the latest message spells in JSON, or else repeats it."""

import json
import re
from dataclasses import replace

from perdure import Agent
from perdure.core.messages import Reply, ToolCall, Turn
from perdure.models.protocol import ModelError
from perdure.testing import ScriptedModel


class Parrot(ScriptedModel):
    def __init__(self):
        super().__init__([])

    async def reply(self, request, on_text):
        self.requests.append(replace(request, messages=tuple(request.messages)))
        for message in reversed(request.messages):
            if isinstance(message, Turn):
                return Reply(" | ".join(result.text for result in message.results))
            if message.text.startswith("fail"):
                raise ModelError("fatal", "It was told to fail.")
            if message.text.startswith("[["):
                calls = json.JSONDecoder().raw_decode(message.text)[0]
                return Reply(calls=tuple(ToolCall("", name, json.dumps(arguments)) for name, arguments in calls))
            if not re.match(r"\[[A-Z]", message.text):  # else it is a note of the runtime's
                return Reply(f"said {message.text}")


def parrot(*tools, name="agent", **settings):
    return Agent(name, model=Parrot(), tools=tools, **settings)


def calling(tool, /, **arguments):
    return json.dumps([[tool, arguments]])
