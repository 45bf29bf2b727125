import asyncio

import pytest

from perdure import Agent, ConfigError, Refused, Runtime, StopTimeout
from perdure.runtime.calls import delegation
from perdure.testing import Call

from support.programs import eventually
from support.promises import Office
from support.running import at_rest, outcomes, results, runtime_of, scripted, start
from support.simulation import simulated


def boss_of(*delegates, times=1, name="boss", **settings):
    calls = [Call("delegate", agent=it.name, prompt=f"part {n}") for it in delegates for n in range(times)]
    return scripted(calls, "all done", name=name, delegates=delegates, **settings)


async def test_a_tree_completes_at_concurrency_1_and_results_come_up(db):
    boss = boss_of(middle := boss_of(scripted("leaf done", name="leaf"), times=3, name="middle"), times=2)
    async with Runtime([boss], db=db, concurrency=1) as runtime:
        done = await at_rest(task := await runtime.submit(boss, "go", user="u1"))
        every = await runtime.tasks(user="u1", status="completed")
        own = await runtime.tasks(parent=task.id)
    assert (results(boss), results(middle), len(every)) == (["all done"] * 2, ["leaf done"] * 3, 9)
    spent = sum(event["usage"]["input_tokens"] for event in done["events"] if event["type"] == "model_replied")
    assert done["usage"]["input_tokens"] == spent + sum(it["usage"]["input_tokens"] for it in own)


@simulated
async def test_children_run_side_by_side_while_the_parent_holds_no_worker(world):
    office = Office(lambda: 50)
    task = await start(world, boss_of(scripted(Call("pay", key="1"), "ok", tools=office.tools[2:3]), times=3))
    await asyncio.sleep(10)
    assert len(office.starts) == 3 and (await task.show())["worker"] is None


@simulated
async def test_a_failure_comes_up_with_what_the_child_did_and_its_siblings_finish(world):
    office = Office()
    boss = boss_of(scripted(Call("pay", key="1"), name="bad", tools=office.tools), scripted("fine", name="good"))
    assert outcomes(await at_rest(await start(world, boss))) == ["UNKNOWN", "SUCCEEDED"]
    assert "model_error" in results(boss)[0] and "SUCCEEDED: pay(" in results(boss)[0]


@pytest.mark.parametrize(("first", "starts"), [("pay", 1), ("look", 2)])
@pytest.mark.parametrize("happened", [True, False])
@simulated
async def test_a_child_that_acted_and_failed_is_started_again_only_if_a_person_says_so(world, first, starts, happened):
    office, again = Office(), Call("delegate", agent="bad", prompt="settle it")
    bad = scripted(Call(first, key="1"), name="bad", tools=office.tools)
    task = await start(world, scripted(again, again, "done", delegates=[bad]))
    await task.wait()
    assert len(office.starts) == starts
    if first == "pay":
        await task.resolve(happened=happened)
        assert await task.result() == "done" and len(office.starts) == 2 - happened
    with pytest.raises(Refused, match="Fork it instead"):
        await runtime_of(task).task((await runtime_of(task).tasks(parent=task.id))[0]["id"]).retry()


@simulated
async def test_a_fork_does_not_start_again_a_child_that_was_at_work(world):
    office, again = Office(lambda: 20), Call("delegate", agent="payer", prompt="settle it")
    payer = scripted(Call("pay", key="1"), "paid", name="payer", tools=office.tools)
    task = await start(world, scripted(again, "done", delegates=[payer]))
    await eventually(lambda: office.starts)
    assert (await (await task.fork()).wait())["requests"][0]["kind"] == "unknown_outcome"
    assert await task.result() == "done" and len(office.starts) == 1


@simulated
async def test_cancel_goes_down_and_the_parent_is_cancelled_last(world):
    office = Office(lambda: 20)
    task = await start(world, boss_of(boss_of(scripted(Call("pay", key="1"), tools=office.tools), name="m"), times=2))
    await eventually(lambda: len(office.starts) == 2)
    ended = await task.cancel()
    every = await runtime_of(task).tasks()
    assert [it["status"] for it in every] == ["CANCELLED"] * 5 and not office.effects
    assert ended["finished_at"] == max(it["finished_at"] for it in every)


async def test_a_cancel_goes_down_with_no_worker_and_a_family_is_deleted_together(db):
    boss = boss_of(scripted(Call("ask_user", question="Which?"), "ok"), times=2)
    async with Runtime([boss], db=db) as runtime:
        task = await runtime.submit(boss, "go", user="u1")
        requests = await eventually(lambda: runtime.inbox(user="u1"))
    async with Runtime(db=db, worker=False) as runtime:
        assert (await runtime.task(task.id).cancel())["status"] == "CANCELLED" and not await runtime.inbox()
        with pytest.raises(Refused, match="is part of"):
            await runtime.task(requests[0]["task"]).delete()
        await runtime.task(task.id).delete()
        assert not await runtime.tasks()


