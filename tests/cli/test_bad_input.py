import os
import subprocess
from pathlib import Path

import apsw
import pytest

from perdure import Agent, BlockingRuntime

from support.shell import PERDURE


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import nothing_of_that_name", "app.py:2: ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        ("", "no Agent at its top level"),
        ("a, b = Agent('x', model='ollama:m'), Agent('x', model='ollama:m')", "Two agents are named x"),
        ("def f(x): ...\na = Agent('x', tools=[f])", "no type for its parameter x"),
        ("a = Agent('x')", "has no model"),
        ("a = Agent('x', model='gpt')", "provider"),
        ("a = Agent('x', model='anthropic:m')", "ANTHROPIC_API_KEY"),
    ],
)
def test_a_bad_app_gets_one_message_and_stores_no_task(perdure, source, cause):
    (perdure.folder / "app.py").write_text(f"from perdure import Agent\n{source}")
    [message] = perdure("run", "go", "--app", "app.py", status=2).stderr.splitlines()
    assert cause.lower() in message.lower() and perdure.json("ls") == []


def test_no_model_chosen(perdure):
    perdure.env |= {"PERDURE_APP": "", "PERDURE_MODEL": " "}
    assert "--model" in perdure("run", "go", status=2).stderr


def test_ids_that_are_unknown_or_ambiguous(perdure):
    with BlockingRuntime([Agent("a", model="ollama:m")], db=perdure.env["PERDURE_DB"], worker=False) as runtime:
        letters = [runtime.submit("a", "go").id[0] for _ in range(32)]
    assert "Give more of the id" in perdure("cancel", max(letters, key=letters.count), status=2).stderr
    assert "No task" in perdure("cancel", "0%", status=3).stderr
    assert {task["status"] for task in perdure.json("ls")} == {"PENDING"}


@pytest.mark.parametrize("cause", ["no SQLite file", "another program", "newer release"])
def test_a_file_that_is_no_usable_store_is_left_as_it_is(perdure, cause):
    path = Path(perdure.env["PERDURE_DB"])
    if cause == "no SQLite file":
        path.write_text("my notes\n" * 100)
    else:
        other = apsw.Connection(str(path))
        other.execute(f"CREATE TABLE {'perdure_meta' if 'newer' in cause else 'mine'} AS SELECT 99 AS version")
        other.close()
    before = path.read_bytes()
    assert cause in perdure("submit", "go", status=2).stderr and path.read_bytes() == before


def test_a_read_only_store_is_refused(perdure):
    perdure.submit()
    Path(perdure.env["PERDURE_DB"]).chmod(0o400)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    done = subprocess.run([*as_a_user, PERDURE, "submit", "go"], env=perdure.env, capture_output=True, text=True)
    assert done.returncode == 2 and "read-only" in done.stderr


def test_values_as_people_type_them(perdure):
    perdure.env |= {"PERDURE_DB": "", "PERDURE_LEASE": "2m", "OPENAI_BASE_URL": perdure.model.url + "/"}
    task = perdure.json("run", "-", "--db", "~/my tasks/x.db", input="\ufeff退款 7\r\n谢谢\r\n\r\n".encode())
    assert task["title"] == "退款 7" and perdure.model.requests[0].body["messages"][-1]["content"] == "退款 7\n谢谢"
    assert len(perdure.json("--db", "sqlite:///my tasks/x.db", "ls", "--status", "completed")) == 1
    assert perdure.json("show", task["id"].upper(), "--db", "my tasks/x.db")["id"] == task["id"]
    assert "COMPLETED" in perdure("ls", "--status", "done", status=2).stderr
    assert "empty" in perdure("submit", " \r\n", status=2).stderr
