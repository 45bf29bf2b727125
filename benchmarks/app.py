"""The agents of the benchmarks that run real workers."""

import asyncio
import os
import time

from benchmarks.workload import act, agent_of
from perdure import Agent, tool
from perdure.core.messages import Reply
from perdure.testing import Call, ScriptedModel


@tool(effect="idempotent", approval=lambda ask: ask)
async def stamp(ask: bool = False, seconds: float = 0) -> None:
    with open("ledger", "a") as ledger:
        ledger.write(f"{time.time()} {os.getpid()}\n")
    await asyncio.sleep(seconds)


class Talker(ScriptedModel):
    """Says the time, 20 times a second for 20 s, once the viewers are there."""

    async def reply(self, request, on_text):
        while not os.path.exists("go"):
            await asyncio.sleep(0.05)
        words = []
        for _ in range(400):
            words.append(f"{time.time():.4f}🙂")
            on_text(words[-1])
            await asyncio.sleep(0.05)
        return Reply("".join(words))


busy = agent_of(20)
held = Agent("held", model=ScriptedModel([Call("stamp", seconds=50), "done"]), tools=[stamp])
asker = Agent("asker", model=ScriptedModel([Call("stamp"), Call("stamp", ask=True), "done"]), tools=[stamp])
waiter = Agent("waiter", model=ScriptedModel([Call("ask_user", question="?")]))
talker = Agent("talker", model=Talker([]))
hosted = Agent("hosted", model="openai-chat:m", tools=[act], max_iterations=999)
