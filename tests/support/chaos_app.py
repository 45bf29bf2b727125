"""The agents of the chaos test. Their effects are lines in files, outside the store."""

import json
import random
import time
from pathlib import Path

from perdure import NOT_HAPPENED, Agent, ToolContext, tool
from perdure.testing import Call

from support.desk import Desk
from support.promises import Obstinate


def act(name, key, ctx):
    time.sleep(random.random() / 20)
    with open("ledger", "a") as ledger:
        ledger.write(f"{ctx.task_id} {name} {key}\n")
    time.sleep(random.random() / 20)
    return "done"


@tool
def pay(key: int, ctx: ToolContext) -> str:
    return act("pay", key, ctx)


@tool
def refund(key: int, ctx: ToolContext) -> str:
    return act("refund", key, ctx)


@refund.reconcile
def find_refund(key: int, ctx: ToolContext):
    return "found" if f"{ctx.task_id} refund {key}\n" in Path("ledger").read_text() else NOT_HAPPENED


@tool(effect="idempotent")
async def spawn(ctx: ToolContext) -> None:
    await ctx.run(["sh", "-c", "setsid sleep 600 & sleep 0.1"])


script = [
    Call("refund", key=1),
    Call("pay", key=2),
    [Call("refund", key=3), Call("refund", key=4)],
    Call("spawn"),
    "ok",
]
agent = Agent("chaos", model=Obstinate(script), tools=[pay, refund, spawn])


def note(*entry, folder=Path()):
    with open(folder / "desk", "a") as ledger:
        ledger.write(json.dumps(entry) + "\n")


def read_desk(folder=Path()):
    return list(map(json.loads, (folder / "desk").read_text().split("\n")[:-1]))  # the last may be half written


desk = Desk(note, read_desk, random, pause_s=0.2, patience_s=2)
globals().update({each.name: each for each in desk.agents})  # a worker takes the agents at its app's top level
