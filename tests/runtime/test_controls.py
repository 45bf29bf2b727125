import asyncio
import threading

import pytest

from perdure import NOT_HAPPENED, Agent, Refused, Runtime, StopTimeout, TaskCancelled, TaskFailed, tool
from perdure.runtime import controls
from perdure.testing import Call, ScriptedModel

from support.programs import eventually
from support.running import at_rest, heard, log_of, of_type, outcomes, run, scripted, start
from support.simulation import simulated


def slow(runs, seconds=5, **options):
    @tool(**options)
    async def act(number: int = 0) -> str:
        runs.append(number)
        await asyncio.sleep(seconds)
        return f"acted {number}"

    return act


TWO = [Call("act", number=1), Call("act", number=2)]


@simulated
async def test_pause_lets_a_call_finish_starts_no_other_and_outlasts_a_restart(world):
    agent = scripted(TWO, "done", tools=[slow(runs := [])])
    task = await start(world, agent)
    await eventually(lambda: runs)
    paused = await task.pause()
    assert (paused["status"], paused["worker"], outcomes(paused)) == ("PAUSED", None, ["SUCCEEDED", "NOT_STARTED"])
    world.processes[0].kill()
    world.process([agent])
    await asyncio.sleep(600)
    assert runs == [1] and (await task.show())["seq"] == paused["seq"]
    await task.resume()
    assert await task.result() == "done" and runs == [1, 2] and "[RESUME]" in heard(agent)


@pytest.mark.parametrize(("control", "status"), [("pause", "PAUSED"), ("cancel", "CANCELLED")])
@simulated
async def test_a_stop_drops_the_stream_and_keeps_its_text(world, control, status):
    task = await start(world, Agent("a", model=ScriptedModel(["one two three " * 50], delay=1)))
    await asyncio.sleep(3.5)
    assert (await getattr(task, control)())["status"] == status and world.loop.time() < 5
    assert of_type(await at_rest(task), "reply_interrupted")[0]["text"] == "one two three"


@pytest.mark.parametrize(("effect", "outcome"), [("unsafe", "UNKNOWN"), ("read", "FAILED")])
@simulated
async def test_cancel_interrupts_a_call_and_starts_no_other(world, effect, outcome):
    task = await start(world, scripted(Call("act"), TWO, tools=[slow(runs := [], 50, effect=effect)]))
    await eventually(lambda: runs)
    cancelled = await task.cancel()
    assert (cancelled["status"], outcomes(cancelled), runs) == ("CANCELLED", [outcome], [0])
    with pytest.raises(TaskCancelled):
        await task.result()


@simulated
async def test_a_cancel_whose_worker_is_lost_out_of_sight_says_unconfirmed(world):
    agent = scripted(Call("act"), tools=[slow(runs := [], 50)])
    task = await start(world, agent)
    await eventually(lambda: runs)
    world.processes[0].kill()
    world.process([agent], host="b")
    with pytest.raises(StopTimeout):
        await task.cancel()
    assert of_type(await at_rest(task), "cancelled")[0]["unconfirmed"] is True


async def test_a_thread_that_cannot_be_stopped_keeps_the_task_cancelling(db, monkeypatch):
    monkeypatch.setattr(controls, "STOP_S", 0.3)
    entered, release = threading.Event(), threading.Event()
    act = tool(lambda: entered.set() or (release.wait(60) and "written"), name="act")
    async with Runtime([agent := scripted(Call("act"), "never", tools=[act])], db=db) as runtime:
        task = await runtime.submit(agent, "go")
        await eventually(entered.is_set)
        with pytest.raises(StopTimeout, match="cancel_timeout"):
            await task.cancel()
        assert (await task.show())["status"] == "CANCELLING"
        release.set()
        ended = await task.wait()
    assert ended["status"] == "CANCELLED" and ended["operations"][0]["output"] == "written"


