"""Finding work: what it costs, and whose turn it is, with many users."""

import asyncio
from collections import Counter

import pytest

from perdure import Agent, Runtime
from perdure.runtime.worker import fairness
from perdure.testing import ScriptedModel

from support.simulation import World, simulated


def sqlite_steps(users, at):
    """The instructions that SQLite runs for one task, or in an idle second, with this many users in the store."""
    world, steps, agent = World(0), Counter(), Agent("a", model=ScriptedModel(["done"], delay=1))

    async def main():
        client = await world.client([agent])
        await asyncio.gather(*(client.submit(agent, "go", user=str(number), at=at) for number in range(users)))
        world.connection.raw.set_progress_handler(lambda: steps.update("s"), 10)
        world.process([agent], concurrency=1)
        await asyncio.sleep(10)

    world.run(main())
    return steps["s"]


@pytest.mark.parametrize("at", [None, "1d"], ids=["pending", "sleeping"])
def test_a_look_for_work_costs_the_same_with_many_users(at):
    assert 0 < sqlite_steps(1000, at) <= 1.2 * sqlite_steps(100, at)


@pytest.mark.parametrize("users", [5, 100], ids=["all in one look", "more than one look reads"])
@simulated
async def test_every_user_of_every_agent_has_a_turn_before_any_has_a_third(world, users):
    agents = [Agent(name, model=ScriptedModel(["done"], delay=0.1)) for name in "ab"]
    client = await world.client(agents)
    for agent, user in [*((agents[0], f"u{number}") for number in range(users)), (agents[1], "other")]:
        await asyncio.gather(*(client.submit(agent, "go", user=user) for _ in range(3)))
    world.process(agents, concurrency=2)
    while await client.tasks(status=["PENDING", "RUNNING"], limit=1):
        await asyncio.sleep(1)
    order = [task["user"] for task in sorted(await client.tasks(limit=1000), key=lambda it: it["finished_at"])]
    assert len(set(order[: users + 5])) == users + 1 and set(Counter(order).values()) == {3}
    assert max(Counter(user for user in order[: users + 1] if user != "other").values()) <= 2


@simulated
async def test_users_at_their_limit_hide_no_other_however_many_they_are(world):
    slow, crowd = Agent("a", model=ScriptedModel(["done"], delay=1000)), 3 * fairness.SPARE_LANES
    client = await world.client([slow])
    await asyncio.gather(*(client.submit(slow, "go", user=f"u{number % crowd}") for number in range(2 * crowd)))
    world.process([slow], concurrency=crowd + 1, user_concurrency=1)
    await asyncio.sleep(5)
    last = await client.submit(slow, "go", user="v")
    await asyncio.sleep(2)
    assert (await last.show())["status"] == "RUNNING" and len(
        await client.tasks(status="RUNNING", limit=999)
    ) == crowd + 1


async def test_many_users_and_their_timers_are_all_served(db):
    agent = Agent("a", model=ScriptedModel(["done"]))
    async with Runtime([agent], db=db, concurrency=2) as runtime:
        made = (runtime.submit(agent, "go", user=f"ü {n}", at=[None, "0.2s"][n % 2]) for n in range(150))
        tasks = await asyncio.gather(*made)
        assert await asyncio.gather(*(task.result() for task in tasks)) == ["done"] * 150