async def test_a_family_moves_to_another_store_and_goes_on(db, tmp_path):
    boss = boss_of(scripted(Call("ask_user", question="Which?"), "ok"))
    async with Runtime([boss], db=tmp_path / "other.db") as runtime:
        task = await runtime.submit(boss, "go")
        [request] = await eventually(runtime.inbox)
        await runtime.idle()
        await task.export(tmp_path / "task.json")
    async with Runtime([boss], db=db) as runtime:
        task = await runtime.import_task(tmp_path / "task.json")
        await runtime.task(request["task"]).answer("that")
        assert await task.result() == "all done" and results(boss) == ["ok"]


@simulated
async def test_children_share_what_is_left_of_the_budget_and_use_it_up(world):
    spender = scripted(*(Call("look", key=str(n), size=50) for n in range(20)), tools=Office().tools)
    done = await at_rest(task := await start(world, boss_of(spender, times=2, max_total_tokens=5000)))
    assert [it["reason"] for it in await runtime_of(task).tasks()] == ["budget"] * 3
    assert 5000 <= done["usage"]["input_tokens"] + done["usage"]["output_tokens"] < 8000


@simulated
async def test_an_unknown_agent_and_too_many_children_are_told_to_the_model(world, monkeypatch):
    monkeypatch.setattr(delegation, "MAX_CHILDREN", 1)
    calls = [Call("delegate", agent=name, prompt="go") for name in ("boss", "agent", "agent")]
    boss = scripted(*calls, "done", name="boss", delegates=[scripted("ok")])
    assert outcomes(await at_rest(await start(world, boss))) == ["FAILED", "SUCCEEDED", "FAILED"]
    assert "The agents are: agent" in results(boss)[0] and "1 in all" in results(boss)[2]


def test_delegates_have_a_limit_of_depth():
    agent = Agent("a0")
    for depth in range(1, 6):
        agent = Agent(f"a{depth}", delegates=[agent])
    with pytest.raises(ConfigError, match="limit is 5"):
        Agent("deeper", delegates=[agent])


def family_of_three(office, **settings):
    leaf = scripted(*(Call("pay", key=str(n)) for n in range(3)), "ok", name="leaf", tools=office.tools)
    return boss_of(boss_of(leaf, times=2, name="middle"), **settings)


@simulated
async def test_a_pause_and_a_resume_go_down_but_leave_a_persons_own_pause(world):
    office = Office(lambda: 2)
    task = await start(world, family_of_three(office))
    await asyncio.sleep(1)
    client = runtime_of(task)
    await (own := client.task((await client.tasks(agent="leaf"))[0]["id"])).pause()
    await task.pause()
    assert {it["status"] for it in await client.tasks()} == {"PAUSED"}
    started = len(office.starts)
    await asyncio.sleep(100)
    assert len(office.starts) == started < 6
    await task.resume(), await asyncio.sleep(100)
    shown = await task.wait()
    assert (shown["status"], shown["waits_for"]) == ("RUNNING", {"kind": "children", "name": own.id})
    await own.resume()
    assert await task.result() == "all done" and sum(office.effects.values()) == 6


@simulated
async def test_a_resume_reaches_a_child_that_was_still_in_its_call(world):
    office = Office(lambda: 20)
    task = await start(world, family_of_three(office))
    await asyncio.sleep(1)
    with pytest.raises(StopTimeout):
        await task.pause()
    await task.resume()
    assert await task.result() == "all done" and sum(office.effects.values()) == 6


@simulated
async def test_a_timeout_cancels_the_children(world):
    office = Office(lambda: 20)
    task = await start(world, family_of_three(office, timeout=30))
    assert (await task.wait())["reason"] == "timeout"
    await asyncio.sleep(300)
    assert sorted(it["status"] for it in await runtime_of(task).tasks()) == [*["CANCELLED"] * 3, "FAILED"]
    assert len(office.starts) == 2


async def test_wait_returns_when_a_grandchild_needs_a_person_and_the_parent_names_it(db):
    boss = boss_of(boss_of(scripted(Call("refund", key="1"), "ok", tools=Office().tools), name="middle"))
    async with Runtime([boss], db=db) as runtime:
        shown = await (task := await runtime.submit(boss, "go")).wait(timeout=30)
        [request] = await runtime.inbox()
        assert shown["waits_for"] == {"kind": "children", "name": request["task"]} and shown["warnings"]
        await runtime.task(request["task"]).approve()
        assert (await task.wait(timeout=30))["result"] == "all done"
