"""One LangGraph agent on Perdure, and on LangGraph's own SQLite saver with `durability="sync"`, in interleaved runs.

The model answers at once and in this process, so the time is all the framework's and the store's.
"""

import asyncio
import base64
import os
import time
from collections import defaultdict
from itertools import product
from statistics import median

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.stores import scratch, size_of, table
from perdure import Agent, Runtime
from perdure.engines import LangGraph

ROUNDS = 5
TURNS = (10, 100)


class Counting(BaseChatModel):
    """It calls `act` as often as the prompt says."""

    _llm_type = "counting"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        turn = len(messages) // 2
        calls = [{"name": "act", "args": {"number": turn}, "id": f"call-{turn}"}][: int(messages[0].text) - turn]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if calls else str(turn), tool_calls=calls))])

    async def _agenerate(self, *arguments, **options):
        return self._generate(*arguments, **options)


async def act(number: int) -> str:
    """Give 1 KB."""
    return base64.b64encode(os.urandom(768)).decode()


async def timed(run, turns):
    """Milliseconds a turn, by the clock and of CPU. The first task is a warm-up."""
    await run("1")
    wall, cpu = time.perf_counter(), time.process_time()
    assert await run(str(turns)) == str(turns)
    return (time.perf_counter() - wall) * 1000 / turns, (time.process_time() - cpu) * 1000 / turns


async def on_perdure(db, turns):
    async def run(prompt):
        return await (await runtime.submit(agent, prompt)).result()

    agent = Agent("bench", engine=LangGraph(create_agent(Counting(), [act])))
    async with Runtime([agent], db=db) as runtime:
        return await timed(run, turns)


async def on_its_own_saver(db, turns):
    async def run(prompt):
        state = await graph.ainvoke({"messages": [prompt]}, {"configurable": {"thread_id": prompt}}, durability="sync")
        return state["messages"][-1].text

    async with AsyncSqliteSaver.from_conn_string(db) as saver:
        graph = create_agent(Counting(), [act], checkpointer=saver)
        return await timed(run, turns)


def main():
    os.environ["LANGSMITH_TRACING"] = "false"
    runs, rows = defaultdict(list), []
    for _, turns, measure in product(range(ROUNDS), TURNS, (on_perdure, on_its_own_saver)):
        with scratch("SQLite") as db:
            runs[turns, measure].append((*asyncio.run(measure(db, turns)), size_of(db) / turns / 1000))
    for turns, (place, unit) in product(TURNS, enumerate(["ms", "ms of CPU", "KB stored"])):
        ours, theirs = (median(it[place] for it in runs[turns, each]) for each in (on_perdure, on_its_own_saver))
        rows.append([f"{unit} a turn, {turns} turns", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}×"])
    table(["A LangGraph agent", "On Perdure", "On its SQLite saver", "Ratio"], rows)
