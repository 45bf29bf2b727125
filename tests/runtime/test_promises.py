"""The sides of the promises that a run does not show by itself: syncs, deadlines, and what stays in memory."""

import asyncio
import gc
import threading
from contextlib import contextmanager

import psycopg
import pytest

from perdure import Runtime, StopTimeout, tool
from perdure.core.state import State
from perdure.runtime import controls
from perdure.store.sqlite import SQLiteConnection
from perdure.testing import Call

from support.programs import eventually
from support.running import at_rest, of_type, outcomes, requests_to, results, run, scripted, sql, start
from support.simulation import simulated


def note(text: str) -> str:
    return text


async def test_sqlite_syncs_every_event_even_after_a_write_that_needs_no_sync(sqlite, monkeypatch):
    levels, transaction = [], SQLiteConnection.transaction

    @contextmanager
    def watched(connection, **options):
        with transaction(connection, **options):
            before = count(connection)
            yield
            levels.extend(connection.run("PRAGMA synchronous") * (count(connection) - before))

    def count(connection):
        return connection.run("SELECT count(*) FROM perdure_events")[0][0]

    await sql(sqlite, "SELECT 1")
    monkeypatch.setattr(SQLiteConnection, "transaction", watched)
    agent = scripted(Call("note", text="a"), Call("sleep", duration="1s"), "done", tools=[note], sleep=True)
    async with Runtime([agent], db=sqlite) as runtime:
        task = await runtime.submit(agent, "go")
        assert await task.result() == "done"
        assert len(levels) >= (await task.show())["seq"] and set(levels) == {(2,)}  # 2 is FULL


async def test_postgresql_syncs_every_event_even_where_the_database_would_not(postgres):
    with postgres.database() as url, psycopg.connect(url, autocommit=True) as admin:
        await sql(url, "SELECT 1")
        admin.execute(f"ALTER DATABASE {admin.info.dbname} SET synchronous_commit = off")
        admin.execute("ALTER TABLE perdure_events ADD synced text DEFAULT current_setting('synchronous_commit')")
        task = await run(scripted(Call("note", text="a"), "done", tools=[note]), url)
        assert task["result"] == "done"
        assert admin.execute("SELECT DISTINCT synced FROM perdure_events").fetchall() == [("on",)]


async def test_a_call_starts_only_when_its_intent_is_stored(sqlite, monkeypatch):
    is_stored, seen, append = [], [], SQLiteConnection.append
    acted = threading.Event()

    def slow(connection, appends):
        if not any(b"tool_call_started" in event.data for each in appends for event in each.events):
            return append(connection, appends)
        acted.wait(0.5)  # a slow disk, which gives a call that does not wait for it the time to act
        applied = append(connection, appends)
        is_stored.append(True)
        return applied

    async def pay() -> None:
        seen.append(bool(is_stored))
        acted.set()

    monkeypatch.setattr(SQLiteConnection, "append", slow)
    assert (await run(scripted(Call("pay"), "done", tools=[pay]), sqlite))["result"] == "done"
    assert seen == [True]


@simulated
async def test_a_read_that_has_ended_is_not_rerun_when_a_kill_interrupts_the_one_beside_it(world):
    runs = []

    @tool(effect="read")
    async def look(seconds: int) -> None:
        runs.append(seconds)
        await asyncio.sleep(seconds)

    agent = scripted([Call("look", seconds=1), Call("look", seconds=10)], "done", tools=[look])
    worker = world.process([agent])
    task = await (await world.client([agent])).submit(agent, "go")
    await asyncio.sleep(5)
    worker.kill()
    world.process([agent])
    assert await task.result() == "done" and runs == [1, 10, 10]


@simulated
async def test_a_follow_up_hears_that_a_call_which_never_started_was_not_executed(world):
    agent = scripted(Call("note", text="a"), "done", tools=[tool(approval=True)(note)])
    task = await start(world, agent)
    await task.wait()
    await task.cancel()
    await (await task.send("go on")).wait()
    [result] = requests_to(agent)[1].messages[1].results
    assert result.is_error and result.text.startswith("Not executed")


async def test_a_cancel_waits_for_a_call_that_timed_out_before_it_and_still_runs(sqlite, monkeypatch):
    monkeypatch.setattr(controls, "STOP_S", 0.5)
    may_end = threading.Event()

    @tool(timeout=0.1)
    def pay() -> str:
        may_end.wait(30)
        return "paid"

    agent = scripted(Call("pay"), Call("ask_user", question="What now?"), tools=[pay])
    async with Runtime([agent], db=sqlite) as runtime:
        task = await runtime.submit(agent, "go")
        try:
            assert (await task.wait())["status"] == "WAITING_USER"
            with pytest.raises(StopTimeout):
                await task.cancel()
            assert (await task.show())["status"] == "CANCELLING"
        finally:
            may_end.set()
        ended = await at_rest(task)
    assert outcomes(ended)[0] == "SUCCEEDED"
    assert [event["unconfirmed"] for event in of_type(ended, "cancelled")] == [False]


@simulated
async def test_a_plan_that_nobody_decides_on_cancels_its_task(world):
    script = [Call("propose_plan", goal="settle up", steps=["pay"]), Call("pay"), "paid", "done"]
    runs = []

    async def pay() -> None:
        runs.append("pay")

    task = await start(world, scripted(*script, tools=[pay], mode="plan", request_timeout="2m"))
    assert [request["kind"] for request in (await task.wait())["requests"]] == ["plan"]
    await asyncio.sleep(600)
    assert (await task.show())["status"] == "CANCELLED" and not runs


@simulated
async def test_an_unknown_call_is_not_repeated_when_nobody_says_whether_it_happened(world):
    runs = []

    async def pay() -> None:
        runs.append("pay")
        raise TimeoutError("no reply from the bank")

    task = await start(world, agent := scripted(Call("pay"), Call("pay"), "done", tools=[pay], request_timeout="2m"))
    assert [request["kind"] for request in (await task.wait())["requests"]] == ["unknown_outcome"]
    assert await task.result() == "done" and runs == ["pay"]
    assert outcomes(await task.show()) == ["UNKNOWN", "FAILED"] and "deadline" in results(agent)[1]


@pytest.mark.parametrize("wait", [Call("ask_user", question="Which?"), Call("sleep", duration="1h")], ids=repr)
async def test_the_conversation_of_a_task_that_waits_leaves_memory(sqlite, wait):
    def in_memory():
        gc.collect()
        return any(type(it) is State and it.id == task.id and it.work is not None for it in gc.get_objects())

    async with Runtime(
        [agent := scripted(Call("note", text="a"), wait, tools=[note], sleep=True)], db=sqlite
    ) as runtime:
        task = await runtime.submit(agent, "go")
        await runtime.idle()
        assert (await task.show())["waits_for"]
        await eventually(lambda: not in_memory(), seconds=20)
