"""What forks and follow-ups store."""

import asyncio

from benchmarks.stores import by_store, size_of
from benchmarks.workload import agent_of
from perdure import Runtime

FORKS = 50  # a store grows by whole pages, so one alone cannot be weighed


async def measure(db):
    long, short, sizes = agent_of(10_000), agent_of(1, "short"), []
    async with Runtime([short], db=db) as runtime:
        await (task := await runtime.submit(short, "go")).result()
        for number in range(201):
            sizes += [size_of(db)] * (number % 100 == 0)
            await (task := await task.send("more")).result()
    async with Runtime([long], db=db, worker=False) as runtime:
        await (task := await runtime.submit(long, "go")).attach()
        before = size_of(db)
        for _ in range(FORKS):
            await task.fork("otherwise")
    halves = (sizes[1] - sizes[0], sizes[2] - sizes[1])
    return {
        "A fork of a task of 10,000 turns": f"{(size_of(db) - before) / FORKS / 1000:.1f} KB",
        "The first and the second 100 follow-ups of a chain": ", ".join(f"{it / 1000:.0f}" for it in halves) + " KB",
    }


def main():
    by_store(lambda db: asyncio.run(measure(db)))
