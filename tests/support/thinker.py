"""A model that reasons aloud, and an app that has it."""

import asyncio
import json
import os
from pathlib import Path

from perdure import Agent
from perdure.ports import ModelError, Reply
from perdure.testing import ScriptedModel


class Thinker(ScriptedModel):
    """Its steps are ["think", text], ["say", text], ["wait", file] and ["fail", why], after which it is asked again."""

    def __init__(self, *steps):
        super().__init__([])
        self._steps = iter(steps)

    async def reply(self, request, on_text):
        said = ""
        for step, value in self._steps:
            if step == "think":
                request.on_thinking(value)
            if step == "say":
                on_text(value)
                said += value
            if step == "fail":
                raise ModelError("transient", value)
            while step == "wait" and not await asyncio.to_thread(Path(value).exists):
                await asyncio.sleep(0.01)
        return Reply(said)


def install(shell, *steps):
    shell.env |= {"PERDURE_APP": __file__, "THINKER": json.dumps(steps)}


agent = Agent("clerk", model=Thinker(*json.loads(os.environ.get("THINKER", "[]"))))
