"""The agents of the benchmarks that run real workers."""

import asyncio
import os
import time

from benchmarks.workload import agent_of
from perdure import Agent, tool
from perdure.testing import Call, ScriptedModel


@tool(effect="idempotent", approval=lambda ask: ask)
async def stamp(ask: bool = False, seconds: float = 0) -> None:
    with open("ledger", "a") as ledger:
        ledger.write(f"{time.time()} {os.getpid()}\n")
    await asyncio.sleep(seconds)


busy = agent_of(20)
held = Agent("held", model=ScriptedModel([Call("stamp", seconds=50), "done"]), tools=[stamp])
asker = Agent("asker", model=ScriptedModel([Call("stamp"), Call("stamp", ask=True), "done"]), tools=[stamp])
waiter = Agent("waiter", model=ScriptedModel([Call("ask_user", question="?")]))
talker = Agent("talker", model=ScriptedModel([" ".join(f"{n}é🙂" for n in range(600))], delay=0.05))
hosted = Agent("hosted", model="openai-chat:m", tools=busy.tools.values(), max_iterations=999)
