import pytest

from perdure import Agent, BlockingRuntime, ConfigError, Runtime, TaskCancelled, TaskFailed

from support.running import scripted


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("mode", "fast"),
        ("recovery", None),
        ("temperature", 3),
        ("temperature", float("nan")),
        ("thinking", "max"),
        ("max_iterations", 0),
        ("max_context_tokens", 10),
        ("max_total_tokens", True),
        ("max_cost_usd", -1),
        ("timeout", "soon"),
        ("batch_timeout", "11m"),
        ("reflection_rounds", 0),
        ("references", "no"),
        ("tools", "refund"),
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(setting, value):
    with pytest.raises(ConfigError, match=setting):
        Agent("a", **{setting: value})


def test_two_agents_of_one_name_and_a_short_lease_are_refused():
    with pytest.raises(ConfigError, match="Two agents"):
        Runtime([scripted(), scripted()])
    with pytest.raises(ConfigError, match="lease"):
        Runtime(heartbeat=10, lease="10s")


async def test_result_raises_for_a_task_that_failed_or_was_cancelled(sqlite):
    async with Runtime([scripted()], db=sqlite, worker=False) as runtime:
        failed, cancelled = [await runtime.submit("agent", "go") for _ in range(2)]
        await failed.attach()
        await cancelled.cancel()
        with pytest.raises(TaskFailed, match="model_error"):
            await failed.result()
        with pytest.raises(TaskCancelled):
            await cancelled.result()


async def test_the_blocking_way_in_works_inside_a_running_loop(sqlite):
    with BlockingRuntime([scripted("done")], db=sqlite) as runtime:
        task = runtime.submit("agent", "go")
        assert [event["type"] for event in task.events(after=2)] == ["model_replied", "completed"]
        assert runtime.task(task.id[:5]).result() == "done"
