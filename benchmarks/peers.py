"""The workload on DBOS and LangGraph, each with its best durable settings. It runs in an environment of their own.

python peers.py dbos|langgraph sync|async DB TASKS TURNS
"""

import asyncio
import base64
import json
import os
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Annotated, TypedDict

peer, style, db, tasks, turns = *sys.argv[1:4], *map(int, sys.argv[4:])
is_postgres, calls = db.startswith("postgres"), []


def reply(turn, last):
    return {"by": "assistant", "call": {"name": "act", "number": turn} if turn < last else None}


def act(number):
    calls.append(number)
    return {"by": "tool", "content": base64.b64encode(os.urandom(768)).decode()}


def timed(run):
    """`run(name, turns)` is one task. The first is a warm-up."""
    run("warm-up", 3)
    calls.clear()
    started = time.perf_counter()
    with ThreadPoolExecutor(tasks) as pool:
        list(pool.map(run, map(str, range(tasks)), [turns] * tasks))
    return time.perf_counter() - started


async def timed_async(run):
    await run("warm-up", 3)
    calls.clear()
    started = time.perf_counter()
    await asyncio.gather(*(run(str(number), turns) for number in range(tasks)))
    return time.perf_counter() - started


def on_dbos():
    from dbos import DBOS

    if not is_postgres:
        with closing(sqlite3.connect(db)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    url = db if is_postgres else f"sqlite:///{db}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    ask, call = DBOS.step()(reply), DBOS.step()(act)

    @DBOS.workflow()
    def agent(name, last):
        history = []
        while (said := ask(len(history) // 2, last))["call"]:
            history += [said, call(said["call"]["number"])]

    @DBOS.step()
    async def ask_async(turn, last):
        return reply(turn, last)

    @DBOS.step()
    async def call_async(number):
        return act(number)

    @DBOS.workflow()
    async def agent_async(name, last):
        history = []
        while (said := await ask_async(len(history) // 2, last))["call"]:
            history += [said, await call_async(said["call"]["number"])]

    DBOS.launch()
    return timed(agent) if style == "sync" else asyncio.run(timed_async(agent_async))


def on_langgraph():
    from langgraph.channels import DeltaChannel
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        last: int
        history: Annotated[list, DeltaChannel(lambda state, writes: state + [it for each in writes for it in each])]

    def node(function):
        async def awaited(state):
            return function(state)

        return function if style == "sync" else awaited

    graph = StateGraph(State)
    graph.add_node("model", node(lambda state: {"history": [reply(len(state["history"]) // 2, state["last"])]}))
    graph.add_node("tool", node(lambda state: {"history": [act(state["history"][-1]["call"]["number"])]}))
    graph.add_edge(START, "model").add_edge("tool", "model")
    graph.add_conditional_edges("model", node(lambda state: "tool" if state["history"][-1]["call"] else END))

    def runner(invoke):
        def run(name, last):
            config = {"configurable": {"thread_id": name}, "recursion_limit": 10**6}
            return invoke({"history": [], "last": last}, config, durability="sync")

        return run

    async def in_loop():
        async with async_saver() as checkpointer:
            await checkpointer.setup()
            return await timed_async(runner(graph.compile(checkpointer).ainvoke))

    if style == "async":
        return asyncio.run(in_loop())
    with saver() as checkpointer:
        checkpointer.setup()
        return timed(runner(graph.compile(checkpointer).invoke))


@contextmanager
def saver():
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.checkpoint.sqlite import SqliteSaver

    with (PostgresSaver if is_postgres else SqliteSaver).from_conn_string(db) as checkpointer:
        yield checkpointer


@asynccontextmanager
async def async_saver():
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with (AsyncPostgresSaver if is_postgres else AsyncSqliteSaver).from_conn_string(db) as checkpointer:
        yield checkpointer


seconds = on_dbos() if peer == "dbos" else on_langgraph()
print(json.dumps({"seconds": seconds, "calls": len(calls)}), flush=True)
os._exit(0)
