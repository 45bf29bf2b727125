import os
import shutil
import subprocess
import sys
from pathlib import Path

import apsw

from perdure.testing import Call

from support.programs import ROOT, node_program


def approved_once(perdure, name, *script):
    example(perdure, name, *script)
    task = perdure.json("run", "go", status=4)["id"]
    perdure("approve", task)
    ended = perdure.json("attach", task)
    assert {operation["status"] for operation in ended["operations"]} == {"SUCCEEDED"}


def test_refunds(perdure):
    refunds = [Call("refund", order="8", cents=300), Call("refund", order="7", cents=6400)]
    approved_once(perdure, "refunds.py", Call("find_order", order="7"), *refunds)
    assert apsw.Connection(str(perdure.folder / "bank.db")).execute("SELECT sum(cents) FROM refunds").get == 6700


def test_tidy_folder(perdure):
    (perdure.folder / "a.txt").write_text("mine")
    plan, move = Call("propose_plan", goal="sort", steps=["move"]), Call("move", source="a.txt", target="2020/a.txt")
    approved_once(perdure, "tidy_folder.py", Call("list_files"), plan, move)
    assert (perdure.folder / "2020/a.txt").read_text() == "mine"


def test_mcp_agent(perdure):
    perdure.env["PATH"] += os.pathsep + str(Path(node_program("mcp-server-filesystem")).parent)
    write = Call("write_file", path="ledger", content="index")
    approved_once(perdure, "mcp_agent.py", Call("list_directory", path="."), write)
    assert perdure.ledger() == ["index"]


def example(perdure, name, *script):
    perdure.env |= {"PERDURE_APP": str(ROOT / "examples" / name), "PERDURE_MODEL": "openai-chat:m"}
    perdure.model.script(*script, "done")


def script(perdure, name):
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.run(command, cwd=perdure.folder, env=perdure.env, capture_output=True, text=True, check=True)


def test_follow_up_and_fork(perdure):
    example(perdure, "", "Thyme", "Thyme Out", "Rye")
    assert script(perdure, "follow_up_and_fork.py").stdout.splitlines() == ["Thyme", "Thyme Out", "Rye"]
    assert "Thyme Out" not in perdure.model.requests[-1].text


def test_delegation(perdure):
    (perdure.folder / "a.py").write_text("heron")
    example(perdure, "delegation.py", Call("delegate", agent="reviewer", prompt="a.py"), Call("read_file", path="a.py"))
    assert perdure.json("run", "go")["result"] == "done" and "heron" in perdure.model.requests[2].text


def test_a_child_s_request_is_shown_by_the_command_that_runs_its_parent(perdure):
    example(perdure, "delegation.py", Call("delegate", agent="reviewer", prompt="x"), Call("ask_user", question="Why?"))
    assert "Why?" in perdure("run", "go", status=4).stderr
    [request] = perdure.json("inbox")
    perdure("answer", request["task"], "Because.")
    assert perdure.json("attach", perdure.json("show", request["task"])["parent"])["result"] == "done"


def test_wait_for_export(perdure):
    example(perdure, "wait_for_export.py", Call("size_of", path="export.csv"), Call("sleep", duration="1s"))
    assert [it["status"] for it in perdure.json("run", "go")["operations"]] == ["SUCCEEDED"] * 2


def test_weekly_report(perdure):
    example(perdure, "weekly_report.py")
    script(perdure, "weekly_report.py"), script(perdure, "weekly_report.py")
    apsw.Connection(perdure.env["PERDURE_DB"]).execute("UPDATE perdure_schedules SET next_at = 1")
    perdure("worker", "--until-idle")
    assert [(task["agent"], task["result"]) for task in perdure.json("ls")] == [("reporter", "done")]


def test_function_engine(perdure):
    example(perdure, "function_engine.py", "First draft", "Second draft")
    task = perdure.json("run", "go", status=4)["id"]
    perdure("answer", task, "Shorter."), perdure("attach", task, status=4), perdure("answer", task, "publish")
    assert perdure.json("attach", task)["result"] == "Published."
    assert perdure.ledger("news.txt") == ["Second draft"] and len(perdure.model.requests) == 2


def test_langgraph_agent(perdure):
    example(perdure, "langgraph_agent.py", Call("refund", order="7"), "Refunded.")
    perdure.env["LANGSMITH_TRACING"] = "false"
    perdure("approve", task := perdure.json("run", "go", status=4)["id"])
    assert perdure.json("attach", task)["result"] == "Refunded." and perdure.ledger("refunds.txt") == ["7"]


def test_pydantic_ai_agent(perdure):
    example(perdure, "pydantic_ai_agent.py", Call("send_mail", to="a@example.com"), Call("final_result", mails=1))
    perdure("approve", task := perdure.json("run", "go", status=4)["id"])
    assert perdure.json("attach", task)["result"] == {"mails": 1} and perdure.ledger("outbox.txt") == ["a@example.com"]


def test_the_support_desk_passes_its_own_tests(perdure):
    folder = shutil.copytree(ROOT / "examples/support_desk", perdure.folder / "desk")
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=folder, env=perdure.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_support_desk_runs_with_no_key_and_with_a_hosted_model(perdure):
    paid = "The bank has paid: [('north', '7', 6400)]"
    assert script(perdure, "support_desk/desk.py").stdout.splitlines()[-1] == paid and not perdure.model.requests
    example(perdure, "")
    perdure.model.script(*[Call("refund", order="7"), '{"reply": "Sorry.", "is_refunded": true}'] * 2)
    lines = script(perdure, "support_desk/desk.py").stdout.splitlines()
    assert lines == ["Approved: Run refund?", "Ticket 31: Sorry.", "Ticket 32: Sorry.", paid]
    assert "data:image/png" in perdure.model.requests[0].text


def test_openai_agents_agent(perdure):
    example(perdure, "openai_agents_agent.py", Call("transfer_to_billing"), Call("refund", order="7", cents=6400))
    perdure.env["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    perdure("approve", task := perdure.json("run", "go", status=4)["id"])
    assert perdure.json("attach", task)["result"] == "done" and perdure.ledger("refunds.txt") == ["7 6400"]
