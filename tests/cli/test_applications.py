"""Threads, context, files, signals and typed results on the command line."""

import json

import pytest

from perdure.testing import Call

from support.client import PNG
from support.programs import until
from support.terminal import ending, terminal

NORTH = '{"shop": "north"}'


def test_a_thread_with_context_and_files_is_run_and_shown(perdure):
    (perdure.folder / "photo.png").write_bytes(PNG)
    (perdure.folder / "terms.txt").write_text("Thirty days.")
    perdure.model.script(Call("ship", order="7"), "shipped", "you are welcome")
    first = perdure.submit("ship it", "--thread", "t", "--context", NORTH, "--file", "photo.png", "--file", "terms.txt")
    second = perdure.submit("thanks", "--thread", "t")
    assert f"[waits for task {first} of its thread] thanks [thread t]" in perdure("ls").stdout
    attached = perdure("attach", second)
    assert attached.stdout == "you are welcome\n" and f"queued behind task {first}" in attached.stderr
    assert perdure.ledger() == ["ship 7 from north"] and "Thirty days." in perdure.model.requests[-1].text
    shown = perdure("show", first).stdout
    assert "Thread     t\n" in shown and NORTH in shown and f"photo.png (image/png, {len(PNG)} bytes)" in shown
    said = [(it["role"], it["text"]) for it in perdure.json("messages", second) if it["text"]]
    assert said == [("user", "ship it"), ("assistant", "shipped"), ("user", "thanks"), ("assistant", "you are welcome")]
    printed = perdure("messages", first).stdout
    assert 'SUCCEEDED ship(order="7")' in printed and "terms.txt" in printed and "thanks" not in printed
    third = perdure.json("send", first, "", "--file", "photo.png")
    assert (third["parent"], [it["name"] for it in third["files"]]) == (second, ["photo.png"])
    assert perdure.json("schedule", "add", "go", "--cron", "@yearly", "--context", NORTH)["context"] == {
        "shop": "north"
    }


def test_run_behind_a_task_that_needs_a_person_names_that_task(perdure):
    perdure.model.script(Call("deploy", target="prod"), "deployed", "and more")
    first = perdure.submit("deploy", "--thread", "t")
    said = perdure("run", "more", "--thread", "t", "--key", "k", status=4).stderr
    assert f"waits for task {first}, which needs a person" in said and f"perdure approve {first}" in said
    with terminal(perdure, "run", "more", "--thread", "t", "--key", "k") as child:
        child.expect(rf"(?s)waits for task {first}.*Approve\?")
        child.sendline("y")
        status, text = ending(child)
    assert status == 0 and "and more" in text and perdure.ledger() == ["deploy prod"]


def test_run_behind_a_paused_task_names_it_and_a_terminal_waits_only_until_its_own_task_ends(perdure):
    perdure("pause", first := perdure.submit("go", "--thread", "t"))
    assert f"perdure resume {first}" in perdure("run", "more", "--thread", "t", status=4).stderr
    with terminal(perdure, "attach", second := perdure.json("ls")[0]["id"]) as child:
        child.expect(f"resume {first}")
        perdure("cancel", second)
        assert ending(child)[0] == 1


def with_a_child_that_asks(perdure):
    perdure.settings(has_deputy=True)
    delegating = Call("delegate", agent="deputy", prompt="deploy")
    perdure.model.answer = lambda it: Call("deploy", target="prod") if it.body["model"] == "deputy" else delegating
    said = perdure("run", "go", status=4).stderr
    return said, *perdure("ls", "--ids").stdout.split()


def test_run_names_a_child_that_needs_a_person_or_is_paused(perdure):
    said, child, parent = with_a_child_that_asks(perdure)
    assert f"waits for task {child}, which needs a person" in said and f"perdure approve {child}" in said
    perdure("pause", child)
    perdure("approve", child)
    assert f"perdure resume {child}" in perdure("attach", parent, status=4).stderr and not perdure.ledger()


def test_a_parent_and_its_child_are_controlled_together(perdure):
    _, child, parent = with_a_child_that_asks(perdure)
    assert [it["status"] for it in perdure.json("pause", child, parent)] == ["PAUSED"] * 2
    assert "PAUSED" not in [it["status"] for it in perdure.json("resume", child, parent)]
    assert [it["status"] for it in perdure.json("cancel", child, parent)] == ["CANCELLED"] * 2
    assert perdure.json("delete", child, parent) == [child, parent] and perdure.json("ls") == []


