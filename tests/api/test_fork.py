"""A runtime that is open when its process forks, as under gunicorn's --preload."""

import subprocess
import sys
from textwrap import dedent

import pytest

START = """
import asyncio, gc, multiprocessing, os, signal, sys, time
from perdure import Agent, BlockingRuntime, Runtime, StoreError, ToolContext
from perdure.testing import Call, ScriptedModel

async def held(ctx: ToolContext) -> int:
    return (await ctx.run(["sh", "-c", "touch began; until [ -e end ]; do sleep 0.02; done"])).returncode

agents = [Agent("a", model=ScriptedModel(["done"]))]
agents.append(Agent("busy", model=ScriptedModel([Call("held"), "done"]), tools=[held]))

def await_command():
    while not os.path.exists("began"):
        time.sleep(0.02)

def is_child():
    if os.fork():
        return False
    signal.alarm(30)  # so that a child that hangs ends, and fails
    return True

def refuses(*calls):
    for call in calls:
        try:
            call()
        except StoreError as error:
            assert "fork" in str(error), error
        else:
            raise AssertionError("It was not refused.")

def join():
    assert os.wait()[1] == 0
"""


@pytest.fixture
def script(fleet):
    def run(source):
        command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", START + dedent(source)]
        done = subprocess.run(command, env=fleet.env, cwd=fleet.folder, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")

    return run


@pytest.mark.parametrize("ending", ["pass", "runtime.close(); del runtime, task; gc.collect()"], ids=["exit", "close"])
def test_a_blocking_runtime_names_the_fork_in_the_child_and_goes_on_in_the_parent(script, ending):
    script(f"""
        runtime = BlockingRuntime(agents)
        task = runtime.submit("busy", "go")
        await_command()
        if is_child():
            refuses(lambda: runtime.submit("a", "go"), runtime.idle, runtime.schedules.list)
            refuses(task.result, lambda: next(task.events()))
            {ending}
            sys.exit()
        join()
        open("end", "w").close()
        assert task.wait()["operations"][0]["output"] == "0" and runtime.submit("a", "go").result() == "done"
        assert [worker["alive"] for worker in runtime.workers()] == [True] and len(runtime.tasks()) == 2
    """)


def test_an_async_runtime_names_the_fork_in_the_child_and_goes_on_in_the_parent(script):
    script("""
        def child(runtime, task):
            signal.alarm(30)
            refuses(lambda: asyncio.run(runtime.submit("a", "go")), lambda: asyncio.run(task.result()))
            refuses(lambda: asyncio.run(runtime.idle()))
            asyncio.run(runtime.__aexit__())

        async def main():
            async with Runtime(agents) as runtime:
                task = await runtime.submit("a", "go")
                process = multiprocessing.get_context("fork").Process(target=child, args=(runtime, task))
                process.start()
                await asyncio.to_thread(process.join)
                assert process.exitcode == 0 and await (await runtime.submit("a", "go")).result() == "done"

        asyncio.run(main())
    """)


@pytest.mark.parametrize("worker", [False, True])
def test_a_child_can_open_its_own_runtime_and_keeps_its_tasks_when_the_parent_closes(script, worker):
    script(f"""
        opened, closed = multiprocessing.Event(), multiprocessing.Event()
        runtime = BlockingRuntime(agents, worker={worker})
        runtime.submit("a", "first")
        if is_child():
            own = BlockingRuntime(agents, worker=False)
            own.submit("a", "second")
            opened.set()
            closed.wait()
            own.submit("a", "third")
            os._exit(0)
        assert opened.wait(30)
        runtime.close()
        closed.set()
        join()
        assert len(BlockingRuntime(worker=False).tasks()) == 3
    """)
