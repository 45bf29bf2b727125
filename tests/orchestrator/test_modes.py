import asyncio

import pytest

from perdure import tool
from perdure.testing import Call

from support.promises import Office
from support.running import at_rest, heard, log_of, outcomes, requests_to, results, scripted, start
from support.simulation import simulated

PLAN = Call("propose_plan", goal="settle", steps=["first", "second"])
SPEC = Call("propose_spec", goal="g", requirements=["r"], deliverables=["d"], acceptance_criteria=["it balances"])
GIVE_UP = Call("give_up_step", reason="locked")


def steps(task):
    return [step["status"] for step in task["steps"]]


@simulated
async def test_only_reads_run_before_a_plan_is_approved_and_changes_can_be_asked_for(world):
    office = Office()
    script = [Call("look", key="a"), Call("put", key="a"), "no plan", PLAN, PLAN, Call("pay", key="1"), "1", "2", "end"]
    task = await start(world, agent := scripted(*script, tools=office.tools, mode="plan"))
    assert (await task.wait())["phase"] == "awaiting_plan_confirmation"
    await task.answer("cheaper")
    await task.wait()
    assert [key for _, key in office.effects] == ["look a"] and "cheaper" in heard(agent)
    await task.approve()
    ended = await at_rest(task)
    assert (ended["result"], steps(ended)) == ("end", ["DONE", "DONE"]) and office.effects[task.id, "pay 1"] == 1
    assert [request.step for request in requests_to(agent)[-4:]] == [1, 1, 2, None]


@simulated
async def test_a_rejected_plan_cancels_the_task(world):
    task = await start(world, scripted(PLAN, mode="plan"))
    await task.wait()
    assert (await task.reject())["status"] == "CANCELLED"


@pytest.mark.parametrize(
    ("reply", "reason", "told"),
    [
        ("words", "plan_failed", "propose_plan"),
        (Call("propose_plan", goal="g", steps=[]), "loop", "steps"),
        (Call("propose_plan", steps=7), "loop", "steps: Input should"),
    ],
)
@simulated
async def test_a_malformed_plan_is_told_to_the_model_within_a_bound(world, reply, reason, told):
    ended = await (await start(world, agent := scripted(*[reply] * 25, mode="plan"))).wait()
    assert ended["reason"] == reason and 2 < len(requests_to(agent)) < 15
    assert heard(agent, 1).count(told) > heard(agent, 0).count(told)


@pytest.mark.parametrize(
    ("choice", "status", "last"),
    [("Try  Again", "COMPLETED", "DONE"), ("skip", "COMPLETED", "SKIPPED"), ("stop", "FAILED", "FAILED")],
)
@simulated
async def test_a_failed_step_is_replanned_once_and_then_a_person_decides(world, choice, status, last):
    again = Call("propose_plan", goal="settle", steps=["another way"])
    task = await start(world, scripted(PLAN, GIVE_UP, again, GIVE_UP, "a", "b", mode="plan"))
    for _ in range(2):
        await task.wait()
        await task.approve()
    assert (await task.wait())["requests"][0]["options"] == ["try again", "skip", "stop"]
    await task.answer(choice)
    ended = await task.wait()
    assert (ended["status"], steps(ended)) == (status, ["FAILED", "SKIPPED", last])


@simulated
async def test_a_spec_s_criteria_are_checked_reworked_once_and_then_put_to_a_person(world):
    unmet = Call("report_unmet", criteria=["off by one"])
    task = await start(world, agent := scripted(SPEC, "made", unmet, "mended", unmet, "summary", mode="spec"))
    assert (await task.wait())["phase"] == "awaiting_spec_confirmation"
    await task.approve()
    assert "off by one" in (await task.wait())["requests"][0]["text"] and "it balances" in heard(agent)
    await task.answer("stop")
    assert (await task.wait())["reason"] == "plan_failed"


@simulated
async def test_reflect_gives_the_last_revision(world):
    task = await start(world, scripted("draft", "better", "best", mode="reflect", reflection_rounds=2))
    assert await task.result() == "best"


@simulated
async def test_the_turn_limit(world):
    script = [Call("look", key=str(number)) for number in range(9)]
    ended = await (await start(world, scripted(*script, tools=Office().tools, max_iterations=3))).wait()
    assert ended["reason"] == "max_iterations" and len(outcomes(ended)) == 3


@simulated
async def test_a_steer_arrives_at_the_next_turn_and_a_message_when_the_answer_ends(world):
    @tool
    async def slow() -> None:
        await asyncio.sleep(10)

    task = await start(world, agent := scripted(Call("slow"), "first", "second", tools=[slow]))
    await asyncio.sleep(1)
    await task.send("afterwards")
    await task.send("at once", steer=True)
    assert await task.result() == "second" and results(agent) == ["null"]
    assert [(heard(agent, n).count("at once"), heard(agent, n).count("afterwards")) for n in (1, 2)] == [(1, 0), (1, 1)]
    assert sum(event["type"] == "message_delivered" for event in await log_of(task)) == 2