def test_run_follows_through_a_wait_for_a_signal(perdure):
    perdure.model.script(Call("transfer", order="7"), "paid")
    process = perdure.start("run", "go")
    until(lambda: "it waits for the signal bank:7" in process.output())
    assert "Waits for  the signal bank:7" in perdure("show", perdure.json("ls")[0]["id"]).stdout
    assert process.poll() is None
    perdure("signal", "bank:7", "-", input=b'\xef\xbb\xbf{"state": "settled"}\r\n')
    assert process.wait() == 0 and "settled" in perdure.model.requests[-1].text
    repeat = perdure("signal", "bank:7", "2")
    assert "settled" in repeat.stdout and "fires once" in repeat.stderr and perdure.ledger() == ["transfer 7"]


def test_run_follows_through_a_wait_for_an_effect_and_shows_whose_it_was(perdure):
    perdure.model.answer = lambda it: "done" if it.body["messages"][-1]["role"] == "tool" else Call("ship", order="7")
    with perdure.holding():
        perdure.start("run", "first")
        until(perdure.ledger)
        second = perdure.start("run", "second", "--key", "k")
        until(lambda: "another call of ship with the same effect" in second.output())
    assert second.wait() == 0 and perdure.ledger() == ["ship 7 from None"]
    task = perdure("ls", "--key", "k", "--ids").stdout.strip()
    same = f"not run: the same as {perdure.json('show', task)['operations'][0]['same_as']}"
    assert same in second.output() and same in perdure("show", task).stdout


def test_a_typed_result_is_printed_as_json_even_if_it_is_empty(perdure):
    perdure.settings(is_typed=True)
    perdure.model.script("no JSON", '{"cents": 64}', "{}")
    done = perdure("run", "go")
    assert json.loads(done.stdout) == {"cents": 64} and "does not fit the output type" in done.stderr
    assert "result={}" in perdure("events", perdure.json("run", "go")["id"]).stdout


def test_bad_input_is_refused_with_its_cause_and_nothing_is_stored(perdure):
    with (perdure.folder / "big.bin").open("wb") as file:
        file.truncate(20 * 1024 * 1024 + 1)
    (perdure.folder / "a.txt").write_text("a")
    for words, cause in (
        (["run", "go", "--context", "{shop: north}"], "not JSON"),
        (["submit", "go", "--context", "[1]"], "no JSON object"),
        (["submit", "go", "--context", '{"a": NaN}'], "not JSON"),
        (["submit", "go", "--context", "[" * 100_000], "not JSON"),
        (["submit", "go", "--context", json.dumps({"a": "x" * 70_000})], "65,536"),
        (["schedule", "add", "go", "--cron", "@yearly", "--context", "7"], "no JSON object"),
        (["submit", "go", "--thread", " "], "thread"),
        (["run", "go", "--file", "a.txt", "--file", "gone.txt"], "gone.txt"),
        (["submit", "go", "--file", "big.bin"], "20 MiB"),
        (["submit", "go", *["--file", "a.txt"] * 21], "21 files"),
        (["signal", "bank:7", "paid"], "double quotes"),
        (["ls", "--context", "null"], "no JSON object"),
        (["ls", "--since", "01/02/2027"], "two ways"),
        (["ls", "--until", "soon"], "2h"),
        (["erase", "--user", ""], "user"),
    ):
        [message] = perdure(*words, status=2).stderr.splitlines()
        assert cause in message, words
    assert perdure.json("ls") == perdure.json("schedule", "list") == []
    assert perdure.json("signal", "bank:7")["value"] is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_text_files_reach_the_model_as_they_were_written(perdure, encoding):
    texts = ["Café crème: 12 €\nOrder 7", "Größe: 5 m²", "Señor Muñoz pagó.", "\x1b[31merror\x1b[0m", "a+b-c +AGE- ~{"]
    names = [f"{number}.{ending}" for number, ending in enumerate(["txt", "csv", "notes", "log", "rs"])]
    for name, text in zip(names, texts, strict=True):
        (perdure.folder / name).write_bytes(f"{text}\r\n".encode(encoding))
    (perdure.folder / "data.bin").write_bytes(bytes(range(256)))
    perdure("run", "go", *(f"--file={name}" for name in [*names, "data.bin"]))
    sent = perdure.model.requests[0].body["messages"][-1]["content"]
    assert [text for text in texts if f"]\n{text}\n" not in sent] == [] and sent.endswith("is not shown here.")
