"""How much of an agent's input is read from a prompt cache, on a server that bills as the providers' guides say."""

import asyncio
import tempfile
from collections import Counter

from benchmarks.stores import table
from perdure import Agent, Runtime, tool
from perdure.testing import Call

from support.model_server import ModelServer, Says
from support.prompt_cache import PromptCache

TASKS, TURNS, FLOOR = 20, 10, 0.85
MODELS = (("messages", "claude-sonnet-5-5"), ("responses", "gpt-5.6"), ("chat", "gpt-5.6"))


def look(page: int) -> str:
    return f"Page {page}. " + "word " * 240  # 300 tokens


look.__doc__ = "Look. " * 133


async def measure(wire, name, db):
    server, cache, turns, totals = ModelServer(), PromptCache(), Counter(), Counter()

    def answer(request):
        turns[task := request.headers["x-perdure-task"]] += 1
        totals.update(bill := cache.bill(request))
        return Says("done", **bill) if turns[task] == TURNS else Says("", [Call("look_0", page=turns[task])], **bill)

    server.answer = answer
    tools = [tool(look, name=f"look_{number}", effect="read") for number in range(20)]
    agent = Agent("a", model=(chosen := server.model(wire, name)), instructions="Be kind. " * 2350, tools=tools)
    usd = 0
    async with Runtime([agent], db=db) as runtime:
        for number in range(TASKS):
            usd += (await (await runtime.submit(agent, f"Order {number}.")).wait())["usage"]["cost_usd"]
    server.close()
    assert turns.total() == TASKS * TURNS and not server.flaws
    prefix = PromptCache().bill(server.requests[0])["input_tokens"]
    read, written = (totals[it] / totals["input_tokens"] for it in ("cached_tokens", "written_tokens"))
    return read, [f"`{chosen.name}`", f"{prefix:,}", f"{read:.1%}", f"{written:.1%}", f"${usd:.2f}"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        results = [asyncio.run(measure(wire, name, f"{folder}/{wire}.db")) for wire, name in MODELS]
    heads = [f"{TASKS} tasks of {TURNS} turns", "Tokens of a first request", "Read from the cache", "Written", "Cost"]
    table(heads, [row for _, row in results])
    if min(read for read, _ in results) < FLOOR:
        raise SystemExit(f"Less than {FLOOR:.0%} of the input was read from the cache.")
