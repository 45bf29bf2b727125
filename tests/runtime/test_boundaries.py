"""Kills the worker at every commit, before it and after it, and sees the task through on a new one."""

import itertools

import pytest

from perdure.testing import Call

from support.promises import Office, check_log, check_requests
from support.running import log_of, scripted
from support.simulation import World


def plain(office):
    script = [
        Call("look", key="a"),
        Call("pay", key="1"),
        Call("put", key="b"),
        [Call("refund", key="2"), Call("look", key="c")],
        "done",
    ]
    return scripted(*script, tools=office.tools)


def planned(office):
    script = [
        Call("look", key="a"),
        Call("propose_plan", goal="settle up", steps=["look around", "pay"]),
        Call("ask_user", question="Which colour?"),
        *(Call("look", key=str(number), size=150) for number in range(7)),
        "looked",
        [Call("put", key="b"), Call("look", key="c"), Call("look", key="d"), Call("pay", key="1")],
        Call("refund", key="2"),
        "paid",
        "done",
    ]
    return scripted(*script, tools=office.tools, mode="plan", max_context_tokens=4000)


def stopped_at(make_agent, boundary):
    """The task's log, or None if it has fewer boundaries than that."""
    world, office, passed = World(boundary), Office(), itertools.count()
    agent, at_death = make_agent(office), {}

    def on_boundary(process, append, is_stored):
        if next(passed) == boundary:
            process.kill()
            stored = world.connection.run("SELECT data FROM perdure_events ORDER BY seq")
            at_death.update(stored=list(stored), asked=len(agent._model.requests), time=world.loop.time())
            world.outside.run(world.process, [agent])

    async def main():
        world.on_boundary = on_boundary
        world.process([agent])
        task = await (await world.client([agent])).submit(agent, "go")
        shown = await office.see_through(task)
        assert (shown["status"], shown["result"]) == ("COMPLETED", "done")
        return shown, await log_of(task)

    task, events = world.run(main())
    if not at_death:
        return None
    check_log(events)
    check_requests(agent._model.requests)
    assert not office.repeated()

    kept = len(at_death["stored"])
    assert list(world.connection.run("SELECT data FROM perdure_events ORDER BY seq"))[:kept] == at_death["stored"]
    recorded = sum(event["type"] == "model_replied" for event in events[:kept])
    assert all(it.number is None or it.number >= recorded for it in agent._model.requests[at_death["asked"] :])
    for event in events[:kept]:
        if event["type"] == "tool_call_finished":
            assert all(start < at_death["time"] for start in office.starts[event["operation"]])
    for operation in task["operations"]:
        if operation["tool"] in ("pay", "refund") and operation["status"] == "SUCCEEDED":
            assert office.effects[task["id"], f"{operation['tool']} {operation['arguments'][-3]}"] == 1
        assert operation["status"] not in ("RUNNING", "NOT_STARTED")
    return events


@pytest.mark.parametrize(
    ("make_agent", "types"),
    [(plain, {"recovered", "tool_call_interrupted"}), (planned, {"plan_confirmed", "context_compressed"})],
)
def test_a_kill_at_any_boundary_keeps_the_promises(make_agent, types):
    logs = list(itertools.takewhile(bool, (stopped_at(make_agent, boundary) for boundary in itertools.count())))
    assert len(logs) >= 20
    assert types <= {event["type"] for log in logs for event in log}
