"""Short ways to run a task in this process."""

from perdure import Agent, Runtime
from perdure.core.messages import Turn
from perdure.store.store import Store
from perdure.testing import ScriptedModel


def scripted(*script, name="agent", **settings):
    return Agent(name, model=ScriptedModel(script), **settings)


async def run(agent, db, prompt="go"):
    """The task once it is at rest, with its log under "events"."""
    async with Runtime([agent], db=db) as runtime:
        return await at_rest(await runtime.submit(agent, prompt))


async def start(world, agent, *others, prompt="go", **options):
    """Submit a task in a simulated world that has one worker."""
    world.process([agent, *others], **options)
    return await (await world.client([agent, *others])).submit(agent, prompt)


def runtime_of(task):
    """A client on the store that the task is in."""
    runtime = Runtime()
    runtime._node = task._node
    return runtime


async def at_rest(task):
    return await task.wait() | {"events": await log_of(task)}


async def log_of(task):
    return [event async for event in task.events(follow=False)]


def of_type(task, kind):
    return [event for event in task["events"] if event["type"] == kind]


def outcomes(task):
    return [operation["status"] for operation in task["operations"]]


def requests_to(agent):
    return agent._definition.model.requests


def results(agent, request=-1):
    """The calls' results in a request to the scripted model."""
    turns = [message for message in requests_to(agent)[request].messages if isinstance(message, Turn)]
    return [result.text for turn in turns for result in turn.results]


def heard(agent, request=-1):
    return "\n".join([*(message.text for message in requests_to(agent)[request].messages), *results(agent, request)])


async def sql(db, statement, *values):
    store = await Store.open(db)
    try:
        return await store.write(lambda connection: connection.run(statement, *values))
    finally:
        await store.close()
