"""Finding tasks, and changing or deleting many at once."""

from perdure import Agent, BlockingRuntime
from perdure.testing import Call

from support.model_server import Refuses
from support.programs import until


def storing(perdure):
    return BlockingRuntime([Agent("clerk", model="openai-chat:m")], db=perdure.env["PERDURE_DB"], worker=False)


def ids(perdure, *flags):
    return perdure("ls", "--ids", *flags).stdout.split()


def test_ls_finds_tasks_by_each_filter(perdure):
    perdure.model.script(Call("pay", invoice="7"), "done")
    perdure("attach", doubtful := perdure.killed_in("pay"))
    north = perdure.submit("go", "--thread", "t", "--key", "k", "--context", '{"shop": "north", "tier": 2}')
    for flags in (["--thread", "t"], ["--key", "k"], ["--context", '{"tier": 2}']):
        assert ids(perdure, *flags) == [north]
    assert ids(perdure, "--unknown") == [doubtful] and ids(perdure, "--until", "1h") == []
    assert perdure.json("ls", "--ids", "--since", "1h") == [north, doubtful]


def test_a_list_of_ids_is_whole_unless_it_is_given_a_limit(perdure):
    with storing(perdure) as runtime:
        tasks = {runtime.submit("clerk", "go").id for _ in range(1001)}
    assert sorted(ids(perdure)) == sorted(tasks) and len(perdure.json("ls")) == 100
    cut = perdure("ls", "--ids", "--limit", "100")
    assert len(cut.stdout.split()) == 100 and "newest 100" in cut.stderr


def test_one_refusal_does_not_stop_the_others(perdure):
    first, second, third = (perdure.submit() for _ in range(3))
    assert perdure.json("cancel", second)["status"] == "CANCELLED"
    done = perdure("pause", first, second, "nosuchtask", third, third[:8], status=3)
    assert done.stdout == f"Task {first} is PAUSED.\nTask {third} is PAUSED.\n"
    assert f"{second} is CANCELLED" in done.stderr and "nosuchtask" in done.stderr
    assert perdure.json("delete", first, second, status=3) == [second] and ids(perdure) == [third, first]


def test_all_are_told_to_pause_before_any_call_has_ended(perdure):
    perdure.model.script(Call("pay", invoice="7"))
    tasks = [perdure.submit() for _ in range(3)]
    with perdure.holding():
        perdure.worker()
        until(lambda: len(perdure.ledger()) == 3)
        pausing = perdure.start("pause", *tasks)
        for task in tasks:
            perdure.logs(task, "pause_requested")
    assert pausing.wait() == 0 and [it["status"] for it in perdure.json("ls")] == ["PAUSED"] * 3


def test_a_thread_is_cancelled_and_deleted_in_any_order_and_no_queued_task_begins(fleet):
    with storing(fleet) as runtime:
        queued = [runtime.submit("clerk", "go", thread="t", at="1h").id]
        queued += [runtime.submit("clerk", "go", thread="t").id for _ in range(5)]
    fleet.worker()
    assert {it["status"] for it in fleet.json("cancel", *queued)} == {"CANCELLED"} and not fleet.model.requests
    fleet.reaches(fork := fleet("fork", queued[0]).stdout.strip(), "COMPLETED")
    assert "builds on" in fleet("delete", queued[2], status=3).stderr
    mixed = [*queued[::2], fork, *queued[1::2]]
    assert fleet.json("delete", *mixed) == mixed and fleet.json("ls") == []


def test_tasks_go_on_with_another_model_or_current_settings_only_when_told_to(perdure):
    perdure.model.script(Refuses(400))
    kept, *changed = (perdure.submit() for _ in range(3))
    perdure("worker", "--until-idle")
    perdure("pause", paused := perdure.submit())
    perdure.settings(instructions="Second edition.")
    app = perdure.env.pop("PERDURE_APP")
    perdure.env["PERDURE_MODEL"] = "openai-chat:other"
    for words in (["retry", *changed], ["resume", paused]):
        assert "--app" in perdure(*words, "--refresh", status=2).stderr
    assert len(perdure("retry", *changed, "--model", "gpt", status=2).stderr.splitlines()) == 1
    perdure("retry", kept)
    perdure("retry", *changed, "--refresh", "--model", "openai-chat:better", "--app", app)
    perdure("resume", paused, "--refresh", "--app", app)
    perdure.model.requests.clear()
    perdure.model.script("done")
    perdure("worker", "--until-idle", "--app", app)
    asked = sorted((it.body["model"], "Second edition." in it.text) for it in perdure.model.requests)
    assert asked == [("better", True), ("better", True), ("m", False), ("m", True)]


def test_erase_takes_only_that_user_s_tasks_and_schedules(perdure):
    _, kept = (perdure.submit("go", "--user", user) for user in ("ana", "bo"))
    perdure("schedule", "add", "go", "--cron", "@yearly", "--user", "ana")
    assert perdure("erase", "--user", "ana").stdout == "Tasks erased: 1. Schedules erased: 1.\n"
    assert ids(perdure) == [kept] and perdure.json("schedule", "list") == []
