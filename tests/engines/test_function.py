"""A plain async function as an engine."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Agent, ToolError, tool
from perdure.testing import Call

from support.programs import eventually
from support.promises import Office
from support.running import at_rest, outcomes, requests_to, run, scripted, start
from support.simulation import simulated


@simulated
async def test_finished_steps_are_answered_from_the_log_after_every_wait(world):
    async def flow(ctx):
        entered.append(ctx.prompt)
        paid = await asyncio.gather(ctx.call("pay", key="1"), ctx.call(office.tools[3], key="2"))
        reply = await ctx.model("Say something.")
        answer = await ctx.ask("Which?", ["red", "blue"])
        await ctx.sleep("1m")
        return [*paid, reply["text"], answer, *await ctx.delegate(("helper", "a"), ("helper", "b"))]

    office, entered = Office(), []
    agent = scripted("something", engine=flow, tools=office.tools, delegates=[scripted("helped", name="helper")])
    done = await office.see_through(await start(world, agent))
    assert done["result"] == ["did pay 1", "did refund 2", "something", "blue", "helped", "helped"]
    assert (entered, len(requests_to(agent)), set(office.effects.values())) == (["go"] * 5, 1, {1})


@simulated
async def test_it_goes_on_from_its_checkpoint_and_a_follow_up_gets_the_last(world):
    async def flow(ctx):
        entered.append((ctx.checkpoint, ctx.previous))
        for number in range(ctx.checkpoint or 0, 3):
            await ctx.call("pay", key=f"{ctx.prompt} {number}")
            await ctx.sleep(1)
            await ctx.save(number + 1)

    office, entered = Office(), []
    await (task := await start(world, Agent("a", engine=flow, tools=office.tools))).result()
    await (await task.send("more")).result()
    assert entered == [(checkpoint, previous) for previous in (None, 3) for checkpoint in (None, None, 1, 2)]
    assert list(office.effects.values()) == [1] * 6


@pytest.mark.parametrize("changed", [["2"], []])
@simulated
async def test_changed_code_fails_clearly_and_can_be_retried(world, changed):
    async def flow(ctx):
        paid = [await ctx.call("pay", key=key) for key in keys]
        return [*paid, await ctx.ask("Well?")] if keys else None

    office, keys = Office(), ["1"]
    await (task := await start(world, Agent("a", engine=flow, tools=office.tools))).wait()
    keys[:] = changed
    await task.answer("well")
    assert (failed := await task.wait())["reason"] == "runtime_error" and 'pay({"key": "1"})' in failed["error"]
    keys[:] = ["1"]
    await task.retry()
    assert await task.result() == ["did pay 1", "well"] and sum(office.effects.values()) == 1


@simulated
async def test_a_retry_makes_the_call_that_failed_again_and_no_other(world):
    @tool
    async def post() -> str:
        return outcomes_left.pop()["text"]

    async def flow(ctx):
        return await ctx.call("pay", key="1"), await ctx.call(post)

    office, outcomes_left = Office(), [{"text": "posted"}, {}]
    task = await start(world, Agent("a", engine=flow, tools=[*office.tools, post]))
    assert "post failed: KeyError" in (await task.wait())["error"]
    await task.retry()
    assert await task.result() == ["did pay 1", "posted"] and sum(office.effects.values()) == 1


@simulated
async def test_retries_succeed_where_other_steps_came_after_the_one_that_failed(world):
    @tool
    async def post() -> str:
        return outcomes_left.pop()["text"]

    async def flow(ctx):
        try:
            posted = await ctx.call(post)
        finally:
            await ctx.call("pay", key="1")
        return posted, await ctx.ask("And now?")

    office, outcomes_left = Office(), [{"text": "posted"}, {}, {}]
    task = await start(world, Agent("a", engine=flow, tools=[*office.tools, post]))
    for _ in range(2):
        assert "post failed" in (await task.wait())["error"]
        await task.retry()
    assert (await office.see_through(task))["result"] == ["posted", "blue"] and sum(office.effects.values()) == 1


@simulated
async def test_a_call_that_the_code_gives_up_on_is_unknown_and_its_repeat_is_guarded(world):
    async def flow(ctx):
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.call("pay", key="1"), 15)
        return await ctx.call("pay", key="1")

    office = Office(lambda: 10)
    task = await (await start(world, Agent("a", engine=flow, tools=office.tools))).wait()
    assert (outcomes(task), task["status"]) == (["UNKNOWN", "NOT_STARTED"], "WAITING_USER")
    assert office.effects == {(task["id"], "pay 1"): 1}


@pytest.mark.parametrize(("error", "named"), [(asyncio.CancelledError(), "CancelledError"), (SystemExit(3), "exit(3)")])
async def test_code_that_exits_or_lets_out_a_cancellation_fails_its_task_alone(sqlite, error, named):
    async def flow(ctx):
        raise error

    assert named in (await run(Agent("a", engine=flow), sqlite))["error"]


@simulated
async def test_a_loop_that_retries_an_unknown_call_waits_for_a_person(world):
    async def flow(ctx):
        while True:
            try:
                return await ctx.call("pay", key="1")
            except Exception as error:
                assert isinstance(error, ToolError) and error.may_have_acted

    office = Office(lambda: 1)
    task = await start(world, agent := Agent("a", engine=flow, tools=office.tools))
    await eventually(lambda: office.effects)
    world.processes[0].kill(), world.process([agent])
    assert (await task.wait())["requests"][0]["kind"] == "unknown_outcome"
    assert (await office.see_through(task))["status"] == "COMPLETED" and not office.repeated()


@simulated
async def test_it_reads_steering_messages_and_is_paused_and_cancelled_wherever_it_is(world):
    async def flow(ctx):
        while not (messages := await ctx.messages()):
            await ctx.sleep("1h")
        read.append(messages)
        await asyncio.sleep(5000)

    read = []
    task = await start(world, Agent("a", engine=flow))
    await asyncio.sleep(5)
    await task.send("now", steer=True)
    await eventually(lambda: read)
    await task.pause(), await task.resume()
    await eventually(lambda: read == [["now"]] * 2)
    assert (await task.cancel())["status"] == "CANCELLED"


@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
async def test_a_hand_written_loop_speaks_every_wire_format(sqlite, model, wire):
    async def loop(ctx):
        messages = [{"role": "user", "text": ctx.prompt}]
        while (reply := await ctx.model(messages, tools=True))["calls"]:
            messages.append(reply)
            for call in reply["calls"]:
                text = await ctx.call(call["tool"], **call["arguments"])
                messages.append({"role": "tool", "id": call["id"], "text": text})
        return reply["text"]

    model.script(Call("pay", key="1"), "paid")
    done = await run(Agent("a", engine=loop, model=model.model(wire), tools=Office().tools), sqlite)
    assert done["result"] == "paid" and "did pay 1" in model.requests[1].text and done["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("checkpoint", "cause"), [({1, 2}, "not JSON"), ({1: 2}, "not JSON"), (float("nan"), "not JSON"), (..., "limit")]
)
@simulated
async def test_a_bad_checkpoint_is_refused_with_the_cause(world, checkpoint, cause):
    async def flow(ctx):
        await ctx.save("x" * 2**20 if checkpoint is ... else checkpoint)

    done = await at_rest(await start(world, Agent("a", engine=flow)))
    assert cause in done["error"] and not outcomes(done)