async def test_no_second_attempt_while_a_call_that_timed_out_may_be_alive(sqlite):
    runs, release = [], threading.Event()
    act = tool(lambda: runs.append(1) or (release.wait(60) and "late"), name="act", timeout=0.1)
    act.reconcile(lambda: NOT_HAPPENED)
    async with Runtime([agent := scripted(Call("act"), Call("act"), "done", tools=[act])], db=sqlite) as runtime:
        task = await runtime.submit(agent, "go")
        [request] = await eventually(runtime.inbox)
        assert request["kind"] == "unknown_outcome" and runs == [1] and outcomes(await task.show())[0] == "UNKNOWN"
        release.set()
        await task.cancel()


@pytest.mark.parametrize(
    ("error", "outcome"), [(TimeoutError, "UNKNOWN"), (ConnectionResetError, "UNKNOWN"), (ValueError, "FAILED")]
)
async def test_an_unsafe_call_that_loses_its_connection_may_have_gone_through(sqlite, error, outcome):
    def charge():
        raise error("no answer")

    [operation] = (await run(scripted(Call("charge"), "done", tools=[charge]), sqlite))["operations"]
    assert (operation["status"], operation["attempts"]) == (outcome, 1)


async def test_of_racing_callers_one_wins_and_the_rest_are_told(db):
    agent = scripted(Call("act"), "done", tools=[slow(runs := [], 0, approval=True)])
    task = await run(agent, db)
    async with Runtime([agent], db=db) as one, Runtime([agent], db=db) as other:
        handles = [runtime.task(task["id"]) for runtime in (one, other) * 4]
        answers = await asyncio.gather(*(handle.approve() for handle in handles), return_exceptions=True)
        assert await handles[0].result() == "done"
    assert sum(isinstance(answer, Refused) for answer in answers) == 7 and runs == [0]


@simulated
async def test_controls_that_do_not_fit_the_status_are_refused_with_it(world):
    task = await start(world, scripted("done"))
    before = await at_rest(task)
    for control in (task.pause, task.resume, task.cancel, task.retry, task.approve):
        with pytest.raises(Refused, match="COMPLETED"):
            await control()
    assert await log_of(task) == before["events"]


@simulated
async def test_the_caller_cancels_a_task_that_no_worker_holds(world):
    task = await (await world.client([agent := scripted("done")])).submit(agent, "go")
    assert (await task.cancel())["status"] == "CANCELLED"
    assert [event["status"] for event in await log_of(task)] == ["PENDING", "CANCELLED"]


@simulated
async def test_a_person_may_retry_three_times(world):
    task = await start(world, scripted())
    for _ in range(3):
        with pytest.raises(TaskFailed, match="script"):
            await task.result()
        await task.retry()
    assert (await task.wait())["retries"] == 3
    with pytest.raises(Refused, match="its 3 retries"):
        await task.retry()
    assert (await task.cancel())["status"] == "CANCELLED"


@simulated
async def test_an_answer_given_while_paused_is_kept_and_does_not_resume(world):
    task = await start(world, scripted(Call("act"), "done", tools=[slow(runs := [], approval=True)]))
    await task.wait()
    assert len((await task.pause())["requests"]) == 1
    await task.approve()
    await asyncio.sleep(60)
    assert (await task.show())["status"] == "PAUSED" and not runs
    await task.resume()
    assert await task.result() == "done" and runs == [0]


@simulated
async def test_time_runs_out_only_while_the_task_works(world):
    script = [Call("act", number=number) for number in range(9)]
    task = await start(world, scripted(*script, tools=[slow(runs := [], 20, approval=True)], timeout=50))
    while (shown := await task.wait())["requests"]:
        await asyncio.sleep(100)
        await task.approve()
    assert (shown["status"], shown["reason"], runs) == ("FAILED", "timeout", [0, 1, 2])


@simulated
async def test_a_drain_finishes_the_call_and_hands_the_task_back(world):
    agent = scripted(TWO, "done", tools=[slow(runs := [], 20)])
    task = await start(world, agent)
    await eventually(lambda: runs)
    await world.processes[0].spawn(world.processes[0].runtime.__aexit__(None, None, None))
    left = await task.show()
    assert (left["worker"], outcomes(left)) == (None, ["SUCCEEDED", "NOT_STARTED"])
    world.process([agent])
    assert await task.result() == "done" and runs == [1, 2] and (await task.show())["recoveries"] == 0
